"""What the operator decides. Nothing here can be changed by a job."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Self, get_args

from pydantic import Field, ValidationError, model_validator

from fusefleet.api.launchers.base import Launcher
from fusefleet.api.launchers.external import External
from fusefleet.api.launchers.mpirun import Mpirun
from fusefleet.api.launchers.slurm import Slurm
from fusefleet.api.limits import QUEUED_JOBS, Limits, Quota, UserName, WebhookSpec
from fusefleet.configs.document import explain, parse_document, read_document
from fusefleet.configs.errors import InputError
from fusefleet.configs.fields import Section, suggest
from fusefleet.configs.sections.fleet import LauncherName

AnyLauncher = Mpirun | Slurm  # the kinds that a config file may have. Each is also there by default, under its kind
BUILT_IN: dict[str, Launcher] = {
    launcher.kind: launcher for launcher in (one() for one in (*get_args(AnyLauncher), External))
}


class Config(Section):
    """The file of `serve --config`."""

    limits: Limits = Limits()
    launchers: dict[LauncherName, Annotated[AnyLauncher, Field(discriminator="kind")]] = Field(default_factory=dict)
    users: dict[UserName, Quota] = Field(default_factory=dict)
    webhook: WebhookSpec | None = None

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
    users: Mapping[str, Quota] = field(default_factory=dict)
    webhook: WebhookSpec | None = field(default=None, repr=False)
    # The coordinator of one `fusefleet train`. Its fleet dies with it, since no other will come to adopt it, and
    # is not confined to some of the cores, since every such coordinator on a machine would pick the same ones.
    # Its job waits for nothing, since somebody is waiting for the job.
    private: bool = False

    def quota(self, user: str) -> Quota:
        entries = (Quota(queued_jobs=QUEUED_JOBS), self.users.get("default"), self.users.get(user))
        return Quota.model_construct(
            **{key: getattr(one, key) for one in entries if one for key in one.model_fields_set}
        )

    def all_launchers(self) -> dict[str, Launcher]:
        return {**BUILT_IN, **self.launchers}

    def launcher(self, name: str) -> Launcher:
        if name not in (known := self.all_launchers()):
            raise InputError(f"fleet.launcher: this coordinator has no launcher `{name}`; {suggest(name, list(known))}")
        return known[name]

    def launcher_of_kind(self, name: str, kind: str) -> Launcher:
        """The launcher for a running fleet. The operator may have changed or removed it since the fleet started."""
        launcher = self.all_launchers().get(name)
        return launcher if launcher and launcher.kind == kind else BUILT_IN[kind]
