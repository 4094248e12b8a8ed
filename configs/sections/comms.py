"""The `comms` section: how the ranks exchange their gradients."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fusefleet.configs.fields import Count, Flag, Section
from fusefleet.configs.sections.train import Warmup


class CommsSpec(Section):
    overlap: Flag = True
    compression: Literal["none", "bf16", "int8", "powersgd"] = "none"
    powersgd_rank: Annotated[int, Field(strict=True, ge=1, le=64)] = 4
    local_steps: Count = 1
    warmup_steps: Warmup = "auto"
    shard_update: Flag = False
    check_every: Count = 200  # steps between checks that all ranks hold the same weights
    timeline_steps: Annotated[int, Field(strict=True, ge=0, le=100)] = 0

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.local_steps > 1 and (self.compression != "none" or self.shard_update):
            raise ValueError("`local_steps` sends no gradients, so leave out `compression` and `shard_update`")
        if self.compression == "powersgd" and self.shard_update:
            raise ValueError("`shard_update` would send all the weights that `powersgd` saves; choose one of them")
        return self

    def warmup(self, total_steps: int) -> int:
        if self.warmup_steps != "auto":
            return self.warmup_steps
        return total_steps // (2 if self.local_steps > 1 else 10)
