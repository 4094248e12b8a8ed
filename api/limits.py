"""The `limits`, `users` and `webhook` of the coordinator's config file."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, ByteSize, Field, HttpUrl

from fusefleet.configs.fields import Count, Flag, OneOrMore, Positive, Section, Text, expect

Bytes = Annotated[ByteSize, Field(ge=1 << 20), expect("a size from 1MiB, such as `64GiB`")]
USER_NAME = "[a-z][a-z0-9_.-]{0,31}"
UserName = Annotated[str, Field(pattern=f"^{USER_NAME}$"), expect("a name in lower case, such as `ada`")]


class Limits(Section):
    cores: Count | None = None  # for all jobs together; None: all that this process may use
    memory: Bytes | None = None  # likewise
    max_ranks: Count | None = None  # in one fleet; None: as many as there are cores
    stop_seconds: Positive = 30.0  # how long a cancelled fleet has to save a checkpoint before it is killed
    check_seconds: Positive = 1800.0  # a check may have to download a data set or weights
    upload: Bytes = ByteSize(50 << 30)  # of one data set, packed or unpacked
    hub_weights: Flag = True  # whether a job may have the coordinator download `hf:` weights
    requests_per_second: Count = 2000  # with one token
    failed_sign_ins: Count = 60  # a minute, from one address
    streams: Count = 1000  # that one user has open


def _absolute(path: Path) -> Path:
    if not path.is_absolute():
        raise ValueError("give an absolute path")
    return path


class Quota(Section):
    """One user's limits. A key that is left out is taken from the entry `default`."""

    queued_jobs: Count | None = None
    cores: Count | None = None  # for all their jobs together
    disk: Bytes | None = None  # for their checkpoints and uploads
    data_roots: Annotated[
        tuple[Annotated[Path, AfterValidator(_absolute)], ...], OneOrMore
    ] = ()  # beside the common ones


QUEUED_JOBS = 10_000  # for a user whose quota does not say
Event = Literal["succeeded", "failed", "cancelled", "blowup"]


class WebhookSpec(Section):
    url: HttpUrl
    secret: Text | None = None  # signs each body
    events: Annotated[tuple[Event, ...], OneOrMore] = get_args(Event)
