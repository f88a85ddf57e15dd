"""Reads while rows change."""

import json
import math
import subprocess
import time
from collections.abc import Callable
from contextlib import nullcontext
from http.client import HTTPConnection
from itertools import count
from pathlib import Path

from .peers import all_peers, nginx, varnish
from .rig import Rig, Server, frozen, output, route, seconds
from .wrk import interleaved, measure, warm, zipf

PRODUCTS = route("/products/{id}")


def writes(rig: Rig, server: Server) -> list[str]:
    """Options for `seawall load` to make 100 SQL writes a second, and judge the answers by them."""
    sql = "update products set stock = stock + 1 where id = $1 returning version"
    target = ["--url", server.url + "/products/{key}", "--origin", rig.shop["origin"]]
    return [*target, "--writes=100/s", "--write-sql", sql, "--database-url", rig.shop["postgres"]]


def fresh_reads(rig: Rig) -> None:
    """Zipf reads of 20,000 rows under 100 SQL writes a second. Peers keep entries 1 s, or are purged."""
    rig.open_shop()
    origin, keys = rig.shop["origin"], rig.size(20_000, 200)
    lasting = {"seawall": rig.seawall(PRODUCTS), "varnish, purged": varnish(rig, origin, 3600)}
    for server in lasting.values():
        warm(rig, server, "/products/", keys)
    paths = zipf(rig, "/products/", keys)
    for name, server in interleaved(rig, lasting | all_peers(rig, origin, 1)):
        options = [f"--keys={keys}", "-r200", "-c8", "-d1h", *(["--purge"] if "purged" in name else [])]
        writer = rig.spawn(rig.load("zipf", *writes(rig, server), *options))
        # Unmeasured: it refetches what was written during the other subjects' turns.
        measure(rig, server, paths)
        before = rig.origin_reads()
        figures = measure(rig, server, paths)
        fetches = (rig.origin_reads() - before) / (figures["requests_per_s"] * rig.seconds)
        writer.stop()
        log = writer.log.read_text()
        run = json.loads(log[log.index("{") :])["runs"][0]
        rig.record(name, **figures, fetches_per_1000=1000 * fetches, stale_in_sample=run["stale"])
        rig.record(name, writes_per_s=run["writes"] / run["seconds"])


def trace(rig: Rig) -> Path:
    return rig.paths or zipf(rig, "/products/", rig.size(20_000, 1_000))


def replay(rig: Rig) -> None:
    """One pass over --paths (or Zipf keys), from cold, under 100 SQL writes a second."""
    rig.open_shop()
    paths, origin = trace(rig), rig.shop["origin"]
    starts: dict[str, Callable[[], Server]] = {
        "seawall": lambda: rig.seawall(PRODUCTS),
        "nginx, 5 min": lambda: nginx(rig, origin, 300),
        "nginx, 1 s": lambda: nginx(rig, origin, 1),
    }
    for name, start in interleaved(rig, starts):
        server = start()
        run = json.loads(output(rig.load("replay", paths, *writes(rig, server))))["runs"][0]
        server.stop()
        spared = 100 - 100 * run["origin_reads"] / run["reads"]
        rig.record(name, requests_per_s=run["reads_per_second"], hit_percent=spared, errors=run["errors"])
        rig.record(name, stale=run["stale"], behind=run["behind"], worst_ms=run["worst_staleness_ms"])


def hit_ratio(rig: Rig) -> None:
    """Hit ratio over --paths (or Zipf keys) with room for 2,000 entries, beside an LRU of that size."""
    rig.open_shop()
    paths, room, probe = trace(rig), rig.size(2_000, 100), rig.seawall(PRODUCTS)
    warm(rig, probe, "/products/", 1_000)
    cache = probe.status()["cache"]
    server = rig.seawall(f"cache.memory = '{room * cache['bytes'] // cache['entries']}B'\n" + PRODUCTS)
    run = json.loads(output(rig.load("replay", paths, "--url", server.url, "-c1")))["runs"][0]
    held = server.status()["cache"]["entries"]
    rig.record("seawall", hit_percent=100 * run["hits"] / run["reads"], entries=held, requests=run["reads"])
    recent: dict[str, bool] = {}
    hits = 0
    for path in paths.read_text().split()[: run["reads"]]:
        hits += recent.pop(path, False)
        recent[path] = True
        if len(recent) > room:
            del recent[next(iter(recent))]
    rig.record("LRU", hit_percent=100 * hits / run["reads"], entries=room)


def read(connection: HTTPConnection, path: str) -> tuple[bytes, str]:
    connection.request("GET", path)
    response = connection.getresponse()
    return response.read(), response.headers["cache-status"]


def commit_to_fresh(rig: Rig) -> None:
    """From a commit in psql to the first answer that shows it, alone and on each of three."""
    rig.open_shop()
    config = route("/products/{id}/reviews", "reviews.product_id = {id}")
    servers = {"alone": rig.seawall(config, pinned=False)}
    servers |= {f"fleet {n}": rig.seawall(config, fleet="bench", pinned=False) for n in (1, 2, 3)}
    pipe = subprocess.PIPE
    psql = rig.stack.enter_context(subprocess.Popen(rig.psql(), stdin=pipe, stdout=pipe, bufsize=0))
    assert psql.stdin and psql.stdout
    insert = "insert into reviews (product_id, stars) values ({0}, 1), ({0}, 2)"
    changes = {
        "INSERT": insert,
        "UPDATE": "update reviews set stars = 5 where product_id = {0} and stars = 1",
        "key change": "update reviews set product_id = 1 where product_id = {0} and stars = 5",
        "DELETE": "delete from reviews where id = (select min(id) from reviews where product_id = {0})",
        "TRUNCATE": "truncate reviews",
    }
    products = count(2)
    for name, server in servers.items():
        connection = HTTPConnection("127.0.0.1", server.port, timeout=30)
        times: dict[str, list[float]] = {kind: [] for kind in changes}
        for _ in range(rig.size(200, 3)):
            product = next(products)
            path = f"/products/{product}/reviews"
            # The second INSERT leaves TRUNCATE something to remove.
            for kind in ["INSERT", "UPDATE", "key change", "INSERT", "DELETE", "TRUNCATE"]:
                old, deadline = read(connection, path), time.perf_counter() + 30
                while "; hit" not in old[1] and time.perf_counter() < deadline:
                    old = read(connection, path)
                psql.stdin.write(f"{changes[kind].format(product)};\n\\echo\n".encode())
                psql.stdout.readline()
                committed = time.perf_counter()
                while read(connection, path)[0] == old[0]:
                    if time.perf_counter() > deadline:
                        raise RuntimeError(f"{name} never showed the {kind}")
                times[kind].append((time.perf_counter() - committed) * 1e3)
        for kind, each in times.items():
            p50, p99 = (sorted(each)[math.ceil(len(each) * share) - 1] for share in (0.5, 0.99))
            rig.record(f"{name}, {kind}", p99_ms=p99, p50_ms=p50)


def big_update(rig: Rig) -> None:
    """How fast the feed gets past a million changed rows, beside pg_recvlogical, which only receives them."""
    rig.open_shop()
    rows = rig.size(1_000_000, 5_000)
    rig.sql(f"create table big (id int primary key, n int); insert into big select generate_series(1,{rows})")
    server = rig.seawall(route("/products/{id}", "big.id = {id}"), pinned=False)
    options = [
        "-o",
        "proto_version=1",
        "-o",
        f"publication_names={rig.sql('select pubname from pg_publication')}",
    ]
    receive = [Path(rig.shop["psql"]).with_name("pg_recvlogical"), "-d", rig.shop["postgres"], "-S", "peer"]
    for each in rows, 1_000:
        rig.sql("vacuum big")
        output([*receive, "--create-slot", "-P", "pgoutput"])
        before, cpu = server.megabytes(), server.cpu_seconds()
        # The writer would take a core from the walsender, and be the slower of the two.
        walsender = int(rig.sql("select pid from pg_stat_replication"))
        update = f"update big set n = low where id between low and low + {each - 1}"
        with frozen(walsender) if each < rows else nullcontext():
            rig.sql(f"do $$ begin for low in 1..{rows} by {each} loop {update}; commit; end loop; end $$")
        committed, end = time.monotonic(), rig.sql("select pg_current_wal_lsn()")
        while time.monotonic() - server.status()["feed"]["confirmed_ms_ago"] / 1e3 < committed:
            time.sleep(0.02)
        name, took = f"{each:,} rows a transaction", time.monotonic() - committed
        if int(rig.sql("select pid from pg_stat_replication")) != walsender:
            raise RuntimeError("the feed started afresh, and so skipped the rows")
        rig.record(name, rows_per_s=rows / took, cpu_s=server.cpu_seconds() - cpu)
        rig.record(name, peak_growth_mb=server.megabytes("VmHWM") - before)
        took = seconds(output, [*receive, "--start", *options, "-E", end, "-F0", "-f", "/dev/null"])
        rig.record(name, pg_recvlogical_rows_per_s=rows / took)
        output([*receive, "--drop-slot"])
