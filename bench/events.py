"""How long single events take: commands, a purge, a change of leader, a frozen Redis."""

import time
from http.client import HTTPConnection

from .costs import redis_info
from .freshness import PRODUCTS, read
from .peers import static_origin
from .rates import ROUTE
from .rig import Rig, frozen, output, route, seconds
from .wrk import measure, warm


def create_tables(rig: Rig, start: int, end: int) -> None:
    for first in range(start, end, 200):
        batch = range(first, min(first + 200, end))
        rig.sql("".join(f"create table t{n} (id int primary key);" for n in batch))


def table_routes(tables: int) -> str:
    return "".join(route(f"/t{n}/{{id}}", f"t{n}.id = {{id}}") for n in range(tables))


def catalog_reads(rig: Rig) -> None:
    """Buffers a second that Postgres reads with many tables followed, idle and under 20 writes a second."""
    rig.open_shop()
    rig.sql("alter system set autovacuum = off")
    rig.sql("select pg_reload_conf()")
    made, period = 0, rig.size(10, 1)
    buffers = "select sum(blks_hit + blks_read) from pg_stat_database"
    write = "update products set price_cents = price_cents + 1 where id = 1; commit; perform pg_sleep(0.05);"
    writes = f"do $$ begin for n in 1..{20 * period} loop {write} end loop; end $$"
    for tables in rig.size(200, 5), rig.size(10_000, 40):
        create_tables(rig, made, tables)
        made, server, figures = tables, rig.seawall(table_routes(tables)), {}
        # An idle session reports its counts up to 10 s late.
        time.sleep(period + 1)
        for name, work in ("idle", f"select pg_sleep({period})"), ("under_writes", writes):
            before, started = int(rig.sql(buffers)), time.monotonic()
            rig.sql(work)
            figures[f"buffers_per_s_{name}"] = (int(rig.sql(buffers)) - before) / (time.monotonic() - started)
        server.stop()
        rig.record(f"{tables:,} tables", **figures)


def many_tables(rig: Rig) -> None:
    """init, check, and start to live, on a schema of many tables with a route for each."""
    rig.open_shop()
    origin, made = rig.shop["origin"], 0
    for tables in rig.size(100, 5), rig.size(1_000, 20), rig.size(10_000, 40):
        create_tables(rig, made, tables)
        made, config = tables, rig.dir / f"{tables}.toml"
        init = [rig.binary, "init", "--database-url", rig.shop["postgres"], "--origin", origin, "-o", config]
        figures = {"init_s": seconds(output, init)}
        check = ["env", f"DATABASE_URL={rig.shop['postgres']}", rig.binary, "check", "-c", config]
        figures["check_s"] = seconds(output, check)
        figures["start_to_live_s"] = seconds(rig.seawall, table_routes(tables))
        rig.record(f"{tables:,} tables", **figures)


def purge(rig: Rig) -> None:
    """`seawall purge --route` on a fleet's entries, and the slowest command in Redis's slow log."""
    rig.open_shop()
    server = rig.seawall("redis.timeout = '5s'\n" + ROUTE, static_origin(rig).url, fleet="bench")
    redis = ["redis-cli", "-u", rig.shop["redis"]]
    output([*redis, "config", "set", "slowlog-log-slower-than", 0, "slowlog-max-len", 100_000])
    for entries in rig.size(10_000, 100), rig.size(100_000, 1_000):
        warm(rig, server, "/1/", entries)
        time.sleep(1)
        keys = int(output([*redis, "dbsize"]))
        output([*redis, "slowlog", "reset"])
        took = seconds(output, [rig.binary, "purge", "--admin", server.admin, "--route", "/{size}/{id}"])
        longest = "local m = 0 for _, e in ipairs(redis.call('slowlog', 'get', -1)) do "
        longest += "if e[4][1]:lower() ~= 'slowlog' then m = math.max(m, e[3]) end end return m"
        slowest = int(output([*redis, "eval", longest, 0])) / 1e3
        rig.record(
            f"{entries:,} entries", command_ms=took * 1e3, slowest_in_redis_ms=slowest, redis_keys=keys
        )


def takeover(rig: Rig) -> None:
    """From kill -9 of the leader until a follower has confirmed a later moment, and if its cache is warm."""
    rig.open_shop()
    rig.sql("alter system set max_slot_wal_keep_size = '1GB'")
    rig.sql("select pg_reload_conf()")
    leader = rig.seawall(PRODUCTS, fleet="bench", pinned=False)
    for _ in range(rig.rounds):
        follower = rig.seawall(PRODUCTS, fleet="bench", pinned=False)
        client = HTTPConnection("127.0.0.1", follower.port, timeout=30)
        read(client, "/products/1")
        leader.process.kill()
        killed = time.monotonic()
        while time.monotonic() - follower.status()["feed"]["confirmed_ms_ago"] / 1e3 < killed + 0.01:
            time.sleep(0.005)
        took = time.monotonic() - killed
        rig.record("seawall", seconds=took, still_cached="memory" in read(client, "/products/1")[1])
        leader = follower


def frozen_redis(rig: Rig) -> None:
    """What a miss takes when Redis has just frozen, and afterwards."""
    rig.open_shop()
    server = rig.seawall(PRODUCTS, fleet="bench", pinned=False)
    client, redis = HTTPConnection("127.0.0.1", server.port, timeout=30), int(redis_info(rig)["process_id"])
    for turn in range(rig.rounds):
        server.until_live()
        with frozen(redis):
            times = [seconds(read, client, f"/products/{100 * turn + n}") for n in range(1, 100)]
        rig.record("seawall", first_ms=times[0] * 1e3, slowest_later_ms=max(times[1:]) * 1e3)


def missing_keys(rig: Rig) -> None:
    """A million requests for missing ids: how many reach the origin, and what Postgres is asked."""
    rig.open_shop()
    server = rig.seawall(route("/products/{id}", extra="guard = 'products.id = {id}'"))
    statements = "select sum(xact_commit) from pg_stat_database"
    reads, before, started = rig.origin_reads(), int(rig.sql(statements)), time.monotonic()
    while server.reasons().total() < rig.size(1_000_000, 2_000):
        measure(rig, server, "/products/%d", connections=256)
    elapsed, requests, reached = (
        time.monotonic() - started,
        server.reasons().total(),
        rig.origin_reads() - reads,
    )
    # Postgres counts a session's transactions for certain only once it has ended.
    server.stop()
    time.sleep(0.5)
    rate = (int(rig.sql(statements)) - before) / elapsed
    rig.record("seawall", reached_origin=reached, requests=requests, postgres_statements_per_s=rate)
