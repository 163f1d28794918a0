"""Values in the JSON replies of EventBridge and Lambda."""

from typing import Any, TypeVar

from ec2gahp.aws.calls import ForeignReply

T = TypeVar("T")


def required(document: dict[str, Any], name: str, kind: type[T]) -> T:
    value = document.get(name)
    if not isinstance(value, kind) or value == "":
        raise ForeignReply(f"it lacks {name}")
    return value
