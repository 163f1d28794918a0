"""HTTP on a loopback port, a thread for each connection, with the faults of the wire."""

import contextlib
import io
import socket
import ssl
import struct
import tempfile
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler
from typing import IO, Any

from ec2gahp.sandbox.certificates import Certificates
from ec2gahp.sandbox.faults import HANDSHAKE, Fault, Faults
from ec2gahp.sandbox.messages import Call, Reply

BLOCK = 1 << 20
MAX_BODY = 5 << 30  # S3's limit for one upload

Answer = Callable[[Call], tuple[Reply | None, Fault | None]]


class Listener:
    def __init__(
        self, port: int, answer: Answer, faults: Faults, certificates: Certificates | None = None
    ) -> None:
        self.answer = answer
        self.faults = faults
        self._certificates = certificates
        self._socket = socket.create_server(("127.0.0.1", port), backlog=1024)
        self.port: int = self._socket.getsockname()[1]
        self._connections: set[socket.socket] = set()
        self.idle: set[socket.socket] = set()
        self._closed = threading.Event()
        self._only_connection = threading.Lock()
        self._acceptor = threading.Thread(target=self._accept, name="sandbox", daemon=True)
        self._acceptor.start()

    def drop_idle_connections(self) -> None:
        _shut_down(self.idle)

    def close(self) -> None:
        self._closed.set()
        _shut_down({self._socket})  # wakes accept(), which close() would not
        self._acceptor.join()
        self._socket.close()
        _shut_down(self._connections)

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = self._socket.accept()
            except OSError:  # closed, or out of descriptors for now
                self._closed.wait(0.1)
                continue
            self._connections.add(connection)
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, plain: socket.socket) -> None:
        # TLS takes over its socket, so it gets a duplicate, and `plain` can always be shut down.
        turn = self._only_connection if self.faults.armed("simulator") else contextlib.nullcontext()
        with plain, turn, contextlib.suppress(OSError):
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._secured(plain.dup()) as connection:
                _Exchange(connection, plain, self)
        self._connections.discard(plain)
        self.idle.discard(plain)

    def _secured(self, connection: socket.socket) -> socket.socket:
        if not self._certificates:
            return connection
        fault = self.faults.strike(HANDSHAKE)
        if fault and fault.kind == "tls":
            with connection:
                connection.recv(BLOCK)
                connection.sendall(bytes.fromhex("15030300020228"))  # alert: handshake failure
            raise ssl.SSLError
        context = self._certificates.untrusted if fault else self._certificates.trusted
        return context.wrap_socket(connection, server_side=True)


def _shut_down(sockets: set[socket.socket]) -> None:
    for each in sockets.copy():
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


class _Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, connection: socket.socket, plain: socket.socket, listener: Listener) -> None:
        self._plain = plain
        self._listener = listener
        server: Any = listener
        super().__init__(connection, ("127.0.0.1", 0), server)

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_POST(self) -> None:
        self._listener.idle.discard(self._plain)
        with tempfile.SpooledTemporaryFile(BLOCK) as body:
            try:
                self._receive(body)
            except ValueError as error:
                self.send_error(400, explain=f"Unreadable body: {error}")
                return
            call = Call(self.command, self.path, self.headers, body)
            reply, fault = self._listener.answer(call)
        if reply is None:
            self._plain.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return
        call.status = reply.status
        self._send(reply, fault)
        self._listener.idle.add(self._plain)
        # A fault of the handshake can only strike a new connection.
        self.close_connection |= self._listener.faults.armed(*HANDSHAKE)

    do_GET = do_PUT = do_HEAD = do_DELETE = do_POST

    def _receive(self, body: IO[bytes]) -> None:
        if "chunked" in self.headers.get("Transfer-Encoding", ""):
            copy_chunks(self.rfile, body)
        else:
            _copy(self.rfile, body, int(self.headers.get("Content-Length", 0)))

    def _send(self, reply: Reply, fault: Fault | None) -> None:
        if (fault and fault.kind == "cut") or self._listener.faults.armed(*HANDSHAKE):
            self.close_connection = True
        if isinstance(reply.body, bytes) and self.command != "HEAD":
            reply.headers["Content-Length"] = str(len(reply.body))
        self.send_response_only(reply.status)
        for name, value in reply.headers.items():
            self.send_header(name, value)
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            for block in _blocks(reply, fault):
                self.wfile.write(block)


def _blocks(reply: Reply, fault: Fault | None) -> Iterator[bytes]:
    for block in [reply.body] if isinstance(reply.body, bytes) else reply.body:
        if fault and fault.kind == "cut":
            yield block[: len(block) // 2]
            return
        sent = 0
        while fault and fault.kind == "drip" and sent < len(block):
            if fault.healed.wait(fault.details.get("seconds", 0.5)):
                break
            yield block[sent : (sent := sent + 1)]
        yield block[sent:]


def copy_chunks(source: IO[bytes] | io.BufferedIOBase, target: IO[bytes]) -> None:
    """Undo HTTP's chunked coding, or S3's `aws-chunked`, which looks the same."""
    while size := int(source.readline(BLOCK).partition(b";")[0], 16):
        _copy(source, target, size)
        source.readline(BLOCK)
    while source.readline(BLOCK).strip():  # trailers
        pass


def _copy(source: IO[bytes] | io.BufferedIOBase, target: IO[bytes], size: int) -> None:
    if not 0 <= size <= MAX_BODY - target.tell():
        raise ValueError(f"its length must be from 0 to {MAX_BODY}")
    while size:
        if not (block := source.read(min(size, BLOCK))):
            raise ValueError("it ends early")
        size -= target.write(block)
