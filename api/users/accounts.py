"""Users, their tokens, and what they share. All of it is held in memory too, so a request reads no disk for it."""

import hashlib
import secrets
import threading
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

from fusefleet.api.models import adapter
from fusefleet.api.problems import Problem
from fusefleet.api.storage.store import Store
from fusefleet.configs.errors import InputError
from fusefleet.configs.replies import EVERYONE, FIRST_ADMIN, Role, Token, User
from fusefleet.system.text import encodable

TOKEN_PREFIX = "ff_"
MAX_TOKENS = 1000  # of one user

Kind = Literal["job", "sweep", "upload"]


@dataclass(frozen=True)
class Principal:
    name: str
    role: Role
    token_id: str = ""  # empty for the coordinator's own token, which is the first admin's
    job: str | None = None  # the token can only claim this job for an external fleet

    @property
    def is_admin(self) -> bool:
        return self.role == "admin"

    @property
    def viewer(self) -> str | None:
        """Whose lists the store should give; None for everybody's."""
        return None if self.is_admin else self.name


def digest_of(secret: str) -> str:
    """A fast hash is enough, since the secrets are 256 random bits."""
    return hashlib.sha256(encodable(secret).encode()).hexdigest()


def new_token_secret() -> str:
    return TOKEN_PREFIX + secrets.token_urlsafe(32)


class Accounts:
    def __init__(self, store: Store, first_token: str) -> None:
        self._store, self._first_digest, self._lock = store, digest_of(first_token), threading.RLock()
        self._load()

    # Who is asking

    def authenticate(self, secret: str) -> Principal | None:
        if secrets.compare_digest(digest := digest_of(secret), self._first_digest):
            return self.principal("")
        return self.principal(token_id) if (token_id := self._token_ids.get(digest)) else None

    def principal(self, token_id: str) -> Principal | None:
        """None once the token has expired or been revoked."""
        if not token_id:
            return Principal(FIRST_ADMIN, "admin")
        token = self._tokens.get(token_id)
        if token is None or (token.expires_at and token.expires_at.timestamp() <= time.time()):
            return None
        return Principal(token.user, user.role, token_id, token.job) if (user := self._users.get(token.user)) else None

    def acting_as(self, name: str) -> Principal:
        """The principal for work on a user's behalf. A deleted user keeps a member's rights, so the work can finish."""
        return Principal(name, user.role if (user := self._users.get(name)) else "member")

    # Users

    def users(self) -> list[User]:
        return list(self._users.values())

    def add_user(self, name: str, role: Role) -> User:
        with self._lock:
            if self._store.query("SELECT 1 FROM users WHERE name = ?", name):  # a namesake would inherit the jobs
                raise Problem(409, "name_taken", f"there is or has been a user called {name}; choose another name")
            self._write(("INSERT INTO users VALUES (?, ?, ?)", name, role, datetime.now(UTC).isoformat()))
            return self._users[name]

    def delete_user(self, name: str) -> None:
        """Their jobs and uploads stay, for the admins."""
        self.require_user(name)
        if name == FIRST_ADMIN:
            raise Problem(409, "wrong_state", f"{name} has the coordinator's own token, and cannot be deleted")
        self._write(
            ("UPDATE users SET role = NULL WHERE name = ?", name),
            ("DELETE FROM tokens WHERE user = ?", name),
            ("DELETE FROM shares WHERE user = ?", name),
        )

    def require_user(self, name: str) -> None:
        if name not in self._users:
            raise Problem(404, "not_found", f"there is no user {name}")

    # Tokens

    def tokens(self, user: str) -> list[Token]:
        return [token for token in self._tokens.values() if token.user == user and self.principal(token.id)]

    def add_token(self, user: str, name: str, days: float | None, job: str | None = None) -> tuple[Token, str]:
        """Returns the new token and its secret. Only a digest of the secret is stored."""
        now, secret = datetime.now(UTC), new_token_secret()
        expires_at = None if days is None else now + timedelta(days=days)
        token = Token(id=secrets.token_hex(6), user=user, name=name, created_at=now, expires_at=expires_at, job=job)
        with self._lock:
            if len(self.tokens(user)) >= MAX_TOKENS:
                raise InputError(f"{user} has {MAX_TOKENS:,} tokens, which is the limit; revoke some")
            expired = [one for one in self._tokens if not self.principal(one)]
            row = token.id, user, digest_of(secret), adapter(Token).dump_json(token).decode()
            removals = (("DELETE FROM tokens WHERE id = ?", one) for one in expired)
            self._write(*removals, ("INSERT INTO tokens VALUES (?, ?, ?, ?)", *row))
        return token, secret

    def revoke(self, who: Principal, token_id: str) -> None:
        if (token := self._tokens.get(token_id)) is None or not (who.is_admin or token.user == who.name):
            raise Problem(404, "not_found", f"you have no token {token_id}")
        self._write(("DELETE FROM tokens WHERE id = ?", token_id))

    # Sharing

    def may_see(self, who: Principal, owner: str, *subjects: tuple[Kind, str | None]) -> bool:
        """Whether `who` is an admin or the owner, or any of `subjects` (a thing, or its sweep) is shared with them."""
        shared = (not self._shares.get(subject, frozenset()).isdisjoint((who.name, EVERYONE)) for subject in subjects)
        return who.is_admin or who.name == owner or any(shared)

    def shared_with(self, kind: Kind, subject: str) -> list[str]:
        return sorted(self._shares.get((kind, subject), ()))

    def share(self, kind: Kind, subject: str, users: list[str]) -> None:
        """Replaces the list of users that the subject is shared with."""
        if unknown := [user for user in users if user != EVERYONE and user not in self._users]:
            raise InputError(f"users: there is no user {unknown[0][:40]}; `{EVERYONE}` stands for everyone")
        if set(users) != self._shares.get((kind, subject), set()):
            rows = (("INSERT INTO shares VALUES (?, ?, ?)", kind, subject, user) for user in set(users))
            self._write(("DELETE FROM shares WHERE kind = ? AND subject = ?", kind, subject), *rows)

    def _write(self, *statements: tuple[object, ...]) -> None:
        with self._lock:
            self._store.write(*statements)
            self._load()

    def _load(self) -> None:
        query, shares = self._store.query, dict[tuple[str, str | None], set[str]]()
        users = query("SELECT * FROM users WHERE role IS NOT NULL")
        tokens = query("SELECT id, digest, record FROM tokens")
        for kind, subject, user in query("SELECT * FROM shares"):
            shares.setdefault((kind, subject), set()).add(user)
        self._users = {
            name: User(name=name, role=role, created_at=datetime.fromisoformat(at)) for name, role, at in users
        }
        self._tokens: dict[str, Token] = {token_id: adapter(Token).validate_json(text) for token_id, _, text in tokens}
        self._token_ids, self._shares = {digest: token_id for token_id, digest, _ in tokens}, shares
