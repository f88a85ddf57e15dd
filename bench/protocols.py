"""Hits over TLS and HTTP/2. wrk speaks no HTTP/2, so the client is h2load."""

import re

from .peers import nginx, static_origin
from .rates import ROUTE
from .rig import ON_CLIENT_CORE, Rig, output
from .wrk import interleaved, zipf


def protocols(rig: Rig, scale: int = 1) -> None:
    """Memory hits of 1 KiB over TLS, by HTTP/1.1, by HTTP/2 with 8 streams, and each on a new connection."""
    rig.open_shop()
    origin, cert, key = static_origin(rig).url, rig.dir / "cert.pem", rig.dir / "key.pem"
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench -batch"
    output([*new.split(), "-keyout", key, "-out", cert])
    tls = f"ssl http2; ssl_certificate {cert}; ssl_certificate_key {key}; ssl_protocols TLSv1.3"
    seawall = rig.seawall(
        f"cache.memory = '1GiB'\ntls = {{ cert = '{cert}', key = '{key}' }}\n{ROUTE}", origin
    )
    servers = {"seawall": seawall, "nginx": nginx(rig, origin, 3600, tls)}
    paths = zipf(rig, f"/{scale}/", rig.size(5_000, 100))
    requests, greetings = rig.size(100_000, 5_000) * rig.seconds, rig.size(1_000, 50) * rig.seconds
    # Counts, since h2load may never end a timed run if a handshake outlasts it.
    works = {
        "http1": ["--h1", f"-c{64 * scale}", f"-n{requests}"],
        "http2": [f"-c{8 * scale}", "-m8", f"-n{requests}"],
        "handshakes": ["--h1", f"-c{greetings}", f"-n{greetings}"],
    }
    for work, options in works.items():
        for name, server in interleaved(rig, servers):
            h2load = [*ON_CLIENT_CORE, "h2load", "-B", f"https://127.0.0.1:{server.port}", "-i", paths]
            if name not in rig.figures:
                output([*h2load, "-n", rig.size(100_000, 2_000)])
            before = server.cpu_seconds()
            answered = int(re.findall(r"(\d+) 2xx", output([*h2load, *options]))[0])
            rig.record(name, **{f"{work}_per_cpu_s": answered / max(server.cpu_seconds() - before, 0.01)})


def protocols_tenfold(rig: Rig) -> None:
    """The same with ten times the bytes and connections."""
    protocols(rig, 10)
