"""Runs the rows that are named, prints each figure, and exits 1 if a target is missed."""

import argparse
import asyncio
import os
import sys

from scripts.benchmarks import calls, jobs, lifetime, listings
from scripts.benchmarks.figures import HEADER

USUAL = {
    "launches": calls.launches,
    "quota": calls.quota,
    "batched": calls.batched,
    "stops": calls.stops,
    "listing": listings.listing,
    "remote-listing": listings.remote_listing,
    "large-listing": listings.large_listing,
    "start": lifetime.start,
    "soak": lifetime.soak,
}
ROWS = USUAL | {"jobs": jobs.jobs, "batched-jobs": jobs.batched_jobs, "sold-out": jobs.sold_out}


def _chosen_rows():
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark",
        description="Measure ec2gahp against HTCondor's ec2_gahp. Exits 1 if a target is missed.",
        epilog="rows:\n" + "\n".join(f"  {name:<16}{row.__doc__}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="by default, all but the jobs")
    names = parser.parse_args().rows
    if unknown := [name for name in names if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; --help lists them")
    return names or list(USUAL)


async def _run(names):
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}\n{HEADER}", flush=True)
    missed = {}
    for name in names:
        async for figure in ROWS[name]():
            print(figure, flush=True)
            if figure.missed:
                missed[name] = None
    print(f"Targets missed in: {', '.join(missed)}" if missed else "No target is missed.")
    return 1 if missed else 0


sys.exit(asyncio.run(_run(_chosen_rows())))
