"""The listening socket, and the limit on open files, of which each connection takes one."""

import asyncio
import errno
import logging
import math
import os
import resource
import socket
import time
from contextlib import suppress
from typing import Any

from fusefleet.configs.errors import InputError

MAX_FILES = 1 << 16
COMPLAIN_S = 60.0

log = logging.getLogger(__name__)


def file_limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_FILES if soft == resource.RLIM_INFINITY else soft


def raise_file_limit() -> None:
    """Raises the limit on open files. The usual 1,024 is that low only for programs that use `select`."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    wanted = MAX_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(wanted, file_limit()), hard))


class _FullError(OSError):
    """When this is raised with EMFILE, asyncio leaves new connections waiting, and tries again in a second."""


class Listener(socket.socket):
    """Accepts no connection once three quarters of the file limit is in use. Jobs and replies need the rest."""

    _has_paused = False
    _complained_at = -math.inf

    def accept(self) -> tuple[socket.socket, Any]:
        if self._is_full():
            if self._has_paused:  # Python 3.11 goes on asking, and would set a timer for each refusal
                self._has_paused = False
                raise BlockingIOError
            self._has_paused = True
            raise _FullError(errno.EMFILE, "too many connections")
        self._has_paused = False
        return super().accept()

    def report(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """The event loop's exception handler. It logs a full listener once a minute, without a traceback."""
        if not isinstance(context.get("exception"), _FullError):
            loop.default_exception_handler(context)
        elif time.monotonic() - self._complained_at > COMPLAIN_S:
            self._complained_at = time.monotonic()
            log.warning("new connections must wait, since the limit of %d open files is near", file_limit())

    def _is_full(self) -> bool:
        try:
            os.close(lowest_free := os.dup(self.fileno()))
        except OSError:
            return True
        return lowest_free >= file_limit() * 3 // 4


def listen(host: str, port: int) -> Listener:
    """Bound here, not by uvicorn, so that the port is known, and takes connections, before the server's thread runs."""
    try:
        bound = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise InputError(f"cannot listen on {host} port {port}: {reason}") from None
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; saves 40 ms a reply
    return Listener(fileno=bound.detach())
