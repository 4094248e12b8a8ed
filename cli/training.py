"""What `fusefleet train` does: find a coordinator, submit, watch, download."""

import logging
import os
import re
import secrets
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fusefleet.checkpoints.atomic import replacing
from fusefleet.cli.display import Display, open_display
from fusefleet.cli.uploading import with_uploads
from fusefleet.client import ApiError, Client, ClientError, Job
from fusefleet.configs.document import parse_document, read_document, to_yaml
from fusefleet.configs.errors import InputError
from fusefleet.configs.recipes.starter import starter_spec
from fusefleet.configs.spec import JobSpec, load_spec, validate_spec, with_paths
from fusefleet.configs.topology import read_topology

HOME = "coordinator"
SPEC = "spec.yaml"
MAX_RANKS = 16  # allowed on any machine, so that a spec written for a larger one still runs
POLL_S = 0.2
SILENCE_S = 300.0  # how long a coordinator may be out of reach


def choose_spec(
    path: Path | None, data: Path | None, arch: str | None, weights: str | None, *, remote: bool
) -> JobSpec:
    if path is not None:
        if (data, arch, weights) != (None, None, None):
            raise InputError("--data, --arch and --weights take the place of SPEC; give them or it, not both")
        spec = load_spec(path)
        if not remote:
            return spec
        written = validate_spec(parse_document(read_document(path)))
        return _for_server(spec, written.data.path, written.model.weights)
    if data is None:
        raise InputError("give a SPEC, or --data with a folder of images")
    spec = starter_spec(data, arch, weights)
    return _for_server(spec, str(data), weights) if remote else spec


def run(spec: JobSpec, out: Path, server: str | None, resume: bool) -> int:
    """Returns the exit status."""
    job, is_old = None, resume and os.path.exists(out / (HOME if server is None else SPEC))

    def keep() -> bool:
        return is_old or job is not None

    try:
        with ExitStack() as stack:
            stack.enter_context(_signals_call(_abort))
            if not is_old:
                stack.enter_context(_output_folder(out, keep))
            client = stack.enter_context(_own_coordinator(out, keep) if server is None else _remote_coordinator(server))
            with open_display() as display:
                with _refusals_as_input_errors(client):
                    earlier = _earlier_job(client, out, local=server is None) if is_old else None
                    job, seq = with_uploads(
                        client,
                        spec,
                        display.say,
                        lambda spec: _resume(client, earlier, spec, display) if earlier else (client.submit(spec), 0),
                    )
                job = _watch(client, job, seq, display, save_spec_in=out)
            return _collect(client, job, out, local=server is None)
    except KeyboardInterrupt:
        if job is None:
            message = f"Interrupted before the job began; nothing was {'changed' if is_old else 'kept'}."
        elif server is None:
            message = f"Stopped at once. --resume goes on from the last checkpoint in {_run_folder(out, job)}"
        else:
            message = f"Stopped watching job {job.id}; the rest is up to {server}"
    except (ClientError, OSError) as error:
        message = f"error: {error}" + (f"\nJob {job.id} is still with {server}" if job and server else "")
    print(message, file=sys.stderr)
    return 1


def _for_server(here: JobSpec, data: str | None, weights: str | None) -> JobSpec:
    """A path that does not exist here goes as it is written, for the server to find in its data roots."""

    def choose(local: str | None, given: str | None) -> str | None:
        return local if local and os.path.exists(local) else given

    return with_paths(here, data=choose(here.data.path, data), weights=choose(here.model.weights, weights))


@contextmanager
def _output_folder(out: Path, keep: Callable[[], bool]) -> Iterator[None]:
    """Make `out`, and unless `keep()` is true at the end, put everything back as it was."""
    made = [folder for folder in (out, *out.parents) if not os.path.lexists(folder)]
    try:
        try:
            out.mkdir(parents=True, exist_ok=True)
            if any(out.iterdir()):
                advice = ", or go on with its job with --resume" if (out / HOME).exists() else ""
                raise InputError(f"{out} is not empty; give --out a new or empty folder{advice}")
        except OSError as error:
            raise InputError(f"cannot use {out} as the output folder: {error.strerror}") from None
        yield
    finally:
        for folder in [] if keep() else made:
            with suppress(OSError):  # another run has put something there meanwhile
                folder.rmdir()


@contextmanager
def _own_coordinator(out: Path, keep: Callable[[], bool]) -> Iterator[Client]:
    from fusefleet.api.launchers.allocation import allocation_launchers
    from fusefleet.api.server import serving
    from fusefleet.api.settings import Limits, Settings

    for name in (
        "uvicorn",
        "fusefleet.api.admission.errands",
    ):  # they would report a check that Ctrl-C ended as a fault
        logging.getLogger(name).setLevel(logging.CRITICAL)
    logging.getLogger("fusefleet.api").setLevel(logging.ERROR)  # the display tells of crashes
    settings = Settings(
        home=out / HOME,
        token=secrets.token_hex(32),
        data_roots=(Path("/"),),  # its only client is this process, which can read those files anyway
        limits=Limits(max_ranks=max(MAX_RANKS, read_topology().usable_cores), check_seconds=1e9),
        launchers=allocation_launchers(os.environ),
        private=True,
    )
    try:
        settings.home.mkdir(mode=0o700, exist_ok=keep())  # of two commands that race for a folder, one fails
    except OSError as error:
        raise InputError(f"cannot make {settings.home}: {error.strerror}") from None
    try:
        with serving(settings) as url, Client(url, settings.token) as client:
            yield client
    finally:
        if not keep():
            shutil.rmtree(settings.home)


def _remote_coordinator(server: str) -> Client:
    try:
        return Client(server)
    except ValueError as error:
        raise InputError(str(error)) from None


@contextmanager
def _refusals_as_input_errors(client: Client) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status == 401:
            raise InputError(f"{client.server} needs its token in FUSEFLEET_TOKEN, which is unset or wrong") from None
        if error.status < 500:
            raise InputError(error.detail) from None
        raise


def _earlier_job(client: Client, out: Path, *, local: bool) -> Job | None:
    if local:
        job = next(client.jobs(), None)
        return job if job is None or job.stopped else client.wait(client.pause(job.id).id)
    if found := re.search(rb"^# Job (\w+)", (out / SPEC).read_bytes(), re.MULTILINE):
        return client.job(found[1].decode())
    raise InputError(f"{out / SPEC} does not begin with `# Job ID`, so the job to resume is not known")


def _resume(client: Client, job: Job, spec: JobSpec, display: Display) -> tuple[Job, int]:
    """The job, and the `seq` of its last event so far."""
    seq = max((event["seq"] for event in client.events(job.id)), default=0)
    if not job.stopped:
        display.say(f"Job {job.id} has not stopped, so it goes on with the spec that it has")
        return job, seq
    return client.resume(job.id, spec.model_dump(mode="json")), seq  # with its nulls, which unset keys


def _watch(client: Client, job: Job, seq: int, display: Display, save_spec_in: Path) -> Job:
    """Follow the job until it stops. The first interruption pauses it; the second gives up waiting for that."""
    interrupted = asked = False

    def interrupt() -> None:
        nonlocal interrupted
        if asked:
            _abort()
        interrupted = True

    with _signals_call(interrupt):
        with replacing(save_spec_in / SPEC) as file:
            file.write(f"# Job {job.id}\n{to_yaml(job.spec)}".encode())
        display.begin(job)
        answered_at = time.monotonic()
        while not job.stopped:
            time.sleep(POLL_S)
            try:
                if interrupted and not asked:
                    asked = True
                    with suppress(ApiError):  # it has just ended by itself
                        client.pause(job.id)
                    display.say("Pausing. Press Ctrl-C again not to wait for a checkpoint.")
                job, events = client.job(job.id), client.events(job.id, after=seq)
            except ClientError as error:  # a coordinator can be restarted while its fleets go on
                is_refusal = isinstance(error, ApiError) and error.status < 500
                if is_refusal or interrupted or time.monotonic() - answered_at > SILENCE_S:
                    raise
                continue
            answered_at, seq = time.monotonic(), events[-1]["seq"] if events else seq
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
        where = f"{job.state.capitalize()} at step {job.step} of {job.total_steps}"
        print(f"{where}. {kept}\nTo go on, run the same command with --resume and --out {out}", file=sys.stderr)
        return 1
    logs = _run_folder(out, job) / "logs" if local else f"{client.server.rstrip('/')}/v1/jobs/{job.id}/logs"
    print(f"error: job {job.id} failed: {job.error.message}\n{kept}\nLogs: {logs}", file=sys.stderr)
    return 2 if job.error.code == "invalid_input" else 1


def _run_folder(out: Path, job: Job) -> Path:
    from fusefleet.api.storage.home import Home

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
