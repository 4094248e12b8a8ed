"""Who changed what. The middleware adds an entry for each request that succeeds in changing something."""

import logging
from datetime import UTC, datetime

from fusefleet.api.storage.store import CannotStoreError, Store
from fusefleet.configs.replies import AuditEntry

log = logging.getLogger(__name__)


def add_entry(store: Store, user: str, action: str, subject: str, detail: str) -> None:
    try:
        row = datetime.now(UTC).isoformat(), user, action, subject, detail
        store.write(("INSERT INTO audit (time, user, action, subject, detail) VALUES (?, ?, ?, ?, ?)", *row))
    except CannotStoreError:  # stopping and deleting must work on a full disk
        log.warning("cannot store in the audit log that %s did %s on %s", user, action, subject)


def read_entries(store: Store, cursor: int | None, limit: int) -> tuple[list[AuditEntry], int | None]:
    """Newest first, and the cursor of the page after."""
    before = 2**63 - 1 if cursor is None else cursor
    rows = store.query("SELECT * FROM audit WHERE seq < ? ORDER BY seq DESC LIMIT ?", before, limit + 1)
    entries = [
        AuditEntry(time=datetime.fromisoformat(time), user=user, action=action, subject=subject, detail=detail)
        for _, time, user, action, subject, detail in rows[:limit]
    ]
    return entries, rows[limit - 1][0] if len(rows) > limit else None
