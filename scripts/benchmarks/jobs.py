"""1,000 jobs from submission to removal, under the real grid manager and EC2's quotas."""

import asyncio
import time
from pathlib import Path

from scripts.benchmarks.figures import Figure
from scripts.benchmarks.rig import OURS, cloud, expect, folder
from tests.condor.pool import Pool
from tests.condor.userlog import Code

_JOBS = 1000
_LONGEST = 1800


def _wait_for_all(pool, code):
    def all_logged():
        expect("holds", pool.events(Code.HELD), [])
        expect("completions", pool.events(Code.TERMINATED), [])
        return len({event.job for event in pool.events(code)}) == _JOBS

    pool.wait_until(all_logged, f"every job logs {code.name}", _LONGEST)
    return time.monotonic()


def _run_jobs(home, url, batching):
    home.parent.chmod(0o755)
    pool = Pool(home)
    recommended = pool.run(OURS, "config").stdout
    pool.start(recommended, EC2_GAHP_BATCH_LAUNCHES=batching, GRIDMANAGER_DEBUG="")
    try:
        submitted = time.monotonic()
        pool.submit_ec2(url, _JOBS, ec2_tag_Project="benchmark")
        running = _wait_for_all(pool, Code.EXECUTE)
        pool.run("condor_rm", "-all")
        return running - submitted, _wait_for_all(pool, Code.ABORTED) - running
    finally:
        pool.run("condor_off", "-master", "-fast")
        pool.wait_until(lambda: not pool.pids("condor_|ec2gahp"), "the pool has ended")


async def _jobs(batching):
    with folder() as name:
        async with cloud("--quotas") as ec2:
            up, down = await asyncio.to_thread(_run_jobs, Path(name, "alice"), ec2.url, batching)
            truth = await ec2.truth()
    expect("launched and left", (truth["launched"], truth["alive"]), (_JOBS, 0))
    yield Figure(f"1,000 jobs, batching {'on' if batching else 'off'}, seconds", up + down)
    yield Figure("  until all run", up)
    yield Figure("  from condor_rm until all have left", down)
    for action in ("RunInstances", "CreateTags", "TerminateInstances"):
        yield Figure(f"  calls of {action}", len(truth["calls"][action]))


def jobs():
    """1,000 jobs under the grid manager, one launch a call (10 minutes)."""
    return _jobs(batching=False)


def batched_jobs():
    """The same with batching on."""
    return _jobs(batching=True)
