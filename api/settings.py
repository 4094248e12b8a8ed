"""What the operator decides. Nothing here can be changed by a job."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Settings:
    home: Path
    host: str = "127.0.0.1"
    port: int = 0  # 0 takes a free one
    token: str | None = field(default=None, repr=False)  # None: the environment's, else the home's
    data_roots: tuple[Path, ...] = ()
    max_ranks: int | None = None  # in one fleet; None: as many as there are cores
    cancel_grace_s: float = 30.0  # how long a cancelled fleet has to save a checkpoint before it is killed
    # The coordinator of one `fusefleet train`. Its fleet dies with it, since no other will come to adopt it, and
    # is not confined to some of the cores, since every such coordinator on a machine would pick the same ones.
    private: bool = False
