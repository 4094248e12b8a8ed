"""A coordinator's life: claim the home, adopt the fleets, serve, let go."""

import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import uvicorn

from fusefleet.api.app import create_app
from fusefleet.api.auth import load_token
from fusefleet.api.capacity import Capacity
from fusefleet.api.datasets import Datasets
from fusefleet.api.errands import Errands
from fusefleet.api.home import claim_home
from fusefleet.api.intake import Intake
from fusefleet.api.routes.context import Coordinator
from fusefleet.api.scheduler import Scheduler
from fusefleet.api.settings import Settings
from fusefleet.api.store import Store
from fusefleet.configs.errors import InputError

DRAIN_S = 2  # what replies under way get at shutdown; a followed log would never end by itself


@contextmanager
def serving(settings: Settings) -> Iterator[str]:
    """Run a coordinator in background threads for the length of the block. Yields its URL."""
    for root in settings.data_roots:
        if not root.is_dir():
            raise InputError(f"the data root {root} is not a folder")
    tls = _tls_context(settings)
    with (
        _listen(settings.host, settings.port) as listener,
        claim_home(settings.home) as home,
        closing(Store(home.database)) as store,
    ):
        datasets = Datasets(home.datasets, settings.data_roots, store, settings.limits.upload)
        settings = replace(settings, data_roots=(*settings.data_roots, home.datasets))
        capacity = Capacity.of_this_machine(settings.limits)
        scheduler = Scheduler(settings, home, store, capacity)
        coordinator = Coordinator(
            home, store, Intake(settings, home, store, capacity), scheduler, datasets, Errands(settings, home.scratch)
        )
        app = create_app(coordinator, settings, settings.token or load_token(home.path))
        config = uvicorn.Config(
            app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_graceful_shutdown=DRAIN_S
        )
        config.load()  # here, so that a fault is raised and not lost in the thread
        config.ssl = tls
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        with scheduler.running(), _answering(uvicorn.Server(config), listener):
            yield f"{'https' if tls else 'http'}://{host}:{listener.getsockname()[1]}"


def _tls_context(settings: Settings) -> ssl.SSLContext | None:
    cert, key = settings.tls_cert, settings.tls_key
    if cert is None:
        if key is not None:
            raise InputError("--tls-key needs --tls-cert")
        return None

    def refuse_password() -> str:
        raise InputError(f"the TLS key {key or cert} is encrypted; decrypt it, into a file that only you can read")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(cert, key, refuse_password)
    except OSError as error:
        reason = "they must be a PEM certificate and its own key" if isinstance(error, ssl.SSLError) else error.strerror
        raise InputError(f"cannot use the TLS certificate {cert} with the key in {key or cert}: {reason}") from None
    return context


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
def _answering(server: uvicorn.Server, listener: socket.socket) -> Iterator[None]:
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
