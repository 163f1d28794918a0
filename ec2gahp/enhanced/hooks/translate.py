"""Before each attempt: send the job to S3, and print the routed job's ad.

The router repeats a failed translate without end, and every path to another instance leads through
here. So this is where attempts are bounded, and whatever waiting will not mend becomes a hold.
"""

import asyncio
import contextlib
import re
import time
from pathlib import Path

from ec2gahp.enhanced import inputs, job, manifest, progress, routes, schedd, store, userdata
from ec2gahp.enhanced.ads import Ad, Value, render, split
from ec2gahp.enhanced.attempt import URL_SECONDS, Attempt, new_private_folder, spill_file
from ec2gahp.enhanced.hooks import Declined
from ec2gahp.enhanced.job import Job, Unrunnable
from ec2gahp.enhanced.routes import Route
from ec2gahp.failures import Failure, describe

RETRY_SECONDS = 120
BOOT_SECONDS = 1800  # bare metal is slow to boot, and the agent waits out an outage of S3
_REPORTING_SECONDS = 3600  # a job that outlasts its URLs is ended in time to say so
_GRID, _SCHEDULER = 9, 7  # universes
# For an instance that froze, backstop and all. By then nothing could report any more.
_LAST_RESORT = f"PeriodicRemove = JobStatus < 3 && time() - QDate > {URL_SECONDS}\n"


def run(text: str, folder: str) -> str:
    route_text, source_text = split(text)
    name = re.search(rf'\bName = "{routes.PREFIX}(\w+)"', route_text)
    if not name:
        return source_text  # another route's job: as if there were no hook
    source = Ad(source_text)
    try:
        return render(_routed_ad(source, _route(Path(folder), name[1]))) + _LAST_RESORT
    except Exception as error:
        reason = str(error) if isinstance(error, Unrunnable) else describe(error)
        changes: dict[str, Value] = {"EC2LastProblem": describe(error)}
        if not (isinstance(error, Failure) and error.transient):
            changes = schedd.hold_request(source.job_id, reason, source.integer("EC2RunAttempts"))
        schedd.edit(source.job_id, changes)
        raise Declined(reason) from None


def _route(folder: Path, name: str) -> Route:
    for route in routes.load(folder):
        if route.name == name:
            return route
    raise Unrunnable(f"the route {name} is not in {folder / routes.FILE_NAME}")


def _routed_ad(source: Ad, route: Route) -> dict[str, Value]:
    """Built afresh, not copied: the source's policy would judge the instance, not the job."""
    attempts = source.integer("EC2RunAttempts")
    common: dict[str, Value] = {
        "MyType": "Job",
        "Owner": source.string("Owner"),
        "RoutedFromJobId": source.job_id,  # the router adds it too late for some cleanups
        "Iwd": "/",
        **dict.fromkeys(("In", "Out", "Err"), "/dev/null"),
        "Requirements": True,
        "JobNotification": 0,
        "JobPrio": source.integer("JobPrio"),
        "ImageSize": source.integer("ImageSize"),
        "ExitCode": 255,  # the router copies it to the source, so a skipped finalize is no success
    }
    if kept := source.string("EC2KeptResult"):
        # Finalize runs only after a routed job has completed. This one needs no instance.
        attempt = Attempt(route.account, route.bucket, kept)
        caller: dict[str, Value] = {
            "JobUniverse": _SCHEDULER,
            "Cmd": "/bin/false",
            "EC2RunAttempts": attempts,
        }
        return common | attempt.attributes() | caller
    spent = attempts - source.integer("EC2AttemptsAtHold")
    if spent >= route.max_attempts:
        cause = source.string("EC2LastProblem") or "the routed job was removed"
        raise Unrunnable(f"gave up after {spent} attempt{'s' * (spent > 1)}; the last: {cause}")
    attempt = Attempt.new(route.account, route.bucket, source)
    user_data_file = asyncio.run(_prepare(attempt, job.read(source)))
    instance: dict[str, Value] = {
        "JobUniverse": _GRID,
        "Cmd": f"EC2 Enhanced {source.job_id}",
        "EC2AmiID": route.ami,
        "EC2InstanceType": route.instance_type,
        "EC2UserDataFile": str(user_data_file),
        "EC2RunAttempts": attempts + 1,
        "EC2Progress": progress.PHASES[0],
        "EC2BootTimeout": BOOT_SECONDS,
    }
    return common | attempt.attributes() | instance


async def _prepare(attempt: Attempt, work: Job) -> Path:
    with spill_file() as (file, path):
        bundle = inputs.pack(work, file)
        async with store.connect(attempt, RETRY_SECONDS) as remote:
            try:
                await remote.upload("inputs", path, bundle.size)
                return await _publish(remote, work, bundle)
            except Exception:
                # No routed job, so no cleanup hook.
                with contextlib.suppress(Failure):
                    await remote.hurried().sweep()
                raise


async def _publish(remote: store.Store, work: Job, bundle: manifest.Bundle) -> Path:
    queue = await remote.create_queue()
    await remote.put("marker", progress.MARKER)
    links = manifest.Links(
        delete_marker=await remote.link("DeleteObject", "marker"),
        get_inputs=await remote.link("GetObject", "inputs"),
        put_outputs=await remote.link("PutObject", "outputs"),
        delete_outputs=await remote.link("DeleteObject", "outputs"),
        put_report=await remote.link("PutObject", "report"),
        delete_report=await remote.link("DeleteObject", "report"),
        progress={phase: await remote.send_link(queue, phase) for phase in progress.PHASES[1:]},
    )
    deadline = time.time() + URL_SECONDS - _REPORTING_SECONDS
    await remote.put("manifest", manifest.write(work, bundle, links, deadline))
    user_data = userdata.build(await remote.link("GetObject", "manifest"))
    receive, marker = await remote.receive_link(queue), await remote.link("GetObject", "marker")
    private = new_private_folder()
    (private / progress.QUEUE_URL_FILE).write_text(receive)
    (private / progress.MARKER_URL_FILE).write_text(marker)
    (private / "user-data").write_bytes(user_data)
    return private / "user-data"
