"""The routes' settings. The router tells a hook only a route's name, so they are kept in a file."""

import json
import os
import pwd
from dataclasses import asdict, dataclass
from pathlib import Path

from ec2gahp.model import Account

VERSION = 1
FILE_NAME = "routes.json"
PREFIX = "EC2E_"  # of our routes' names in the router, which may have others


@dataclass(frozen=True, slots=True)
class Route:
    name: str
    url: str
    access_key_file: str
    secret_key_file: str
    ami: str
    instance_type: str
    bucket: str
    max_attempts: int

    @property
    def account(self) -> Account:
        return Account(self.url, _own(self.access_key_file), _own(self.secret_key_file))


def _own(path: str) -> str:
    """`~/` is the home of the job's owner. A hook's HOME is the router's."""
    return pwd.getpwuid(os.getuid()).pw_dir + path[1:] if path.startswith("~/") else path


def load(folder: Path) -> list[Route]:
    """In the order in which they were first set up."""
    path = folder / FILE_NAME
    try:
        document = json.loads(path.read_bytes())
        if document["version"] != VERSION:
            raise ValueError(f"its version is not {VERSION}")
        return [Route(**fields) for fields in document["routes"]]
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def dumps(routes: list[Route]) -> str:
    return json.dumps({"version": VERSION, "routes": list(map(asdict, routes))}, indent=2) + "\n"
