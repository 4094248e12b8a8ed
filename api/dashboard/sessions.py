"""What a browser holds in the token's place: a one-time code, then a session, and a ticket for each download."""

import hmac
import logging
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fusefleet.system.strict_json import read_json, write_json
from fusefleet.system.text import encodable

CODE_S = 15 * 60
SESSION_S = 30 * 24 * 3600
TICKET_S = 60
MAX_CREDENTIALS = 1000  # of each kind, for one token; the oldest make room

log = logging.getLogger(__name__)


class _Credential(NamedTuple):
    expires: float  # Unix time
    token_id: str = ""  # the token that this credential stands in for; it stops working when that token does
    session: str = ""  # for a ticket: the digest of the session that asked for it


def new_secret() -> str:
    return secrets.token_urlsafe(24)


class Sessions:
    """Only digests are kept, and these are keyed by the token, so a new token ends every session."""

    def __init__(self, token: str, sessions_file: Path, first_code: str | None = None) -> None:
        self._key, self._file, self._lock = token.encode(), sessions_file, threading.Lock()
        self._codes: dict[str, _Credential] = {}
        self._tickets: dict[str, _Credential] = {}
        self._sessions: dict[str, _Credential] = {}
        with suppress(OSError, AttributeError, TypeError, ValueError):  # missing or damaged: everyone signs in again
            self._sessions = {
                key[:64]: _Credential(float(expires), key[64:]) for key, expires in read_json(sessions_file).items()
            }
        if first_code:
            self._add(self._codes, first_code, CODE_S, "")

    def new_code(self, token_id: str) -> str:
        self._add(self._codes, code := new_secret(), CODE_S, token_id)
        return code

    def redeem(self, code: str) -> str | None:
        """Uses up the code. Like `token_of` and `ticket_token`, returns its token's id, or None if it is not valid."""
        with self._lock:
            return _token_id(self._codes.pop(self._digest(code), None))

    def new_session(self, token_id: str) -> str:
        self._add(self._sessions, session := new_secret(), SESSION_S, token_id)
        self._save()
        return session

    def token_of(self, session: str) -> str | None:
        return _token_id(self._sessions.get(self._digest(session)))

    def end_session(self, session: str) -> None:
        with self._lock:
            self._sessions.pop(digest := self._digest(session), None)
            self._tickets = {key: ticket for key, ticket in self._tickets.items() if ticket.session != digest}
        self._save()

    def new_ticket(self, session: str, token_id: str, target: str) -> str:
        """`target` is a path with its query, and the ticket is good for nothing else."""
        self._add(self._tickets, f"{(ticket := new_secret())} {target}", TICKET_S, token_id, self._digest(session))
        return ticket

    def ticket_token(self, ticket: str, target: str) -> str | None:
        return _token_id(self._tickets.get(self._digest(f"{ticket} {target}")))

    def _digest(self, secret: str) -> str:
        return hmac.digest(self._key, encodable(secret).encode(), "sha256").hex()

    def _add(
        self, credentials: dict[str, _Credential], secret: str, seconds: float, token_id: str, session: str = ""
    ) -> None:
        with self._lock:
            credentials[self._digest(secret)] = _Credential(time.time() + seconds, token_id, session)
            own = [digest for digest, one in credentials.items() if one.token_id == token_id]
            for digest in {
                *own[:-MAX_CREDENTIALS],
                *(digest for digest, one in credentials.items() if _token_id(one) is None),
            }:
                del credentials[digest]

    def _save(self) -> None:
        """Stores the sessions, so that an open dashboard stays signed in across a restart."""
        with self._lock:
            live = {digest + one.token_id: one.expires for digest, one in self._sessions.items()}
            try:
                write_json(self._file, live, durable=True)
            except OSError as error:
                log.warning("cannot store the dashboard's sessions (%s); they end with this coordinator", error)
                with suppress(OSError):  # the old file could restore a session that has signed out
                    self._file.unlink()


def _token_id(found: _Credential | None) -> str | None:
    return found.token_id if found and time.time() < found.expires else None
