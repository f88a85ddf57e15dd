"""The other caches. Each has one core, no access log, pooled origin connections and room for every key."""

import os
from tempfile import TemporaryDirectory

from .rig import ON_PROXY_CORE, Rig, Server, free_port

# HAProxy's default.
BUFFER = 16 << 10
# What Varnish logs of each request to shared memory. Leaving it out makes hits a fifth faster.
VARNISH_LOG = """ReqHeader ReqUnset ReqMethod ReqURL ReqProtocol ReqStart ReqAcct RespHeader RespUnset
    RespProtocol RespStatus RespReason BereqHeader BereqUnset BereqMethod BereqURL BereqProtocol BereqAcct
    BerespHeader BerespUnset BerespProtocol BerespStatus BerespReason VCL_call VCL_return Timestamp Hit
    Filters Link Begin End"""


def run_nginx(rig: Rig, pin: list[str], http: str, server: str, listen: str = "") -> Server:
    port = free_port()
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    temp = "".join(f"{kind}_temp_path {rig.dir}/{kind}{port};" for kind in kinds)
    # At these sizes one write from a buffer beats sendfile, which with tcp_nopush can also stall for 40 ms.
    config = rig.file(f"""daemon off; worker_processes 1; pid {rig.dir}/{port}.pid; error_log stderr;
        events {{ worker_connections 8192; }}
        http {{ access_log off; output_buffers 2 128k; keepalive_requests 1000000000; {temp} {http}
                server {{ listen 127.0.0.1:{port} {listen}; {server} }} }}""")
    return rig.spawn([*pin, "nginx", "-e", "stderr", "-c", config], port)


def static_origin(rig: Rig) -> Server:
    """Answers /1/ANY, /10/ANY and /64/ANY with that many KiB, at little cost."""
    files = {size: rig.file("x" * size * 1024) for size in (1, 10, 64)}
    places = [f"location /{size}/ {{ try_files /{file.name} =404; }}" for size, file in files.items()]
    return run_nginx(rig, [], "", f"root {rig.dir}; open_file_cache max=10; {' '.join(places)}")


def nginx(rig: Rig, origin: str, ttl: int, listen: str = "") -> Server:
    cache = f"""proxy_cache cache; proxy_cache_valid 200 {ttl}s; proxy_cache_use_stale updating;
        add_header X-Cache $upstream_cache_status;"""
    # It speeds up hits, but goes on serving a file that a fetch has replaced.
    cache += "open_file_cache max=10000;" if ttl > 1 else ""
    in_memory = rig.stack.enter_context(TemporaryDirectory(dir="/dev/shm"))
    os.chmod(in_memory, 0o755)
    http = f"""upstream api {{ server {origin.removeprefix("http://")}; keepalive 256;
                               keepalive_requests 1000000000; }}
        proxy_cache_path {in_memory}/cache keys_zone=cache:64m max_size=1g use_temp_path=off;"""
    proxy = "proxy_pass http://api; proxy_http_version 1.1; proxy_set_header Connection '';"
    return run_nginx(rig, ON_PROXY_CORE, http, f"location / {{ {proxy} {cache if ttl else ''} }}", listen)


def varnish(rig: Rig, origin: str, ttl: int) -> Server:
    port = free_port()
    vcl = rig.file(f"""vcl 4.1;
        backend api {{ .host = "127.0.0.1"; .port = "{origin.rsplit(":")[-1]}"; }}
        sub vcl_recv {{ if (req.method == "PURGE") {{ return (purge); }} {"" if ttl else "return (pass);"} }}
        """)
    options = f"-F -j none -T none -a 127.0.0.1:{port} -s malloc,1g -t {ttl} -p default_grace=0".split()
    options += ["-p", "thread_pools=1", "-p", "thread_pool_min=300", "-n", f"{rig.dir}/varnish{port}"]
    options += ["-p", "vsl_mask=" + ",".join(f"-{tag}" for tag in VARNISH_LOG.split())]
    return rig.spawn([*ON_PROXY_CORE, "varnishd", *options, "-f", vcl], port)


def haproxy(rig: Rig, origin: str, ttl: int, buffer: int) -> Server:
    port = free_port()
    lines = ["global", "nbthread 1", "maxconn 400", f"tune.bufsize {buffer}"]
    lines += ["defaults", "mode http", "http-reuse always"]
    lines += [f"timeout {kind} 30s" for kind in ("connect", "client", "server")]
    lines += ["cache main", "total-max-size 1024", "max-object-size 1000000", f"max-age {max(ttl, 1)}"]
    lines += ["listen front", f"bind 127.0.0.1:{port}", f"server api {origin.removeprefix('http://')}"]
    if ttl:
        # It stores only what has a lifetime or a validator.
        lines += ["http-request cache-use main", f"http-response set-header Cache-Control max-age={ttl}"]
        lines += ["http-response cache-store main"]
    return rig.spawn([*ON_PROXY_CORE, "haproxy", "-db", "-f", rig.file("\n".join(lines) + "\n")], port)


def all_peers(rig: Rig, origin: str, ttl: int, buffer: int = BUFFER) -> dict[str, Server]:
    """With a `ttl` of 0 they pass requests through. HAProxy is fastest if a response fits its `buffer`."""
    peers = {peer.__name__: peer(rig, origin, ttl) for peer in (nginx, varnish)}
    return peers | {"haproxy": haproxy(rig, origin, ttl, buffer)}
