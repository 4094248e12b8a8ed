"""How a job store of any earlier release becomes today's. Each step is one transaction."""

import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fusefleet.api.models import adapter
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.unversioned import unversioned_uploads
from fusefleet.api.storage.versions import upload_of
from fusefleet.configs.document import parse_document
from fusefleet.configs.errors import InputError
from fusefleet.configs.replies import Job, State
from fusefleet.configs.upgrade import outcome_of, upgrade_spec
from fusefleet.configs.yaml12 import to_yaml
from fusefleet.system.atomic import replacing

Rewrite = Callable[[sqlite3.Connection, Home], None]  # what SQL cannot say

_VERSION_4 = """
    CREATE TABLE jobs (
        seq             INTEGER PRIMARY KEY AUTOINCREMENT,  -- the order of submission, and the list's cursor
        id              TEXT NOT NULL UNIQUE,
        state           TEXT NOT NULL,
        record          TEXT NOT NULL,                      -- a Record, as JSON
        priority        INTEGER NOT NULL DEFAULT 0,
        idempotency_key TEXT,
        spec_digest     TEXT,
        launcher        TEXT NOT NULL DEFAULT 'mpirun'
    );
    CREATE INDEX jobs_in_turn ON jobs (state, launcher, priority DESC, seq);
    CREATE UNIQUE INDEX jobs_by_key ON jobs (idempotency_key) WHERE idempotency_key IS NOT NULL;
"""
_VERSION_5 = """
    CREATE INDEX jobs_with_uploads ON jobs (seq) WHERE json_extract(record, '$.job.uploads') != '{}';
    CREATE INDEX jobs_in_order ON jobs (seq, id, state);  -- so that listing them all reads no record
    -- A digest covers every key of its release, so none of 0.1.0 can be made again. See `Idempotency.matches`.
    UPDATE jobs SET spec_digest = json_extract(record, '$.job.spec') WHERE spec_digest IS NOT NULL;
"""
_VERSION_7 = """
    ALTER TABLE jobs ADD COLUMN owner TEXT NOT NULL DEFAULT 'admin';
    ALTER TABLE jobs ADD COLUMN sweep TEXT;
    ALTER TABLE jobs ADD COLUMN bytes INTEGER NOT NULL DEFAULT 0;
    UPDATE jobs SET record = json_insert(record, '$.job.owner', 'admin', '$.job.sweep', NULL);
    DROP INDEX jobs_in_turn;
    DROP INDEX jobs_in_order;
    CREATE INDEX jobs_in_turn ON jobs (state, launcher, owner, priority DESC, seq, id);
    CREATE INDEX jobs_in_order ON jobs (seq, id, state, owner, sweep);
    CREATE INDEX jobs_by_owner ON jobs (owner, state, bytes);
    CREATE TABLE users (name TEXT PRIMARY KEY, role TEXT, created_at TEXT NOT NULL);  -- no role: deleted
    INSERT INTO users VALUES ('admin', 'admin', strftime('%Y-%m-%dT%H:%M:%SZ'));
    CREATE TABLE tokens (id TEXT PRIMARY KEY, user TEXT NOT NULL, digest TEXT NOT NULL, record TEXT NOT NULL);
    CREATE TABLE shares (kind TEXT, subject TEXT, user TEXT, PRIMARY KEY (kind, subject, user));
    CREATE TABLE audit (seq INTEGER PRIMARY KEY, time TEXT, user TEXT, action TEXT, subject TEXT, detail TEXT);
    CREATE TABLE sweeps (
        seq INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL, state TEXT NOT NULL,
        record TEXT NOT NULL
    );
"""


def _to_version_5(db: sqlite3.Connection, home: Home) -> None:
    """Specs keep their meaning, and jobs hold their uploads. New fields get defaults, as lists show records unread."""
    uploads = {dataset.name: dataset for dataset in unversioned_uploads(home)}

    def version_used(job: Job, name: str) -> str | None:
        """An upload could be replaced only after a job had ended, and then the job's own files are gone."""
        if (dataset := uploads.get(name)) is None:
            return None
        ended_at = None if job.state is State.PAUSED else job.finished_at
        return None if ended_at and ended_at < dataset.created_at else dataset.version

    for record in _rewritten(db):
        job = adapter(Job).validate_python(record["job"])
        paths = job.spec["data"].get("path"), job.spec["model"].get("weights")
        held = {name: version_used(job, name) for path in paths if (name := upload_of(path, home))}
        record["job"] = adapter(Job).dump_python(replace(job, spec=upgrade_spec(job.spec), uploads=held), mode="json")
        _upgrade_file(home.job(job.id).spec, is_awaited=not job.stopped)


def _to_version_6(db: sqlite3.Connection, home: Home) -> None:
    """A record names its launcher's kind, and its fleet's outcome."""
    for record in _rewritten(db):
        kind = "external" if record["job"]["spec"].get("fleet", {}).get("launcher") == "external" else "mpirun"
        record["launcher_kind"] = "slurm" if record.pop("in_slurm", False) else kind
        if (event := record.get("last_word")) and event["type"] == "finished":
            event["outcome"] = outcome_of(event)


def _to_version_7(db: sqlite3.Connection, home: Home) -> None:
    """All that exists is the first admin's, and counts towards that user's disk."""
    for folder in home.jobs.glob("*"):
        size = sum(info.size for info in home.job(folder.name).run.list_checkpoints())
        db.execute(
            "UPDATE jobs SET bytes = ?1, record = json_set(record, '$.disk_bytes', ?1) WHERE id = ?2",
            (size, folder.name),
        )


def _rewritten(db: sqlite3.Connection) -> Iterator[dict[str, Any]]:
    """Each record as plain JSON, which is stored again once the caller has changed it."""
    for (seq,) in db.execute("SELECT seq FROM jobs").fetchall():
        yield (record := json.loads(db.execute("SELECT record FROM jobs WHERE seq = ?", (seq,)).fetchone()[0]))
        db.execute("UPDATE jobs SET record = ? WHERE seq = ?", (json.dumps(record, separators=(",", ":")), seq))


def _upgrade_file(path: Path, is_awaited: bool) -> None:
    """A fleet in Slurm's queue has yet to read its spec. Upgrading one twice, as after a crash, does no harm."""
    with suppress(FileNotFoundError, InputError):  # the next launch writes it anew
        if isinstance(spec := parse_document(path.read_bytes()), dict):
            with replacing(path, durable=is_awaited) as file:
                file.write(to_yaml(upgrade_spec(spec)).encode())


# By the version that each step reaches. The first release had version 4. A released step never changes.
MIGRATIONS: dict[int, tuple[str, Rewrite | None]] = {
    4: (_VERSION_4, None),
    5: (_VERSION_5, _to_version_5),
    6: ("", _to_version_6),
    7: (_VERSION_7, _to_version_7),
}


def migrate(db: sqlite3.Connection, path: Path) -> None:
    (version,), newest = db.execute("PRAGMA user_version").fetchone(), max(MIGRATIONS)
    if version and version not in MIGRATIONS:
        writer = "a newer" if version > newest else "an unreleased"
        raise InputError(f"{path} was written by {writer} fusefleet (store version {version}; this one has {newest})")
    for reached, (script, rewrite) in MIGRATIONS.items():
        if reached > version:
            db.executescript(f"BEGIN; {script}; PRAGMA user_version = {reached};")
            if rewrite:
                rewrite(db, Home(path.parent))
            db.commit()
