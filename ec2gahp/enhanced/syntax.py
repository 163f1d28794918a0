"""The small languages inside a job ad's strings: arguments, environment, lists and remaps."""

import re

_WORD = re.compile(r"(?:[^ \t\r\n']|'[^']*')+")
_QUOTED = re.compile(r"'((?:[^']|'')*)'")


def old_words(text: str) -> list[str]:
    """`Args`: blanks separate, and nothing quotes."""
    return re.findall(r"[^ \t\r\n]+", text)


def new_words(text: str) -> list[str]:
    """`Arguments` and `Environment`: single quotes group, and inside them two make one."""
    if text.count("'") % 2:
        raise ValueError("a single quote is not closed")
    words = _WORD.findall(text)
    return [_QUOTED.sub(lambda match: match[1].replace("''", "'"), word) for word in words]


def environment(assignments: list[str]) -> dict[str, str]:
    variables = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not (name and equals):
            raise ValueError("an entry is not NAME=VALUE")  # unquoted: it may be a secret
        variables[name] = value
    return variables


def old_assignments(text: str, delimiter: str) -> list[str]:
    """`Env`."""
    return [entry.lstrip() for entry in text.split(delimiter) if entry.strip()]


def file_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def remaps(text: str) -> dict[str, str]:
    """`name = place; ...`, where a backslash takes the meaning from `;` and `=`."""
    places: dict[str, str] = {}
    for rule in filter(str.strip, re.split(r"(?<!\\);", text)):
        sides = re.split(r"(?<!\\)=", rule, maxsplit=1)
        sides = [re.sub(r"\\([;=])", r"\1", side.strip()) for side in sides]
        if len(sides) != 2 or not all(sides):
            raise ValueError(f"{rule.strip()!r} is not NAME = PLACE")
        places.setdefault(sides[0].rstrip("/"), sides[1])
    return places
