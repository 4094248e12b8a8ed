"""A coordinator's life: claim the home, adopt the fleets, serve, let go."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

import uvicorn
from fastapi import FastAPI

from fusefleet.api.app import create_app
from fusefleet.api.auth import load_token
from fusefleet.api.capacity import Capacity
from fusefleet.api.home import claim_home
from fusefleet.api.routes.context import Coordinator
from fusefleet.api.scheduler import Scheduler
from fusefleet.api.settings import Settings
from fusefleet.api.store import Store
from fusefleet.configs.errors import InputError
from fusefleet.configs.topology import read_topology

MAX_CHECKS = 2
DRAIN_S = 2  # what replies under way get at shutdown; a followed log would never end by itself


@contextmanager
def serving(settings: Settings) -> Iterator[str]:
    """Run a coordinator in background threads for the length of the block. Yields its URL."""
    for root in settings.data_roots:
        if not root.is_dir():
            raise InputError(f"the data root {root} is not a folder")
    with (
        _listen(settings.host, settings.port) as listener,
        claim_home(settings.home) as home,
        closing(Store(home.database)) as store,
    ):
        capacity = Capacity(read_topology(), settings.max_ranks)
        scheduler = Scheduler(settings, home, store, capacity)
        coordinator = Coordinator(settings, home, store, capacity, scheduler, asyncio.Semaphore(MAX_CHECKS))
        app = create_app(coordinator, settings.token or load_token(home.path))
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        with scheduler.running(), _answering(app, listener):
            yield f"http://{host}:{listener.getsockname()[1]}"


def _listen(host: str, port: int) -> socket.socket:
    """Bound here, not by uvicorn, so that the port is known, and takes connections, before the server's thread runs."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise InputError(f"cannot listen on {host} port {port}: {reason}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; saves 40 ms a reply
    return listener


@contextmanager
def _answering(app: FastAPI, listener: socket.socket) -> Iterator[None]:
    config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=DRAIN_S)
    config.load()  # here, so that a fault is raised and not lost in the thread
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
