"""A `condor_q` for a real process's PATH. The lab has the real one."""

import json
import os
import time


class FakeCondor:
    def __init__(self, folder):
        self._folder = folder
        self._ads = []
        self.env = {"PATH": f"{folder}:{os.environ['PATH']}"}
        folder.mkdir()
        for tool, script in {"q": f"cat '{folder}/ads'", "qedit": ":", "hold": ":"}.items():
            (folder / f"condor_{tool}").write_text(f"#!/bin/sh\n{script}\n")
            (folder / f"condor_{tool}").chmod(0o755)
        self._write()

    def add(self, gahp, id, status, *names, **attributes):
        """`names` are the job's token and instance."""
        url, access, secret = gahp.account.values()
        cluster, proc = map(int, id.split("."))
        ad = {"ClusterId": cluster, "ProcId": proc, "JobStatus": status}
        ad |= {"GridResource": f"ec2 {url}", "EnteredCurrentStatus": int(time.time())}
        ad |= {"EC2AccessKeyId": access, "EC2SecretAccessKey": secret}
        ad |= {"GridJobId": " ".join(["ec2", url, *names]) if names else None}
        self._ads.append(ad | attributes)
        self._write()

    def fail(self):
        (self._folder / "ads").unlink()

    def _write(self):
        (self._folder / "new").write_text(json.dumps(self._ads))
        (self._folder / "new").replace(self._folder / "ads")
