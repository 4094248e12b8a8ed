"""Users, tokens and the audit log."""

from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Request
from pydantic import BaseModel, Field

from fusefleet.api.limits import UserName
from fusefleet.api.models import Page
from fusefleet.api.problems import Problem, no_such
from fusefleet.api.routes.context import Cursor, Limit, Me, TheCoordinator
from fusefleet.api.users.audit import read_entries
from fusefleet.api.users.gate import forbidden, require_admin, require_token_itself, require_user
from fusefleet.configs.fields import Text
from fusefleet.configs.replies import AuditEntry, NewToken, NewUser, Role, Token, User

router = APIRouter(tags=["users"])

_ANYONE, _NO_SESSION = [Depends(require_user)], [Depends(require_token_itself)]
_ADMIN = [*_ANYONE, Depends(require_admin)]


class UserRequest(BaseModel, extra="forbid"):
    name: UserName
    role: Role = "member"


class TokenRequest(BaseModel, extra="forbid"):
    name: Annotated[Text, Field(max_length=200, description="What it is for.")] = "token"
    days: Annotated[float, Field(gt=0, le=36500)] | None = Field(
        default=90, description="Until it expires; null: never."
    )
    job: Text | None = Field(default=None, description="It can then only claim this job for an external fleet.")
    user: UserName | None = Field(default=None, description="For admins: whose it is.")


@router.get("/me", dependencies=_ANYONE)
async def get_me(me: Me, coordinator: TheCoordinator) -> User:
    """The user whose token this is."""
    return next(user for user in coordinator.access.accounts.users() if user.name == me.name)


@router.post("/users", status_code=201, dependencies=[*_NO_SESSION, Depends(require_admin)])
def create_user(body: UserRequest, request: Request, coordinator: TheCoordinator) -> NewUser:
    """For admins. The reply has the user's first token, which never expires and is shown only this once."""
    accounts, request.scope["audit"] = coordinator.access.accounts, (body.name, body.role)
    user = accounts.add_user(body.name, body.role)
    return NewUser(**asdict(user), token=accounts.add_token(user.name, "first", None)[1])


@router.get("/users", dependencies=_ADMIN)
async def list_users(coordinator: TheCoordinator) -> Page[User]:
    """For admins."""
    return Page(items=coordinator.access.accounts.users())


@router.delete("/users/{user_name}", status_code=204, dependencies=_ADMIN)
def delete_user(user_name: Annotated[str, Path(description="The user's `name`.")], coordinator: TheCoordinator) -> None:
    """For admins. The user's tokens, sessions and streams end. Their jobs stay, and their name is retired."""
    coordinator.access.accounts.delete_user(user_name)


@router.post("/tokens", status_code=201, dependencies=_NO_SESSION)
def create_token(request: Request, me: Me, coordinator: TheCoordinator, body: TokenRequest | None = None) -> NewToken:
    """Make another token. It is shown only this once."""
    accounts, body = coordinator.access.accounts, body or TokenRequest()
    if (user := body.user or me.name) != me.name and not me.is_admin:
        raise forbidden("only an admin may make a token for another user")
    accounts.require_user(user)
    if body.job and not coordinator.access.sees_job(me, coordinator.scheduler.get(body.job).job):
        raise no_such("job", body.job)
    token, secret = accounts.add_token(user, body.name, body.days, body.job)
    request.scope["audit"] = token.id, f"for {user}"
    return NewToken(**asdict(token), token=secret)


@router.get("/tokens", dependencies=_ANYONE)
async def list_tokens(
    me: Me, coordinator: TheCoordinator, user: Annotated[str | None, Query(description="For admins: whose.")] = None
) -> Page[Token]:
    """Your tokens that still work, without their secrets."""
    if user not in (None, me.name) and not me.is_admin:
        raise forbidden("only an admin may list another user's tokens")
    return Page(items=coordinator.access.accounts.tokens(user or me.name))


@router.delete("/tokens", status_code=204, dependencies=_NO_SESSION)
def revoke_this_token(request: Request, me: Me, coordinator: TheCoordinator) -> None:
    """Revoke the token that this request carries."""
    if not me.token_id:
        raise Problem(
            409, "wrong_state", "this is the coordinator's own token; to replace it, delete the home's `token`"
        )
    request.scope["audit"] = me.token_id, ""
    coordinator.access.accounts.revoke(me, me.token_id)


@router.delete("/tokens/{token_id}", status_code=204, dependencies=_ANYONE)
def revoke_token(token_id: Annotated[str, Path(description="Its `id`.")], me: Me, coordinator: TheCoordinator) -> None:
    """Its sessions, download links and streams end too. An admin may revoke anyone's."""
    coordinator.access.accounts.revoke(me, token_id)


@router.get("/audit", dependencies=_ADMIN)
def list_audit(coordinator: TheCoordinator, cursor: Cursor = None, limit: Limit = 100) -> Page[AuditEntry]:
    """For admins: who started, stopped, deleted or shared what, newest first."""
    entries, after = read_entries(coordinator.store, cursor, limit)
    return Page(items=entries, next=None if after is None else str(after))
