"""How a job store of any earlier release becomes today's. Each step is one transaction."""

import sqlite3
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fusefleet.api.models import Job, State
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.unversioned import unversioned_uploads
from fusefleet.api.storage.versions import upload_of
from fusefleet.checkpoints.atomic import replacing
from fusefleet.configs.document import parse_document, to_yaml
from fusefleet.configs.errors import InputError
from fusefleet.configs.upgrade import upgrade_spec

Rewrite = Callable[[sqlite3.Connection, Home], None]  # what SQL cannot say

_VERSION_5 = """
    CREATE INDEX jobs_with_uploads ON jobs (seq) WHERE json_extract(record, '$.job.uploads') != '{}';
    CREATE INDEX jobs_in_order ON jobs (seq, id, state);  -- so that listing them all reads no record
    -- A digest covers every key of its release, so none of 0.1.0 can be made again. See `Idempotency.matches`.
    UPDATE jobs SET spec_digest = json_extract(record, '$.job.spec') WHERE spec_digest IS NOT NULL;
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

    for (seq,) in db.execute("SELECT seq FROM jobs").fetchall():
        (text,) = db.execute("SELECT record FROM jobs WHERE seq = ?", (seq,)).fetchone()
        job = (record := Record.model_validate_json(text)).job
        paths = job.spec["data"].get("path"), job.spec["model"].get("weights")
        held = {name: version_used(job, name) for path in paths if (name := upload_of(path, home))}
        record = record.replace(job=job.model_copy(update={"spec": upgrade_spec(job.spec), "uploads": held}))
        db.execute("UPDATE jobs SET record = ? WHERE seq = ?", (record.model_dump_json(), seq))
        _upgrade_file(home.job(job.id).spec, is_awaited=not job.state.stopped)


def _upgrade_file(path: Path, is_awaited: bool) -> None:
    """A fleet in Slurm's queue has yet to read its spec. Upgrading one twice, as after a crash, does no harm."""
    with suppress(FileNotFoundError, InputError):  # the next launch writes it anew
        if isinstance(spec := parse_document(path.read_bytes()), dict):
            with replacing(path, durable=is_awaited) as file:
                file.write(to_yaml(upgrade_spec(spec)).encode())


# Step n takes a database from version n to n + 1. Append only: a released step never changes.
MIGRATIONS: tuple[str | tuple[str, Rewrite], ...] = (
    """
    CREATE TABLE jobs (
        seq    INTEGER PRIMARY KEY AUTOINCREMENT,  -- the order of submission, and the list's cursor
        id     TEXT NOT NULL UNIQUE,
        state  TEXT NOT NULL,
        record TEXT NOT NULL                       -- a Record, as JSON
    );
    CREATE INDEX jobs_by_state ON jobs (state, seq);
    """,
    """
    ALTER TABLE jobs ADD COLUMN priority INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD COLUMN idempotency_key TEXT;
    ALTER TABLE jobs ADD COLUMN spec_digest TEXT;
    DROP INDEX jobs_by_state;
    CREATE INDEX jobs_in_turn ON jobs (state, priority DESC, seq);
    CREATE UNIQUE INDEX jobs_by_key ON jobs (idempotency_key) WHERE idempotency_key IS NOT NULL;
    UPDATE jobs SET record = json_insert(
        record, '$.job.waiting_for', NULL, '$.job.stopping', NULL, '$.job.crashes', json('[]')
    );
    UPDATE jobs SET record = json_set(
        record, '$.job.stopping', 'cancel', '$.stop_asked_at', json_extract(record, '$.cancelled_at')
    ) WHERE state IN ('starting', 'running') AND json_extract(record, '$.cancelled_at') IS NOT NULL;
    """,
    """
    ALTER TABLE jobs ADD COLUMN launcher TEXT NOT NULL DEFAULT 'mpirun';
    DROP INDEX jobs_in_turn;
    CREATE INDEX jobs_in_turn ON jobs (state, launcher, priority DESC, seq);
    """,
    """
    UPDATE jobs SET record = json_insert(record, '$.job.seconds_left', NULL, '$.job.queue_position', NULL);
    """,
    (_VERSION_5, _to_version_5),
)
