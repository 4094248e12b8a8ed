"""The `limits` of the coordinator's config file."""

from typing import Annotated

from pydantic import ByteSize, Field

from fusefleet.configs.fields import Count, Flag, Positive, Section, expect

Bytes = Annotated[ByteSize, Field(ge=1 << 20), expect("a size from 1MiB, such as `64GiB`")]


class Limits(Section):
    cores: Count | None = None  # for all jobs together; None: all that this process may use
    memory: Bytes | None = None  # likewise
    max_ranks: Count | None = None  # in one fleet; None: as many as there are cores
    stop_seconds: Positive = 30.0  # how long a cancelled fleet has to save a checkpoint before it is killed
    check_seconds: Positive = 1800.0  # a check may have to download a data set or weights
    upload: Bytes = ByteSize(50 << 30)  # of one data set, packed or unpacked
    hub_weights: Flag = True  # whether a job may have the coordinator download `hf:` weights
