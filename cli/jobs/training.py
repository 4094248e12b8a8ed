"""What `fusefleet train` does: find a coordinator, submit, watch, download."""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from fusefleet.cli.jobs.connecting import refusals_as_input_errors, reply_json
from fusefleet.cli.jobs.converting import Conversion
from fusefleet.cli.jobs.display import length, score
from fusefleet.cli.jobs.own_coordinator import HOME, client_for_run, pausing_on_interrupt
from fusefleet.cli.jobs.uploading import with_uploads
from fusefleet.cli.jobs.watching import exit_status, job_meter, last_seq, watch
from fusefleet.cli.specs.overrides import checked, overridden, read
from fusefleet.cli.specs.starting import find_data_as_said, first_document
from fusefleet.cli.terminal.printing import complain, printable_lines
from fusefleet.cli.terminal.progress import ProgressDisplay
from fusefleet.client import ApiError, Client, ClientError, Job
from fusefleet.configs.errors import InputError
from fusefleet.configs.inheriting import inherit
from fusefleet.configs.overrides import Document
from fusefleet.configs.recipes.starter import network_named
from fusefleet.configs.spec import JobSpec, validate_spec
from fusefleet.configs.yaml12 import to_yaml
from fusefleet.system.atomic import replacing

SPEC = "spec.yaml"
SPLITS = "splits.csv"


def choose_spec(
    path: Path | None,
    data: Path | None,
    arch: str | None,
    weights: str | None,
    overrides: list[str] | None,
    stored: JobSpec | None = None,
    *,
    remote: bool,
    conversion: Conversion | None = None,
) -> JobSpec:
    """A resume takes what the user leaves unsaid from the job's `stored` spec."""
    if path is not None:
        if (data, arch, weights) != (None, None, None):
            raise InputError("--data, --arch and --weights take the place of SPEC; give them or it, not both")
        return checked(read(path, overrides, remote=remote, stored=stored), path, remote=remote)
    if data is None:
        raise InputError("give a SPEC, or --data with a folder of images")
    if stored is None:
        document, reasons = first_document(data, arch, weights, overrides, remote=remote)
        for reason in reasons:
            complain(reason)
        document["model"] |= {"file": str(conversion.path)} if conversion else {}
    else:  # a new job might get other settings today
        if stored.data.columns or os.path.isfile(stored.data.path or ""):  # the folder may stand for a file in it
            data = find_data_as_said(data, overrides)[0]
        if conversion:
            conversion.refuse_another(stored)
        model = {"weights": weights} | ({} if conversion else network_named(arch))
        train = stored.train.model_dump(mode="json", exclude_none=True)  # all of it may have been chosen for the user
        said = {"name": stored.name, "model": model, "data": {"path": str(data)}, "train": train}
        document = inherit(said, stored)
    return checked(overridden(document, overrides, Path.cwd(), remote=remote, stored=stored), None, remote=remote)


def run(
    choose: Callable[[JobSpec | None], JobSpec],
    out: Path,
    server: str | None,
    resume: bool,
    as_json: bool,
    conversion: Conversion | None = None,
) -> int:
    """`choose` makes the spec, given the stored one of a job that is resumed. Returns the exit status."""
    job, is_old = None, resume and os.path.exists(out / (HOME if server is None else SPEC))
    new_spec = None if is_old else choose(None)

    def keep() -> bool:
        return is_old or job is not None

    try:
        with client_for_run(out, server, is_old, keep) as client, ExitStack() as stack:
            with refusals_as_input_errors(client):
                earlier = _earlier_job(client, out, local=server is None) if is_old else None
            spec = new_spec or choose(validate_spec(earlier.spec) if earlier else None)
            if conversion and not earlier:
                stack.callback(lambda: None if keep() else conversion.path.unlink(missing_ok=True))
                spec = conversion.run(spec)
            with job_meter("checking", as_json) as meter:
                with refusals_as_input_errors(client):
                    job, seq = with_uploads(
                        client,
                        spec.model_dump(mode="json", exclude_none=earlier is None),  # a resume's nulls unset keys
                        meter,
                        lambda spec: _resume(client, earlier, spec, meter) if earlier else (client.submit(spec), 0),
                    )
                job = _watch(client, job, seq, meter, save_spec_in=out)
                kept = _collect(client, job, out, meter)
            _conclude(job, kept, out, server, as_json)
            return exit_status(job)
    except KeyboardInterrupt:
        if job is None:
            message = f"Interrupted before the job began; nothing was {'changed' if is_old else 'kept'}."
        elif server is None:
            message = f"Stopped at once. --resume goes on from the last checkpoint in {_run_folder(out, job)}"
        else:
            message = f"Stopped watching job {job.id}; the rest is up to {server}"
    except (ClientError, OSError) as error:
        message = f"error: {error}" + (f"\nJob {job.id} is still with {server}" if job and server else "")
    complain(message)
    return 1


def _earlier_job(client: Client, out: Path, *, local: bool) -> Job | None:
    if local:
        job = next(client.jobs(), None)
        return job if job is None or job.stopped else client.wait(client.pause(job.id).id)
    if found := re.search(rb"^# Job (\w+)", (out / SPEC).read_bytes(), re.MULTILINE):
        return client.job(found[1].decode())
    raise InputError(f"{out / SPEC} does not begin with `# Job ID`, so the job to resume is not known")


def _resume(client: Client, job: Job, spec: Document, meter: ProgressDisplay) -> tuple[Job, int]:
    """The job, and the `seq` of its last event so far."""
    seq = last_seq(client, job.id)
    if not job.stopped:
        meter.say(f"Job {job.id} has not stopped, so it goes on with the spec that it has")
        return job, seq
    try:
        return client.resume(job.id, spec), seq
    except ApiError as error:
        if error.code != "stopped_early":
            raise
        meter.say(error.detail)  # the run is complete, so only its results are left to collect
        return job, seq


def _watch(client: Client, job: Job, seq: int, meter: ProgressDisplay, save_spec_in: Path) -> Job:
    with pausing_on_interrupt(lambda: client.pause(job.id), meter) as pause_if_interrupted:
        with replacing(save_spec_in / SPEC) as file:
            file.write(f"# Job {job.id}\n{to_yaml(job.spec)}".encode())
        meter.say(f"Job {job.id} ({job.name}): {length(job)}")
        return watch(client, job, seq, meter, pause_if_interrupted)


def _collect(client: Client, job: Job, out: Path, meter: ProgressDisplay) -> str:
    """Downloads what a stopped job has left, and returns that in words."""
    if not (checkpoints := client.checkpoints(job.id)):
        return "There is no checkpoint to keep."
    with suppress(FileNotFoundError):  # a server keeps its own, and built-in data has none
        shutil.copyfile(_run_folder(out, job) / SPLITS, out / SPLITS)
    model, best = (
        client.download(job.id, name, out / file, progress=meter.transfer("saving"))
        for name, file in (("latest", "model.h5"), ("best", "best.h5"))
    )
    return f"Saved {model} (step {checkpoints[-1].step}) and {best}"


def _conclude(job: Job, kept: str, out: Path, server: str | None, as_json: bool) -> None:
    with suppress(BrokenPipeError):  # the reader has gone, but the job has ended as it did all the same
        if as_json:
            print(reply_json(job, out=str(out)), flush=True)
        elif job.state == "succeeded":
            print(
                printable_lines(f"Finished {job.step} steps{score(job) and f' with {score(job)}'}\n{kept}"), flush=True
            )
    if job.error:
        logs = f"fusefleet logs {job.id} --server {server}" if server else _run_folder(out, job) / "logs"
        complain(f"error: job {job.id} failed: {job.error.message}\n{kept}\nLogs: {logs}")
    elif job.state != "succeeded":
        where = f"{job.state.capitalize()} at step {job.step} of {job.total_steps}"
        complain(f"{where}. {kept}\nTo go on, run the same command with --resume and --out {out}")


def _run_folder(out: Path, job: Job) -> Path:
    from fusefleet.api.storage.home import Home

    return Home(out / HOME).job(job.id).out
