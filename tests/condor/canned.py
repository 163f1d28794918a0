"""An EC2 that gives a prepared reply, so that two servers can be shown the very same bytes."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>\n'
NAMESPACE = "http://ec2.amazonaws.com/doc/2016-11-15/"
REQUEST_ID = "<requestId>59dbff89-35bd-4eac-99ed-be587example</requestId>"


@dataclass(frozen=True)
class Reply:
    body: str
    status: int = 200
    server: str = "AmazonEC2"


def xml(**elements):
    """A dict becomes nested elements, and a list a row of <item>s."""
    return "".join(f"<{name}>{_content(value)}</{name}>" for name, value in elements.items())


def _content(value):
    if isinstance(value, list):
        return "".join(xml(item=item) for item in value)
    return xml(**value) if isinstance(value, dict) else value


def document(action, **elements):
    root = f"{action}Response"
    return Reply(f'{DECLARATION}<{root} xmlns="{NAMESPACE}">{REQUEST_ID}{xml(**elements)}</{root}>')


def error(status, code):
    errors = {"Error": {"Code": code, "Message": "Said by EC2."}}
    return Reply(DECLARATION + xml(Response={"Errors": errors, "RequestID": "r-1"}), status)


def is_key_look_up(call):
    return call["Action"] == "DescribeKeyPairs" and "KeyName.1" in call


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        query = self.rfile.read(int(self.headers["Content-Length"])).decode()
        call = dict(parse_qsl(query, keep_blank_values=True))
        self.server.calls.append(call)
        reply = error(400, "InvalidKeyPair.NotFound") if is_key_look_up(call) else self.server.reply
        self.send_response_only(reply.status)
        self.send_header("Server", reply.server)
        self.send_header("Content-Length", len(reply.body.encode()))
        self.end_headers()
        self.wfile.write(reply.body.encode())


@contextmanager
def serve():
    """Yields the server: set its `reply`, and read the parameters of its `calls`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.calls = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
