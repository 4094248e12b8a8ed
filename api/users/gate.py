"""What every request passes through: who sent it, how often they have, and whether they may.

New routes need no checks of their own. If the path has a `job_id` or a `sweep_id`, it must be one that the user
can see. Unless it is a GET or is listed in `READING`, it changes things, and is only for the owner and the admins.
"""

import functools
import secrets
from collections.abc import Callable

from fastapi import Request

from fusefleet.api.auth import bearer, unauthorized
from fusefleet.api.dashboard.sessions import Sessions
from fusefleet.api.limits import Limits
from fusefleet.api.problems import Problem, no_such
from fusefleet.api.users.accounts import Accounts, Principal, digest_of
from fusefleet.api.users.throttle import RateLimit

READING = frozenset({"predict", "overlay", "lint", "new_ticket", "new_code", "sign_out"})
OWN_ACCOUNT = frozenset({"create_token", "revoke_token", "revoke_this_token"})  # which viewers may change too
_MAX_KNOWN = 10_000


class Gate:
    def __init__(self, accounts: Accounts, sessions: Sessions, limits: Limits) -> None:
        self._accounts, self._sessions = accounts, sessions
        self._requests = RateLimit(limits.requests_per_second, 1, "requests with this token")
        self._failures = RateLimit(limits.failed_sign_ins, 60, "failed sign-ins from this address")
        self._known: dict[tuple[str, str], None] = {}  # each address and secret that have been let in

    def admit(self, request: Request, secret: str, find: Callable[[], Principal | None], refusal: str) -> Principal:
        """Only the coordinator's own token can be weak enough to guess, since an operator may choose it.

        So after many failures an address cannot try that token, unless it has worked from there before. Users' tokens
        are random, and always work: one stale client behind a proxy must not lock out everybody else.
        """
        address, who = request.client.host if request.client else "", find()
        key = address, digest_of(secret)
        if secret and key not in self._known and not (who and who.token_id):
            self._failures.require(address)
        if who is None:
            if secret:
                self._failures.spend(address)
                self._known.pop(key, None)
            raise unauthorized(refusal if secret else "send the token as `Authorization: Bearer TOKEN`")
        self._known[key] = None
        if len(self._known) > _MAX_KNOWN:
            del self._known[next(iter(self._known))]
        self._requests.require(who.token_id)
        self._requests.spend(who.token_id)
        request.scope["principal"] = who
        return who

    def by_token(self, request: Request) -> Principal:
        given = bearer(request)
        return self.admit(request, given, lambda: self._accounts.authenticate(given), "the token is wrong")

    def by_any_credential(self, request: Request) -> Principal:
        """Accepts a token, a dashboard's session, or a ticket for this very download."""
        given, (query, has_ticket, ticket) = bearer(request), request.url.query.rpartition("&ticket=")
        if given or not has_ticket:
            find = lambda: self._accounts.authenticate(given) or self.holder(self._sessions.token_of(given))  # noqa: E731
            return self.admit(request, given, find, "the token is wrong")
        path = request.url.path.removeprefix(f"{request.app.root_path}/").removeprefix("/")  # or a proxy has done so
        token_id = (
            self._sessions.ticket_token(ticket, f"/{path}?{query}") if request.method in ("GET", "HEAD") else None
        )
        refusal = "this download's link has expired; start it again from the dashboard"
        return self.admit(request, f"ticket {ticket}", lambda: self.holder(token_id), refusal)

    def holder(self, token_id: str | None) -> Principal | None:
        return None if token_id is None else self._accounts.principal(token_id)


async def require_user(request: Request) -> None:
    _authorize(request, request.app.state.gate.by_any_credential(request))


async def require_token_itself(request: Request) -> None:
    """Accepts a token but no browser session, for actions such as making a secret that would outlast the session."""
    _authorize(request, request.app.state.gate.by_token(request))


async def require_admin(request: Request) -> None:
    if not request.scope["principal"].is_admin:
        raise forbidden("only an admin may do this")


async def require_fleet(request: Request) -> None:
    """Accepts only the token that a claim gave to one launch of an external fleet."""
    given, record = bearer(request), request.app.state.coordinator.store.get(request.path_params["job_id"])

    def find() -> Principal | None:
        # An earlier launch's token is known too, so that its fleet learns that it was replaced.
        digests = record.fleet_tokens if record else {}
        is_ours = secrets.compare_digest(digests.get(request.path_params["launch"], ""), digest_of(given))
        if not is_ours:
            return None
        rank = int(text) if (text := request.query_params.get("rank", "")[:8]).isdecimal() else 0
        rate_key = f"{record.job.id} {rank % max(record.ranks, 1)}"  # so that each rank has its own rate limit
        return Principal(record.job.owner, "viewer", rate_key)

    request.app.state.gate.admit(request, given, find, "this is not the token of this job's fleet")


def forbidden(detail: str) -> Problem:
    return Problem(403, "forbidden", detail)


def is_change(method: str, route: str) -> bool:
    return method not in ("GET", "HEAD") and route not in READING


def _authorize(request: Request, who: Principal) -> None:
    coordinator, route, names = request.app.state.coordinator, request.scope["route"].name, request.path_params
    accounts, owner = coordinator.access.accounts, who.name
    if who.job and (route, names.get("job_id")) != ("claim", who.job):
        raise forbidden(f"this token can only give job {who.job} to an external fleet")
    sees: Callable[[], bool] = lambda: True  # noqa: E731
    if "job_id" in names:
        record = request.scope["record"] = coordinator.scheduler.get(names["job_id"])
        owner, sees = record.job.owner, functools.partial(coordinator.access.sees_job, who, record.job)
        if not sees():
            raise no_such("job", record.job.id)
    elif "sweep_id" in names:
        sweep = request.scope["sweep"] = coordinator.sweeps.get(names["sweep_id"])
        if not accounts.may_see(who, owner := sweep.owner, ("sweep", sweep.id)):
            raise no_such("sweep", sweep.id)
    if is_change(request.method, route) and route not in OWN_ACCOUNT:
        if who.role == "viewer":
            raise forbidden("a viewer can change nothing; ask an admin for an account as a member")
        if owner != who.name and not who.is_admin:
            raise forbidden(f"this is {owner}'s, and is shared with you only for reading")
    if route not in OWN_ACCOUNT and route != "delete_user":  # these may end their own token, and must still answer
        request.scope["is_allowed"] = lambda: accounts.principal(who.token_id) is not None and sees()
