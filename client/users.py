"""The client's methods for users, tokens and sharing."""

from collections.abc import Iterator, Sequence
from typing import Literal

from fusefleet.client.connection import Connection, segment
from fusefleet.client.parsing import from_reply
from fusefleet.configs.replies import AuditEntry, NewToken, NewUser, Token, User

Kind = Literal["job", "sweep", "dataset"]


class UserCalls(Connection):
    def me(self) -> User:
        return from_reply(User, self._ask("GET", "/v1/me"))

    def create_user(self, name: str, role: str = "member") -> NewUser:
        """For admins. Its `token` is shown only this once, so the call is not repeated if it is cut off."""
        return from_reply(NewUser, self._once("POST", "/v1/users", json={"name": name, "role": role}))

    def users(self) -> list[User]:
        return list(self._listed(User, "/v1/users"))

    def delete_user(self, name: str) -> None:
        self._delete(f"/v1/users/{segment(name)}")

    def create_token(
        self, name: str = "token", *, days: float | None = 90, job: str | None = None, user: str | None = None
    ) -> NewToken:
        """With `job`, it can only claim that job for an external fleet. An admin may name another `user`."""
        body = {"name": name, "days": days, "job": job, "user": user}
        return from_reply(NewToken, self._once("POST", "/v1/tokens", json=body))

    def tokens(self, user: str | None = None) -> list[Token]:
        return list(self._listed(Token, "/v1/tokens", **({"user": user} if user else {})))

    def revoke_token(self, token_id: str) -> None:
        self._delete(f"/v1/tokens/{segment(token_id)}")

    def share(self, kind: Kind, name: str, users: Sequence[str]) -> list[str]:
        """Let exactly these users read it; `*` is everyone. `name` is an upload's name, or an id."""
        body = {"users": [users] if isinstance(users, str) else list(users)}
        return self._ask("PUT", _sharing(kind, name), json=body)["users"]

    def shared_with(self, kind: Kind, name: str) -> list[str]:
        return self._ask("GET", _sharing(kind, name))["users"]

    def audit(self) -> Iterator[AuditEntry]:
        """For admins, newest first."""
        return self._listed(AuditEntry, "/v1/audit")


def _sharing(kind: str, name: str) -> str:
    return f"/v1/{segment(kind)}s/{segment(name)}/sharing"
