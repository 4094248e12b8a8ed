"""Which jobs, uploads and folders a user may read.

Each user has their own names for uploads, so that a name cannot betray another's. On disk and to other users, Ada's
`photos` is `ada~photos`. The first admin's keep their plain names on disk.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from fusefleet.api.admission.roots import find_path, outside_the_roots
from fusefleet.api.settings import Settings
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.versions import upload_of, uploads_named
from fusefleet.api.users.accounts import Accounts, Principal
from fusefleet.configs.data_roots import real_path
from fusefleet.configs.replies import FIRST_ADMIN, Job
from fusefleet.configs.spec import JobSpec, paths_of, with_paths


def stored_name(user: str, given: str) -> str:
    owner, _, name = given.rpartition("~")
    return name if (owner or user) == FIRST_ADMIN else f"{owner or user}~{name}"


def owner_of(stored: str) -> str:
    return stored.rpartition("~")[0] or FIRST_ADMIN


def shown_name(user: str, stored: str) -> str:
    name = stored.rpartition("~")[2]
    return name if owner_of(stored) == user else f"{owner_of(stored)}~{name}"


class Access:
    def __init__(self, settings: Settings, home: Home, accounts: Accounts) -> None:
        self._settings, self._home, self.accounts = settings, home, accounts

    def sees_job(self, who: Principal, job: Job) -> bool:
        return self.accounts.may_see(who, job.owner, ("job", job.id), ("sweep", job.sweep))

    def sees_upload(self, who: Principal, stored: str) -> bool:
        return self.accounts.may_see(who, owner_of(stored), ("upload", stored))

    def data_roots(self, who: Principal) -> list[Path]:
        """The user's data roots, without uploads. A root that holds the home shows all jobs, so only admins get it."""
        roots = (*self._settings.data_roots, *self._settings.quota(who.name).data_roots)
        return [root for root in map(real_path, roots) if who.is_admin or not self._home.path.is_relative_to(root)]

    def roots(self, who: Principal, entries: Iterable[str]) -> list[Path]:
        """The user's data roots, plus these entries of the home's `datasets`. An admin gets that whole folder."""
        uploads = [self._home.datasets] if who.is_admin else [self._home.datasets / entry for entry in entries]
        return [*self.data_roots(who), *uploads]

    def roots_of(self, record: Record) -> list[Path]:
        """What a job's workers may read."""
        entries = (f"{name}@{version}" for name, version in record.job.uploads.items())
        return self.roots(self.accounts.acting_as(record.job.owner), entries)

    def with_upload_paths(self, who: Principal, spec: JobSpec) -> JobSpec:
        """`spec` with full paths in place of the names of uploads. It may name none that they cannot see."""
        spec = with_paths(spec, {key: self._upload_path(who, path) for key, path in paths_of(spec).items()})
        for key, entry in uploads_named(spec, self._home).items():
            if not self.sees_upload(who, entry.partition("@")[0]):
                raise outside_the_roots(key, self._home.datasets / entry)
        return spec

    def check_path(self, who: Principal, key: str, given: str) -> None:
        """An InputError if one path of a spec leads nowhere."""
        entry = upload_of(path := self._upload_path(who, given), self._home)
        find_path(
            key, path, self.roots(who, [entry] if entry and self.sees_upload(who, entry.partition("@")[0]) else [])
        )

    def _upload_path(self, who: Principal, given: str) -> str:
        first, slash, rest = os.path.normpath(given).partition("/")
        stored = stored_name(who.name, first)
        if not (os.path.islink(self._home.datasets / stored) and self.sees_upload(who, stored)):
            return given
        is_plain = "~" not in first + stored  # the first admin's own, which is looked for in the data roots first
        return given if is_plain else f"{self._home.datasets / stored}{slash}{rest}"
