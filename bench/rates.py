"""How many requests a core answers."""

import json
from collections.abc import Sequence
from pathlib import Path

from .peers import BUFFER, all_peers, nginx, static_origin
from .rig import Rig, Server, output, route
from .wrk import interleaved, measure, warm, zipf

ROUTE = route("/{size}/{id}", extra="ttl = '1h'")
BROWSER = [
    "User-Agent: Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0",
    "Accept: application/json, text/plain, */*",
    "Accept-Encoding: gzip, deflate, br, zstd",
    "Accept-Language: en-GB,en;q=0.9",
    "Referer: https://shop.example/products",
    'Sec-Ch-Ua: "Chromium";v="140", "Not=A?Brand";v="24"',
    "Sec-Ch-Ua-Mobile: ?0",
    'Sec-Ch-Ua-Platform: "Linux"',
    "Sec-Fetch-Dest: empty",
    "Sec-Fetch-Mode: cors",
    "Sec-Fetch-Site: same-origin",
    "Priority: u=1, i",
]


def contenders(rig: Rig, ttl: int, config: str = ROUTE, buffer: int = BUFFER) -> dict[str, Server]:
    rig.open_shop()
    origin = static_origin(rig).url
    seawall = rig.seawall("cache.memory = '1GiB'\n" + config, origin)
    return {"seawall": seawall, **all_peers(rig, origin, ttl, buffer)}


def warmed(
    rig: Rig, servers: dict[str, Server], prefix: str = "/1/", headers: Sequence[str] = (), scale: int = 1
) -> Path:
    keys = rig.size(5_000, 100) * scale
    for server in servers.values():
        warm(rig, server, prefix, keys, headers)
    return zipf(rig, prefix, keys)


def race(rig: Rig, servers: dict[str, Server], paths: Path | str, headers: Sequence[str] = ()) -> None:
    for name, server in interleaved(rig, servers):
        rig.record(name, **measure(rig, server, paths, headers))


def hits_1k(rig: Rig) -> None:
    """Memory hits of 1 KiB, 5,000 Zipf keys, 64 connections."""
    servers = contenders(rig, 3600)
    race(rig, servers, warmed(rig, servers))


def hits_64k(rig: Rig) -> None:
    """Memory hits of 64 KiB."""
    servers = contenders(rig, 3600, buffer=128 << 10)
    race(rig, servers, warmed(rig, servers, "/64/"))


def hits_browser(rig: Rig) -> None:
    """Memory hits of 1 KiB, asked for with a browser's headers."""
    servers = contenders(rig, 3600)
    race(rig, servers, warmed(rig, servers, headers=BROWSER), BROWSER)


def hit_latency(rig: Rig) -> None:
    """Hit latency at half of HAProxy's peak rate. wrk has no fixed rate, so the client is `seawall load`."""
    servers = contenders(rig, 3600)
    paths = warmed(rig, servers)
    rate = rig.size(int(measure(rig, servers["haproxy"], paths)["requests_per_s"] / 2), 200)
    for name, server in interleaved(rig, servers):
        load = rig.load("replay", paths, "--repeat", "--url", server.url, f"-r{rate}", f"-d{rig.seconds}s")
        run = json.loads(output(load))["runs"][0]
        latency = run["latency_ms"]
        rig.record(name, p99_ms=latency["p99"], p50_ms=latency["p50"], rate=rate, unsent=run["unsent"])


def pass_through(rig: Rig) -> None:
    """Requests that are not cached."""
    race(rig, contenders(rig, 0, "[[route]]\npath = '/1/{id}'\ncache = false"), zipf(rig, "/1/", 100))


def misses(rig: Rig) -> None:
    """Requests for keys never seen before, each fetched and stored."""
    servers = contenders(rig, 3600)
    config = "cache.memory = '1GiB'\nredis.timeout = '5s'\n" + ROUTE
    servers["seawall with Redis"] = rig.seawall(config, static_origin(rig).url, fleet="bench")
    race(rig, servers, "/1/%d")


def redis_hits(rig: Rig) -> None:
    """Hits in Redis, on an instance whose memory holds few entries, beside nginx's hits."""
    rig.open_shop()
    origin, keys = static_origin(rig).url, rig.size(5_000, 300)
    # One timeout would send a whole round to the origin instead.
    seawall = rig.seawall("cache.memory = '64KiB'\nredis.timeout = '5s'\n" + ROUTE, origin, fleet="bench")
    servers = {"seawall": seawall, "nginx": nginx(rig, origin, 3600)}
    for server in servers.values():
        warm(rig, server, "/1/", keys)
    race(rig, servers, rig.file("".join(f"/1/{key}\n" for key in range(1, keys + 1))))


def features(rig: Rig, scale: int = 1) -> None:
    """Guard refusals and other kinds of hit beside plain ones, on 256 connections."""
    rig.open_shop()
    origin, prefix = static_origin(rig).url, f"/{scale}/"
    sql = f"sql = 'select * from products where id >= {{id}} order by id limit {scale}'"
    limited = ROUTE + "rate_limit = { limit = '1000000/1s' }"
    others = rig.size(1_000, 10) * scale - 1
    configs = {
        "seawall": ROUTE,
        "strict": ROUTE + "consistency = 'strict'",
        "rate limited": limited,
        "rate limited in Redis": "redis.timeout = '5s'\n" + limited,
        "SQL route": route(prefix + "{id}", "products", sql),
        f"{others + 1:,} routes": ROUTE + "".join(route(f"/other{n}/{{id}}") for n in range(others)),
    }
    servers = {
        name: rig.seawall("cache.memory = '1GiB'\n" + config, origin, "bench" if "Redis" in name else "")
        for name, config in configs.items()
    }
    paths = warmed(rig, servers, prefix, scale=scale)
    cases: dict[str, tuple[Server, Path | str, list[str]]] = {n: (s, paths, []) for n, s in servers.items()}
    cases["304"] = (servers["seawall"], paths, ["If-None-Match: *"])
    guarded = rig.seawall(route("/products/{id}", extra="guard = 'products.id = {id}'"))
    cases["guard refusals"] = (guarded, "/products/%d", [])
    for name, case in interleaved(rig, cases):
        rig.record(name, **measure(rig, *case, connections=256 * scale))


def features_tenfold(rig: Rig) -> None:
    """The same with ten times the keys, bytes, routes and connections."""
    features(rig, 10)


def entries(rig: Rig) -> None:
    """Hits among a million entries, what an entry weighs, and memory once a 256 MiB cache overflows."""
    rig.open_shop()
    origin, count = static_origin(rig).url, rig.size(1_000_000, 2_000)
    servers = {n: rig.seawall("cache.memory = '4GiB'\n" + ROUTE, origin) for n in ("seawall", "full")}
    before = servers["full"].megabytes()
    warm(rig, servers["full"], "/1/", count)
    held = servers["full"].status()["cache"]["entries"]
    race(rig, servers, warmed(rig, servers))
    weight = (servers["full"].megabytes() - before) * 1e6 / held
    rig.record("full", entries=held, bytes_beyond_body=weight - 1024)
    small = rig.seawall(f"cache.memory = '{rig.size(256, 1)}MiB'\n" + ROUTE, origin)
    warm(rig, small, "/1/", count * 4 // 10)
    rig.record("overflowing", peak_mb=small.megabytes("VmHWM"))
