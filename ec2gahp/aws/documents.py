"""Readers for replies. Each refuses a 2xx that is not the document it expects."""

import json
from collections.abc import Mapping
from typing import Any

from lxml import etree

from ec2gahp.aws.calls import Call, ForeignReply
from ec2gahp.failures import Failure
from ec2gahp.model import Reply

Element = etree._Element


def parse_xml(body: bytes) -> Element:
    # A parser serves one thread at a time, so each document gets its own.
    parser = etree.XMLParser(resolve_entities=False, remove_blank_text=True, collect_ids=False)
    try:
        return etree.fromstring(body.lstrip(), parser)
    except etree.XMLSyntaxError:
        raise ForeignReply("it is cut short or is not XML") from None


def xml_root(reply: Reply, name: str) -> Element:
    root = parse_xml(reply.body)
    if local_name(root) != name:
        raise ForeignReply(f"it is no {name}")
    return root


def local_name(element: Element) -> str:
    return str(element.tag).rpartition("}")[2]


def items(element: Element, path: str) -> list[Element]:
    """The elements at a path such as `instancesSet/item`, in whatever namespace."""
    return element.findall(_any_namespace(path))


def text(element: Element, path: str) -> str | None:
    return element.findtext(_any_namespace(path)) or None


def required_text(element: Element, path: str) -> str:
    if (value := text(element, path)) is None:
        raise ForeignReply(f"it lacks {path}")
    return value


def _any_namespace(path: str) -> str:
    return "{*}" + path.replace("/", "/{*}")


def json_object(reply: Reply) -> dict[str, Any]:
    try:
        document = json.loads(reply.body)
    except (ValueError, RecursionError):
        raise ForeignReply("it is cut short or is not JSON") from None
    if not isinstance(document, dict):
        raise ForeignReply("it is no JSON object")
    return document


def nothing(reply: Reply) -> None:
    """For calls whose success has no content. A page from a proxy has."""
    if reply.body.strip() not in (b"", b"{}", b"null"):
        raise ForeignReply("it has a body where none belongs")


def acknowledged(operation: str, params: Mapping[str, str]) -> Call[None]:
    """An EC2 call whose reply says no more than that it was done."""

    def read(reply: Reply) -> None:
        if text(xml_root(reply, f"{operation}Response"), "return") == "false":
            raise Failure("E_REFUSED", f"The service answered {operation} with 'false'.")

    return Call("ec2", operation, params, read)
