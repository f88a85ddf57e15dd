"""Runs seawall beside nginx, Varnish and HAProxy, and writes results.json, results.md and plots."""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from . import costs, events, freshness, protocols, rates, report
from .rig import CORES, Rig

ROOT = Path(__file__).parent.parent
WORKLOADS = {
    work.__name__.replace("_", "-"): work
    for work in [
        *(freshness.fresh_reads, rates.hits_1k, rates.hits_64k, rates.hits_browser, rates.hit_latency),
        *(rates.pass_through, rates.misses, rates.redis_hits, rates.features, rates.features_tenfold),
        rates.entries,
        *(freshness.commit_to_fresh, freshness.big_update, freshness.replay, freshness.hit_ratio),
        *(costs.cold_key, costs.fleet_cost, costs.guard_build, costs.transfers, costs.idle_connections),
        *(protocols.protocols, protocols.protocols_tenfold),
        *(events.missing_keys, events.purge, events.takeover, events.frozen_redis, events.many_tables),
        events.catalog_reads,
    ]
}


def arguments() -> argparse.Namespace:
    listing = "workloads:\n" + "\n".join(f"  {name:18}{work.__doc__}" for name, work in WORKLOADS.items())
    plain = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("scripts/bench", None, __doc__, listing, formatter_class=plain)
    parser.add_argument("workload", nargs="*", help="which to run (default: all)")
    parser.add_argument("--seawall", type=Path, help="a prebuilt binary (default: build a release)")
    parser.add_argument("--rounds", type=int, help="interleaved rounds (default: 5)")
    parser.add_argument("--seconds", type=int, help="for each subject in a round (default: 2)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to see that it all runs")
    parser.add_argument("--paths", type=Path, help="/products/ID lines, for replay and hit-ratio")
    parser.add_argument("--out", type=Path, default=ROOT / "target/bench", help="default: target/bench")
    args = parser.parse_args()
    for name in set(args.workload) - set(WORKLOADS):
        parser.error(f"{name} is not one of {', '.join(WORKLOADS)}")
    for path in args.seawall, args.paths:
        if path and not path.is_file():
            parser.error(f"{path} is not a file")
    return args


def main() -> int:
    args = arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not args.seawall:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    binary = (
        args.seawall or ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/seawall"
    ).resolve()
    rounds, seconds = args.rounds or (1 if args.quick else 5), args.seconds or (1 if args.quick else 2)
    method = f"{len(CORES)} cores, {platform.machine()}, Linux {platform.release()}. "
    method += f"Medians of {rounds} rounds of {seconds} s{', at quick sizes' if args.quick else ''}. "
    page = f"# Benchmarks\n\n{method}In brackets: seawall's figure over that one, as a median of ratios.\n"
    results: dict[str, report.Figures | None] = {}
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.workload or WORKLOADS:
        section = f"\n## {name}\n\n{WORKLOADS[name].__doc__}\n\n"
        print(section, end="", flush=True)
        try:
            with TemporaryDirectory(prefix="seawall-bench-") as scratch, ExitStack() as stack:
                # Under root, nginx's worker is another user.
                os.chmod(scratch, 0o755)
                rig = Rig(binary, Path(scratch), rounds, seconds, args.quick, args.paths, stack)
                WORKLOADS[name](rig)
            (args.out / f"{name}.svg").write_text(report.bars(name, rig.figures))
            results[name], body = rig.figures, f"{report.table(rig.figures)}\n![{name}]({name}.svg)\n"
        except Exception:
            traceback.print_exc()
            results[name], body = None, "Failed.\n"
        print(body, end="", flush=True)
        page += section + body
        (args.out / "results.md").write_text(page)
        (args.out / "results.json").write_text(json.dumps({"method": method, "results": results}, indent=1))
    print(f"\nWritten to {args.out}")
    return int(None in results.values())


sys.exit(main())
