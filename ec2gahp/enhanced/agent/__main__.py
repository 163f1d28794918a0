"""Fetch, run, upload, report. The user data shuts the instance down however this ends."""
# ruff: noqa: UP006, UP035

import contextlib
import functools
import json
import os
import pwd
import sys
import time
from typing import Any, Dict, List, Tuple

from . import files, process, web
from .files import Json, Unfit

VERSION = 1
FETCH_SECONDS = 900
UPLOAD_SECONDS = 3600  # a finished job is worth a longer wait


class Abandoned(Exception):
    """The job was removed or held, or its URLs have expired: no result can arrive."""


class Agent:
    def __init__(self, url: str) -> None:
        self.url = url
        self.manifest = web.persist("fetch the manifest", FETCH_SECONDS, self.read_manifest)
        if self.manifest["version"] != VERSION:
            raise SystemExit("the manifest has another version than this agent")

    def read_manifest(self) -> Any:
        with web.request("GET", self.url) as reply:
            try:
                return json.loads(reply.read().decode())
            except ValueError:
                raise web.Damaged("the reply is no manifest") from None

    def serve(self) -> None:
        report = {"version": VERSION}  # type: Json
        try:
            self.work(report)
        except Abandoned:
            raise
        except Exception as error:
            report.update(problem=str(error) or repr(error), retry=not isinstance(error, Unfit))
        data = json.dumps(report).encode()
        url = self.manifest["report"]["put"]
        web.persist("report", UPLOAD_SECONDS, lambda: web.put(url, [data], len(data)))

    def work(self, report: Json) -> None:
        marker = self.manifest["marker"]["delete"]
        web.persist("delete the boot marker", FETCH_SECONDS, lambda: web.delete(marker))
        self.tell("fetching")
        os.mkdir(files.SCRATCH)
        web.persist("fetch the inputs", FETCH_SECONDS, lambda: files.fetch(self.manifest["inputs"]))
        before = files.stamps()
        self.tell("running")
        report["run"] = process.run(self.manifest["job"], self.check_running)
        self.tell("uploading")
        self.check_wanted()
        found, report["missing"] = self.find_outputs(before)
        url = self.manifest["outputs"]["put"]
        digest = web.persist("upload the outputs", UPLOAD_SECONDS, lambda: files.upload(url, found))
        report["outputs"] = {"files": [entry for _, entry in found], "sha256": digest}

    def find_outputs(self, before: Dict[str, Any]) -> Tuple[List[Tuple[bytes, Json]], List[str]]:
        job, outputs = self.manifest["job"], self.manifest["outputs"]
        wanted = outputs["wanted"]
        if wanted is None:
            changed = [name for name, now in files.stamps().items() if now != before.get(name)]
            wanted = [[name, name] for name in sorted(changed) if name != job["executable"]]
        by_name = {}  # type: Dict[str, Tuple[bytes, Json]]
        missing = []
        for path, name in wanted:
            try:
                by_name.update((x[1]["name"], x) for x in files.find(files.in_scratch(path), name))
            except OSError as error:
                missing.append(f"{path}: {error.strerror}")
        for name in filter(None, (job["stdout"], job["stderr"])):
            by_name[name] = next(files.find(files.raw(name), name))
        found = list(by_name.values())
        size = sum(entry["size"] or 0 for _, entry in found)
        if size > outputs["max_bytes"] or len(found) > outputs["max_files"]:
            raise Unfit(f"the outputs are over the limit: {size} bytes in {len(found)} files")
        return found, missing

    def tell(self, phase: str) -> None:
        url = self.manifest["progress"][phase]
        with contextlib.suppress(web.Failed):  # progress is only a courtesy
            web.persist("tell of progress", 3, lambda: web.touch(url))

    def check_running(self) -> None:
        if time.time() > self.manifest["deadline"]:
            raise Unfit("the job was still running when its signed URLs were about to expire")
        self.check_wanted()

    def check_wanted(self) -> None:
        try:
            web.persist("look for the manifest", 0, lambda: web.touch(self.url))
        except web.Failed as failure:
            if failure.status in web.GONE:
                raise Abandoned from None

    def withdraw(self) -> None:
        """Cleanup runs before the instance is stopped, so it can miss what we upload."""
        for url in (self.manifest["outputs"]["delete"], self.manifest["report"]["delete"]):
            web.persist("withdraw the result", 30, functools.partial(web.delete, url))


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
    agent = Agent(url)
    try:
        agent.serve()
        agent.check_wanted()
    except Abandoned:
        agent.withdraw()


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except web.Failed as failure:
        sys.exit(f"ec2gahp agent: {failure}")
