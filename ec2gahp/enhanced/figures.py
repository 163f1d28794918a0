"""The allow-list: the only attributes that take their values from an instance's report."""

import math

from ec2gahp.enhanced.ads import Ad, Value
from ec2gahp.enhanced.manifest import Run


def of(run: Run, source: Ad) -> dict[str, Value]:
    """The router has copied the instance's figures to the source job; these replace them."""
    started = int(run.started)
    duration = round(run.duration, 3)
    user_cpu, system_cpu = round(run.user_cpu, 3), round(run.system_cpu, 3)
    memory = max(run.memory_kib, 1)  # a job may end before it can be measured
    return {
        "ExitBySignal": run.signal is not None,
        "ExitCode": run.exit_code,
        "ExitSignal": run.signal,
        "JobStartDate": started,
        "JobCurrentStartDate": started,
        "JobCurrentStartExecutingDate": started,
        "CompletionDate": int(run.started + run.duration),
        "JobDuration": duration,
        "RemoteWallClockTime": duration,
        "LastRemoteWallClockTime": duration,
        "CommittedTime": round(duration),
        "ActivationExecutionDuration": round(duration),  # the user log's TimeExecute
        "RemoteUserCpu": user_cpu,
        "RemoteSysCpu": system_cpu,
        "CumulativeRemoteUserCpu": user_cpu,
        "CumulativeRemoteSysCpu": system_cpu,
        "CpusUsage": round((user_cpu + system_cpu) / max(duration, 0.001), 3),
        "ResidentSetSize": memory,
        "ImageSize": memory,
        "MemoryUsage": math.ceil(memory / 1024),
        "NumJobCompletions": source.integer("NumJobCompletions") + 1,
    }
