"""What the operator decides. Nothing here can be changed by a job."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import ByteSize, Field, ValidationError, model_validator

from fusefleet.api.launchers.config import BUILT_IN, Bytes, Launcher
from fusefleet.configs.document import explain, parse_document, read_document
from fusefleet.configs.errors import InputError
from fusefleet.configs.fields import Count, Flag, Positive, Section, suggest
from fusefleet.configs.sections.fleet import LauncherName


class Limits(Section):
    cores: Count | None = None  # for all jobs together; None: all that this process may use
    memory: Bytes | None = None  # likewise
    max_ranks: Count | None = None  # in one fleet; None: as many as there are cores
    stop_seconds: Positive = 30.0  # how long a cancelled fleet has to save a checkpoint before it is killed
    check_seconds: Positive = 1800.0  # a check may have to download a data set or weights
    upload: Bytes = ByteSize(50 << 30)  # of one data set, packed or unpacked
    hub_weights: Flag = True  # whether a job may have the coordinator download `hf:` weights


class Config(Section):
    """The file of `serve --config`."""

    limits: Limits = Limits()
    launchers: dict[LauncherName, Launcher] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _no_external(self) -> Self:
        if "external" in self.launchers:
            raise ValueError("`external` is for fleets that users start; give your launcher another name")
        return self


def load_config(path: Path) -> Config:
    try:
        document = parse_document(read_document(path, "config"), if_empty={})
        return Config.model_validate(document)
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error, document, 'config')}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


@dataclass(frozen=True, kw_only=True)
class Settings:
    home: Path
    host: str = "127.0.0.1"
    port: int = 0  # 0 takes a free one
    token: str | None = field(default=None, repr=False)  # None: the environment's, else the home's
    sign_in_code: str | None = field(default=None, repr=False)  # the first one for the dashboard
    allowed_hosts: tuple[str, ...] = ()
    root_path: str = ""
    tls_cert: Path | None = None
    tls_key: Path | None = None  # None: in the certificate's file
    data_roots: tuple[Path, ...] = ()
    limits: Limits = field(default_factory=Limits)
    launchers: Mapping[str, Launcher] = field(default_factory=dict)  # beside the built-in ones, or in their place
    # The coordinator of one `fusefleet train`. Its fleet dies with it, since no other will come to adopt it, and
    # is not confined to some of the cores, since every such coordinator on a machine would pick the same ones.
    # Its job waits for nothing, since somebody is waiting for the job.
    private: bool = False

    def all_launchers(self) -> dict[str, Launcher]:
        return {**BUILT_IN, **self.launchers}

    def launcher(self, name: str) -> Launcher:
        if name not in (known := self.all_launchers()):
            raise InputError(
                f"fleet.launcher: this coordinator has no launcher `{name}`; {suggest(name, [*known, 'external'])}"
            )
        return known[name]
