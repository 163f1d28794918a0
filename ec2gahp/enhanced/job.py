"""What a source job asks for, read from its ad, or the reason why an instance cannot give it."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from ec2gahp.enhanced import syntax
from ec2gahp.enhanced.ads import Ad

T = TypeVar("T")

# The names under which the two streams travel; HTCondor's own, so no job uses them.
STDOUT = "_condor_stdout"
STDERR = "_condor_stderr"

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_UNSUPPORTED = {
    "WantDocker": "a container",
    "WantContainer": "a container",
    "ContainerImage": "a container",
    "OutputDestination": "output_destination",
    "x509userproxy": "an X.509 proxy",
    "OAuthServicesNeeded": "OAuth tokens",
    "SuccessCheckpointExitCode": "checkpoints",
}
_MATCH_TIME = ("Cmd", "Args", "Arguments", "Env", "Environment", "In", "TransferInput")


class Unrunnable(Exception):
    """The job is held, with this as the reason."""


class Transfer(NamedTuple):
    path: str  # where it is, on the side that sends it
    name: str  # what it is called on arrival; empty for a folder that sends only its contents


@dataclass(frozen=True, slots=True)
class Job:
    iwd: str
    executable: str  # as the instance finds it: in the scratch folder, or an absolute path
    arguments: list[str]
    environment: dict[str, str]
    stdin: str | None  # likewise
    seconds: int  # for which it may run; 0 is no limit
    inputs: list[Transfer]
    outputs: list[Transfer] | None  # None: every new or changed file at the top
    streams: dict[str, str]  # STDOUT, STDERR: where each goes
    merged: bool  # standard error goes where standard output does
    remaps: dict[str, str]
    protected: list[str]  # files that no output may replace unless the job names them


def read(ad: Ad) -> Job:
    _refuse_unsupported(ad)
    iwd = ad.string("Iwd")
    inputs = _transfers(ad, "TransferInput")
    stdin = _send(ad, "In", "TransferIn", inputs)
    executable = _send(ad, "Cmd", "TransferExecutable", inputs)
    if not (executable and os.path.isabs(iwd)):
        raise Unrunnable("the job lacks an executable or an initial directory")
    out, err = _stream(ad, "Out", "TransferOut"), _stream(ad, "Err", "TransferErr")
    merged = bool(out) and os.path.normpath(os.path.join(iwd, out)) == os.path.normpath(
        os.path.join(iwd, err)
    )
    streams = {STDOUT: out, STDERR: "" if merged else err}
    listed = ad.value("TransferOutput") is not None
    protected = (ad.string(name) for name in ("Cmd", "UserLog", "DAGManNodesLog"))
    job = Job(
        iwd=iwd,
        executable=executable,
        arguments=_parse("arguments", lambda: _arguments(ad)),
        environment=_parse("environment", lambda: _environment(ad)),
        stdin=stdin,
        seconds=ad.integer("AllowedExecuteDuration"),
        inputs=inputs,
        outputs=_transfers(ad, "TransferOutput") if listed else None,
        streams={name: place for name, place in streams.items() if place},
        merged=merged,
        remaps=_parse("output remaps", lambda: syntax.remaps(ad.string("TransferOutputRemaps"))),
        protected=[os.path.join(iwd, path) for path in protected if path],
    )
    for path in (*(item.path for item in inputs), *job.remaps.values(), out, err):
        if _URL.match(path):
            raise Unrunnable(f"files cannot be transferred by URL ({path.partition(':')[0]}://)")
    return job


def _refuse_unsupported(ad: Ad) -> None:
    for name, what in _UNSUPPORTED.items():
        if ad.value(name) not in (None, False, ""):
            raise Unrunnable(f"the job needs {what}, which an instance does not offer")
    if ad.string("ShouldTransferFiles").upper() == "NO":
        raise Unrunnable("should_transfer_files is NO, but an instance shares no file system")
    for name in _MATCH_TIME:
        if "$$(" in ad.string(name):
            raise Unrunnable(f"{name} uses $$(), but the job is matched with no machine")


def _parse(what: str, parse: Callable[[], T]) -> T:
    try:
        return parse()
    except ValueError as error:
        raise Unrunnable(f"cannot read the job's {what}: {error}") from None


def _arguments(ad: Ad) -> list[str]:
    if ad.value("Arguments") is not None:
        return syntax.new_words(ad.string("Arguments"))
    return syntax.old_words(ad.string("Args"))


def _environment(ad: Ad) -> dict[str, str]:
    if ad.value("Environment") is not None:
        return syntax.environment(syntax.new_words(ad.string("Environment")))
    delimiter = ad.string("EnvDelim") or ";"
    return syntax.environment(syntax.old_assignments(ad.string("Env"), delimiter))


def _transfers(ad: Ad, attribute: str) -> list[Transfer]:
    preserve = ad.flag("PreserveRelativePaths")
    paths = syntax.file_list(ad.string(attribute))
    return [Transfer(path, _arrival_name(path, preserve)) for path in paths]


def _arrival_name(path: str, preserve: bool) -> str:
    relative = os.path.normpath(path)
    if preserve and relative.split("/")[0] not in ("", ".", ".."):
        return relative
    name = os.path.basename(path)
    return "" if name in (".", "..") else name


def _send(ad: Ad, attribute: str, switch: str, inputs: list[Transfer]) -> str | None:
    """Add the executable or standard input to `inputs`, and say where the instance has it."""
    path = ad.string(attribute)
    if path in ("", os.devnull):
        return None
    if not ad.flag(switch, default=True):
        return path
    inputs.append(Transfer(path, os.path.basename(path)))
    return inputs[-1].name


def _stream(ad: Ad, attribute: str, switch: str) -> str:
    path = ad.string(attribute)
    return path if path != os.devnull and ad.flag(switch, default=True) else ""
