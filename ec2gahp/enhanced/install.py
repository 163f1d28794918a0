"""What `setup` writes: the hooks' scripts, the routes' settings and HTCondor's configuration."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import ec2gahp
from ec2gahp.enhanced import routes
from ec2gahp.enhanced.routes import Route
from ec2gahp.failures import TRANSIENT_MARK

_HOOKS = {
    "translate": "TRANSLATE_JOB",
    "status": "UPDATE_JOB_INFO",
    "finalize": "JOB_FINALIZE",
    "cleanup": "JOB_CLEANUP",
}

# No `exec`: the router takes death by a signal for success, so the shell stays to report it.
_SCRIPT = """\
#!/bin/sh
# Written by `ec2gahp enhanced setup`.
PATH=$PATH:{tools}
{python} {flags} -c {code} {hook} {folder} $PPID || exit {failure}
"""
_CODE = (
    "import sys; sys.path += {path!r}; "
    "from ec2gahp.enhanced.hooks import main; sys.exit(main(*sys.argv[1:]))"
)

_CONFIGURATION = """\
# EC2 Enhanced, from `ec2gahp enhanced setup`.
DAEMON_LIST = $(DAEMON_LIST) JOB_ROUTER
# The router cuts a hook's output at this size.
PIPE_BUFFER_MAX = 1048576
JOB_ROUTER_HOOK_KEYWORD = EC2E
{hooks}
EC2E_ATTRS_TO_COPY = EC2RunAttempts, EC2Progress

# The hooks ask for a hold, and the schedd makes it once the router has let go of the job.
EC2E_WANTS_HOLD = (EC2HoldAt =?= (NumHolds ?: 0))
SYSTEM_PERIODIC_HOLD_NAMES = $(SYSTEM_PERIODIC_HOLD_NAMES) EC2E EC2E_UNFIT
SYSTEM_PERIODIC_HOLD_EC2E = $(EC2E_WANTS_HOLD) && JobStatus == 1 && Managed =!= "External"
SYSTEM_PERIODIC_HOLD_EC2E_REASON = EC2HoldReason

# Jobs that no route would take. Grid, scheduler and local jobs run as they always do.
EC2E_ROUTE = (EC2Route ?: "{first}")
EC2E_UNFIT = (JobUniverse != 5 ? "only vanilla jobs can run in EC2" : \\
  HookKeyword =!= undefined ? "a job with a HookKeyword cannot run in EC2" : \\
  member($(EC2E_ROUTE), {{{names}}}) =!= true ? "EC2Route must be one of: {listing}" : "")
SYSTEM_PERIODIC_HOLD_EC2E_UNFIT = WantAWS =?= true && JobStatus == 1 && \\
  !member(JobUniverse, {{7, 9, 12}}) && Managed =!= "External" && $(EC2E_UNFIT) != ""
SYSTEM_PERIODIC_HOLD_EC2E_UNFIT_REASON = strcat("EC2 Enhanced: ", $(EC2E_UNFIT))

# A delivery that met an outage is tried again, for about a day.
SYSTEM_PERIODIC_RELEASE_NAMES = $(SYSTEM_PERIODIC_RELEASE_NAMES) EC2E
SYSTEM_PERIODIC_RELEASE_EC2E = HoldReason =?= EC2HoldReason && EC2KeptResult =!= undefined && \\
  substr(HoldReason, 0, {marked_length}) == "{marked}" && \\
  NumHolds < 100 && time() - EnteredCurrentStatus > 600
"""

# The router moves the universe that translate printed to Remote_JobUniverse; COPY puts it back.
_ROUTE = """
JOB_ROUTER_ROUTE_NAMES = $(JOB_ROUTER_ROUTE_NAMES) {prefix}{name}
JOB_ROUTER_ROUTE_{prefix}{name} @=end
  UNIVERSE grid
  GridResource = "ec2 {url}"
  MaxJobs = 100
  MaxIdleJobs = 20
  REQUIREMENTS WantAWS =?= true && JobUniverse == 5 && HookKeyword =?= undefined && \\
    (EC2Route ?: "{first}") == "{name}" && EC2HoldAt =!= (NumHolds ?: 0)
  COPY Remote_JobUniverse JobUniverse
@end
"""


def write(folder: Path, all_routes: list[Route]) -> None:
    for hook in _HOOKS:
        _replace(folder / hook, _script(hook, folder), 0o755)
    _replace(folder / routes.FILE_NAME, routes.dumps(all_routes), 0o644)


def configuration(folder: Path, all_routes: list[Route]) -> str:
    names = [route.name for route in all_routes]
    marked = f"EC2 Enhanced: {TRANSIENT_MARK}"
    head = _CONFIGURATION.format(
        hooks="\n".join(f"EC2E_HOOK_{knob} = {folder / hook}" for hook, knob in _HOOKS.items()),
        first=names[0],
        names=", ".join(f'"{name}"' for name in names),
        listing=", ".join(names),
        marked=marked,
        marked_length=len(marked),
    )
    return head + "".join(
        _ROUTE.format(prefix=routes.PREFIX, name=route.name, url=route.url, first=names[0])
        for route in all_routes
    )


def _script(hook: str, folder: Path) -> str:
    is_status = hook == "status"
    package_home = str(Path(ec2gahp.__file__).parent.parent)
    return _SCRIPT.format(
        # A router's PATH may lack HTCondor's tools.
        tools=shlex.quote(os.path.dirname(shutil.which("condor_qedit") or "/usr/bin/")),
        python=shlex.quote(sys.executable),
        flags="-I -X utf8" + " -S" * is_status,  # status needs no library, nor the search for them
        code=shlex.quote(_CODE.format(path=[package_home])),
        hook=hook,
        folder=shlex.quote(str(folder)),
        failure=int(not is_status),
    )


def _replace(path: Path, text: str, mode: int) -> None:
    """A router may be running the old one."""
    temporary = path.with_name(f".{path.name}.new")
    temporary.write_text(text)
    temporary.chmod(mode)
    temporary.replace(path)
