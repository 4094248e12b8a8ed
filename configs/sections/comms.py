"""The `comms` section: how the ranks exchange their gradients."""

from typing import Annotated, Literal

from pydantic import Field

from fusefleet.configs.fields import Count, Flag, Section


class CommsSpec(Section):
    overlap: Flag = True
    compression: Literal["none", "bf16", "int8"] = "none"
    shard_update: Flag = False
    check_every: Count = 200  # steps between checks that all ranks hold the same weights
    timeline_steps: Annotated[int, Field(strict=True, ge=0, le=100)] = 0
