"""Fetch, run, upload, report. The user data shuts the instance down however this ends."""
# ruff: noqa: UP006, UP035

import functools
import json
import os
import pwd
import sys
from typing import Any, Dict, List

from . import files, process, web
from .files import Found, Json, Unfit
from .heart import Heart
from .links import Abandoned, Links

REPORT_VERSION = 1
FETCH_SECONDS = 900
UPLOAD_SECONDS = 3600  # a finished job is worth a longer wait


class Agent:
    def __init__(self, links: Links) -> None:
        self.links = links
        self.manifest = links.use("GET manifest", FETCH_SECONDS, web.get_json)
        self.heart = Heart(links, self.manifest)

    def serve(self) -> None:
        report = {"version": REPORT_VERSION}  # type: Json
        self.heart.start()
        try:
            try:
                self.work(report)
            except Abandoned:
                raise
            except Exception as error:
                report.update(problem=str(error) or repr(error), retry=not isinstance(error, Unfit))
            data = encoded(report)
            self.links.use(
                "PUT report", UPLOAD_SECONDS, lambda url: web.put(url, [data], len(data))
            )
        finally:
            self.heart.stop()

    def work(self, report: Json) -> None:
        os.mkdir(files.SCRATCH)
        for bundle in self.manifest["inputs"]:
            fetch = functools.partial(files.fetch, bundle)
            self.links.use("GET " + bundle["object"], FETCH_SECONDS, fetch)
        before = files.stamps()
        self.heart.phase = "running"
        report["run"] = process.run(self.manifest["job"], self.heart.usage, self.links.check_wanted)
        self.heart.phase = "uploading"
        self.links.refresh()
        self.links.check_wanted()
        missing = []  # type: List[str]
        try:
            found = self.find_outputs(before, missing)
        except (OSError, RecursionError) as error:  # another run would leave the same
            raise Unfit(f"cannot collect the outputs: {error}") from None
        digest = self.links.use("PUT outputs", UPLOAD_SECONDS, lambda url: files.upload(url, found))
        report["missing"] = missing[:5]
        report["outputs"] = {"files": [entry for _, entry in found], "sha256": digest}

    def find_outputs(self, before: Dict[str, Any], missing: List[str]) -> List[Found]:
        job, outputs = self.manifest["job"], self.manifest["outputs"]
        wanted = outputs["wanted"]
        if wanted is None:
            changed = [name for name, now in files.stamps().items() if now != before.get(name)]
            wanted = [[name, name] for name in sorted(changed) if name != job["executable"]]
        places = [(files.in_scratch(path), name) for path, name in wanted]
        places += [(files.raw(name), name) for name in (job["stdout"], job["stderr"]) if name]
        by_name = {
            x[1]["name"]: x for path, name in places for x in files.find(path, name, missing)
        }
        found = list(by_name.values())
        size = sum(entry["size"] or 0 for _, entry in found)
        if size > outputs["max_bytes"] or len(found) > outputs["max_files"]:
            raise Unfit(f"the outputs are over the limit: {size} bytes in {len(found)} files")
        size = len(encoded([entry for _, entry in found]))
        if size > outputs["max_list_bytes"]:
            raise Unfit(f"the list of the outputs' names is over the limit: {size} bytes")
        return found


def encoded(value: Any) -> bytes:
    """A byte of a name that is not UTF-8 becomes JSON's escape for its surrogate."""
    return json.dumps(value, ensure_ascii=False).encode("utf-8", "backslashreplace")


def drop_privileges() -> None:
    if os.getuid() == 0:
        user = pwd.getpwnam("nobody")
        os.chown(".", user.pw_uid, user.pw_gid)
        os.setgroups([])
        os.setgid(user.pw_gid)
        os.setuid(user.pw_uid)


def main(url: str) -> None:
    os.umask(0o022)
    drop_privileges()
    links = Links(url)
    web.persist("GET links", FETCH_SECONDS, links.load)
    try:
        Agent(links).serve()
        links.refresh()
        links.check_wanted()
    except Abandoned:
        # Cleanup runs before the instance is stopped, so it can miss what we upload.
        for what in ("heartbeat", "outputs", "report"):
            links.use("DELETE " + what, 30, web.delete)


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except web.Failed as failure:
        sys.exit(f"ec2gahp agent: {failure}")
