"""A TCP relay in front of a coordinator, which cuts the connections that it is told to."""

import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Cutter(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, url: str) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.target = f"http://127.0.0.1:{self.server_address[1]}", ("127.0.0.1", int(url.split(":")[2]))
        self.cuts: list[tuple[bytes, int]] = []
        self.requests: list[bytes] = []
        self.bytes_passed = 0

    def cut(self, method: str, *after: int) -> None:
        """The next requests with this method are carried out, but each reply ends after so many bytes."""
        self.cuts += [(f"{method} /".encode(), size) for size in after]


class _Handler(socketserver.BaseRequestHandler):
    left = None

    def handle(self) -> None:
        with socket.create_connection(self.server.target) as upstream, suppress(OSError):
            threading.Thread(target=self._forward, args=(upstream,), daemon=True).start()
            while data := upstream.recv(1 << 16):
                left = self.left
                self.left = None if left is None else left - len(data)
                self.server.bytes_passed += len(data[:left])
                self.request.sendall(data[:left])
                if left is not None and left <= len(data):
                    break
            self.request.shutdown(socket.SHUT_RDWR)

    def _forward(self, upstream: socket.socket) -> None:
        cuts = self.server.cuts
        with suppress(OSError):
            while data := self.request.recv(1 << 16):
                if b" HTTP/1.1\r\n" in data:
                    self.server.requests.append(data)
                    self.left = cuts.pop(0)[1] if cuts and data.startswith(cuts[0][0]) else None
                upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)


@contextmanager
def cutting(url: str) -> Iterator[Cutter]:
    with Cutter(url) as cutter:
        threading.Thread(target=cutter.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield cutter
        finally:
            cutter.shutdown()
