"""A coordinator's life: claim the home, adopt the fleets, serve, let go."""

import asyncio
import logging
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

import uvicorn
from fastapi import FastAPI
from starlette.concurrency import run_in_threadpool

from fusefleet.api.admission.intake import Intake
from fusefleet.api.admission.subprocesses import Subprocesses
from fusefleet.api.app import create_app
from fusefleet.api.auth import load_token
from fusefleet.api.launchers.base import Site
from fusefleet.api.listener import Listener, file_limit, listen
from fusefleet.api.monitoring.middleware import DRAIN_S, RequestMiddleware
from fusefleet.api.monitoring.prometheus import PrometheusMetrics
from fusefleet.api.monitoring.webhook import Webhook
from fusefleet.api.routes.context import Coordinator
from fusefleet.api.routes.streams import FileStreams
from fusefleet.api.scheduling.capacity import Capacity
from fusefleet.api.scheduling.scheduler import Scheduler
from fusefleet.api.settings import Settings
from fusefleet.api.storage.claim import claim_home
from fusefleet.api.storage.datasets import Datasets
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.store import Store
from fusefleet.api.storage.unversioned import give_versions
from fusefleet.api.sweeps.service import Sweeps
from fusefleet.api.users.access import Access
from fusefleet.api.users.accounts import Accounts
from fusefleet.api.users.quotas import Quotas
from fusefleet.configs.errors import InputError


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, app: FastAPI, traffic: RequestMiddleware, listener: Listener) -> None:
        super().__init__(config)
        self._app, self._traffic, self._listener, self.is_ready = app, traffic, listener, threading.Event()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(self._listener.report)
        try:
            # FastAPI prepares its routes, and anyio its threads, on first use, which the first clients would wait for.
            await run_in_threadpool(self._app.url_path_for, "get_health")
            self._app.state.coordinator.sweeps.start()
            self._revoking = asyncio.create_task(self._traffic.end_revoked())
            await super().startup(sockets)
        finally:
            self.is_ready.set()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        def is_fault(record: logging.LogRecord) -> bool:  # and not a complaint of the replies that we cut short
            return record.exc_info is not None

        self._traffic.drain()
        logging.getLogger("uvicorn.error").addFilter(is_fault)
        try:
            await super().shutdown(sockets)
            await self._app.state.coordinator.sweeps.close()
        finally:
            logging.getLogger("uvicorn.error").removeFilter(is_fault)


@contextmanager
def serving(settings: Settings) -> Iterator[str]:
    """Run a coordinator in background threads for the length of the block. Yields its URL."""
    for root in (*settings.data_roots, *(root for quota in settings.users.values() for root in quota.data_roots)):
        if not root.is_dir():
            raise InputError(f"the data root {root} is not a folder")
    tls = _tls_context(settings)
    with (
        listen(settings.host, settings.port) as listener,
        claim_home(settings.home) as home,
        closing(Store(home.database, has_locks=home.has_locks)) as store,
    ):
        give_versions(home)
        token, webhook = settings.token or load_token(home.path), Webhook(settings.webhook)
        coordinator = _coordinator(settings, home, store, token, webhook)
        app = create_app(coordinator, settings, token)
        traffic = RequestMiddleware(app, coordinator.meters, store, token)
        config = uvicorn.Config(
            traffic,
            loop="asyncio",
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=DRAIN_S + 1,
        )
        config.load()  # here, so that a fault is raised and not lost in the thread
        config.ssl = tls
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        with (
            webhook.running(),
            coordinator.scheduler.running(),
            _answering(_Server(config, app, traffic, listener), listener),
        ):
            yield f"{'https' if tls else 'http'}://{host}:{listener.getsockname()[1]}"


def _coordinator(settings: Settings, home: Home, store: Store, token: str, webhook: Webhook) -> Coordinator:
    datasets, access = Datasets(home, store, settings.limits.upload), Access(settings, home, Accounts(store, token))
    site = Site(home, Capacity.of_this_machine(settings.limits), access.roots_of, settings.private)
    quotas, subprocesses = Quotas(settings, store, datasets), Subprocesses(settings, home.scratch)
    scheduler = Scheduler(settings, site, store, quotas, webhook.job_changed)
    intake = Intake(settings, site, store, subprocesses, datasets, access, quotas)
    meters = PrometheusMetrics(home, store, scheduler, access)
    streams = FileStreams(store, file_limit() // 2, settings.limits.streams)
    sweeps = Sweeps(settings, site, store, scheduler, intake, quotas, webhook.sweep_ended)
    return Coordinator(home, store, intake, scheduler, datasets, subprocesses, meters, streams, access, quotas, sweeps)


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


@contextmanager
def _answering(server: _Server, listener: socket.socket) -> Iterator[None]:
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        server.is_ready.wait()
        yield
    finally:
        server.should_exit = True
        thread.join()
