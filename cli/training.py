"""What `fusefleet train` does: find a coordinator, submit, watch, download."""

import logging
import os
import secrets
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fusefleet.cli.display import Display, open_display
from fusefleet.client import ApiError, Client, ClientError, Job
from fusefleet.configs.document import parse_document, read_document, to_yaml
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import JobSpec, load_spec, validate_spec, with_paths
from fusefleet.configs.topology import read_topology

HOME = "coordinator"
MAX_RANKS = 16  # allowed on any machine, so that a spec written for a larger one still runs
POLL_S = 0.2


def run(spec_path: Path, out: Path, server: str | None) -> int:
    """Returns the exit status."""
    spec = load_spec(spec_path) if server is None else _spec_for_server(spec_path)
    job = None
    try:
        with ExitStack() as stack:
            stack.enter_context(_signals_call(_abort))
            stack.enter_context(_output_folder(out, keep=lambda: job is not None))
            client = stack.enter_context(_own_coordinator(out) if server is None else _remote_coordinator(server))
            with open_display() as display:
                job = _submit(client, spec)
                job = _watch(client, job, display, save_spec_in=out)
            return _collect(client, job, out, local=server is None)
    except KeyboardInterrupt:
        if job is None:
            message = "Interrupted before the job began; nothing was kept."
        elif server is None:
            message = f"Stopped at once. Checkpoints so far are in {_run_folder(out, job) / 'checkpoints'}"
        else:
            message = f"Stopped watching job {job.id}; the rest is up to {server}"
    except (ClientError, OSError) as error:
        message = f"error: {error}" + (f"\nJob {job.id} is still with {server}" if job and server else "")
    print(message, file=sys.stderr)
    return 1


def _spec_for_server(path: Path) -> JobSpec:
    """A path that is not beside the spec goes as it is written, for the server to find in its data roots."""
    here, written = load_spec(path), validate_spec(parse_document(read_document(path)))

    def choose(local: str | None, given: str | None) -> str | None:
        return local if local and os.path.exists(local) else given

    data, weights = choose(here.data.path, written.data.path), choose(here.model.weights, written.model.weights)
    return with_paths(here, data=data, weights=weights)


@contextmanager
def _output_folder(out: Path, keep: Callable[[], bool]) -> Iterator[None]:
    """Make `out`, and unless `keep()` is true at the end, put everything back as it was."""
    made = [folder for folder in (out, *out.parents) if not os.path.lexists(folder)]
    try:
        try:
            out.mkdir(parents=True, exist_ok=True)
            if any(out.iterdir()):
                raise InputError(f"{out} is not empty; give --out a new or empty folder")
        except OSError as error:
            raise InputError(f"cannot use {out} as the output folder: {error.strerror}") from None
        yield
    finally:
        for folder in [] if keep() else made:
            with suppress(OSError):  # another run has put something there meanwhile
                folder.rmdir()


@contextmanager
def _own_coordinator(out: Path) -> Iterator[Client]:
    from fusefleet.api.server import serving
    from fusefleet.api.settings import Settings

    for name in ("uvicorn", "fusefleet.api.checker"):  # they would report a check that Ctrl-C ended as a fault
        logging.getLogger(name).setLevel(logging.CRITICAL)
    settings = Settings(
        home=out / HOME,
        token=secrets.token_hex(32),
        data_roots=(Path("/"),),  # its only client is this process, which can read those files anyway
        max_ranks=max(MAX_RANKS, read_topology().usable_cores),
        private=True,
    )
    try:
        settings.home.mkdir(mode=0o700)  # of two commands that race for one folder, this stops the second
    except OSError as error:
        raise InputError(f"cannot make {settings.home}: {error.strerror}") from None
    try:
        with serving(settings) as url, Client(url, settings.token) as client:
            yield client
    finally:
        if not (settings.home / "jobs").exists():
            shutil.rmtree(settings.home)


def _remote_coordinator(server: str) -> Client:
    try:
        return Client(server)
    except ValueError as error:
        raise InputError(str(error)) from None


def _submit(client: Client, spec: JobSpec) -> Job:
    try:
        return client.submit(spec)
    except ApiError as error:
        if error.status == 401:
            raise InputError(f"{client.server} needs its token in FUSEFLEET_TOKEN, which is unset or wrong") from None
        if error.status < 500:
            raise InputError(error.detail) from None
        raise


def _watch(client: Client, job: Job, display: Display, save_spec_in: Path) -> Job:
    """Follow the job until it stops. The first interruption cancels it; the second gives up waiting for that."""
    interrupted = cancelled = False

    def interrupt() -> None:
        nonlocal interrupted
        if cancelled:
            _abort()
        interrupted = True

    with _signals_call(interrupt):
        (save_spec_in / "spec.yaml").write_text(to_yaml(job.spec), encoding="utf-8")
        display.say(f"Job {job.id} ({job.name}): {job.total_steps} steps")
        seq = 0
        while not job.stopped:
            time.sleep(POLL_S)
            if interrupted and not cancelled:
                with suppress(ApiError):  # it has just ended by itself
                    client.cancel(job.id)
                cancelled = True
                display.say("Cancelling. Press Ctrl-C again not to wait for a checkpoint.")
            job = client.job(job.id)
            events = client.events(job.id, after=seq)
            seq = events[-1]["seq"] if events else seq
            display.update(job, events)
    return job


def _collect(client: Client, job: Job, out: Path, *, local: bool) -> int:
    """Download what a stopped job has left, and say what became of it."""
    if checkpoints := client.checkpoints(job.id):
        model, best = (
            client.download(job.id, "latest", out / "model.h5"),
            client.download(job.id, "best", out / "best.h5"),
        )
        kept = f"Saved {model} (step {checkpoints[-1].step}) and {best}"
    else:
        kept = "There is no checkpoint to keep."
    if job.state == "succeeded":
        accuracy = job.metrics.get("accuracy")
        score = "" if accuracy is None else f" with accuracy {accuracy:.2%}"
        with suppress(BrokenPipeError):  # the reader has gone, but the job has succeeded all the same
            print(f"Finished {job.step} steps{score}\n{kept}", flush=True)
        return 0
    if job.error is None:
        print(f"Cancelled at step {job.step} of {job.total_steps}. {kept}", file=sys.stderr)
        return 1
    logs = _run_folder(out, job) / "logs" if local else f"{client.server.rstrip('/')}/v1/jobs/{job.id}/logs"
    print(f"error: job {job.id} failed: {job.error.message}\n{kept}\nLogs: {logs}", file=sys.stderr)
    return 2 if job.error.code == "invalid_input" else 1


def _run_folder(out: Path, job: Job) -> Path:
    from fusefleet.api.home import Home

    return Home(out / HOME).job(job.id).out


def _abort() -> None:
    raise KeyboardInterrupt


@contextmanager
def _signals_call(action: Callable[[], None]) -> Iterator[None]:
    """Treat `kill` and a closed terminal like Ctrl-C. A signal that is ignored, as under nohup, stays so."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    for number, handler in before.items():
        if handler is not signal.SIG_IGN:
            signal.signal(number, lambda *_: action())
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
