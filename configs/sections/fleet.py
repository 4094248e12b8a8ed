"""The `fleet` section: how many ranks, and who starts them."""

from typing import Literal

from fusefleet.configs.fields import (
    CountOrAuto,
    Section,
)


class FleetSpec(Section):
    launcher: Literal["mpirun"] = "mpirun"
    ranks: CountOrAuto = "auto"
    threads: CountOrAuto = "auto"
