"""Ctrl-C, `kill` and a closed terminal, in a command that has several threads."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Batch systems send the last two as a warning of a time limit.
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_NUDGE = signal.SIGURG  # ignored by default


@contextmanager
def signals_call(action: Callable[[], None]) -> Iterator[None]:
    """Treat `kill`, a warning and a closed terminal like Ctrl-C. A signal that is ignored, as under nohup, stays so."""
    before = {number: signal.getsignal(number) for number in _STOPS}
    for number, handler in before.items():
        if handler is not signal.SIG_IGN:
            signal.signal(number, lambda *_: action())
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def waking_main_thread() -> Iterator[None]:
    """Only the main thread runs Python's handlers, and in a read it sleeps through a signal that lands on another."""
    heard, told = socket.socketpair()
    told.setblocking(False)
    main = threading.get_ident()

    def relay() -> None:
        with heard:
            while number := heard.recv(1):
                if number[0] in _STOPS:
                    signal.pthread_kill(main, _NUDGE)

    threading.Thread(target=relay, name="signals", daemon=True).start()
    handler, wakeup = signal.signal(_NUDGE, lambda *_: None), signal.set_wakeup_fd(told.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(wakeup)
        signal.signal(_NUDGE, handler)
        told.close()
