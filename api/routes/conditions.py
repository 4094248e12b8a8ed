"""Conditional requests (RFC 9110, section 13), for resources whose ETags are strong."""

from contextlib import suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Annotated

from fastapi import Depends, Header, Request

from fusefleet.api.problems import Problem


@dataclass(frozen=True)
class Conditions:
    """An ETag is given without its quotes here, and is None for a resource that does not exist."""

    if_match: frozenset[str] | None
    if_none_match: frozenset[str]
    if_unmodified_since: float | None

    def require_match(self, etag: str | None, what: str, modified: float = 0) -> None:
        if self.if_match is None and self.if_unmodified_since and int(modified) > self.if_unmodified_since:
            raise Problem(412, "precondition_failed", f"{what} is newer than `If-Unmodified-Since`")
        if self.if_match is not None and not (etag and self.if_match & {"*", f'"{etag}"'}):
            now = f'its ETag is "{etag}"' if etag else "it does not exist"
            raise Problem(412, "precondition_failed", f"{what} is not the one that `If-Match` names; {now}")

    def excludes(self, etag: str | None) -> bool:
        return bool(etag and self.if_none_match & {"*", f'"{etag}"', f'W/"{etag}"'})


async def _conditions(
    request: Request,
    if_match: Annotated[str | None, Header(description="Go on only if the ETag is this one.")] = None,
    if_none_match: Annotated[str | None, Header(description="Go on only if it is not; `*`: if there is none.")] = None,
) -> Conditions:
    def tags(name: str) -> frozenset[str]:  # a list may be spread over several lines
        return frozenset(tag.strip() for line in request.headers.getlist(name) for tag in line.split(","))

    date = parsedate_tz(request.headers.get("If-Unmodified-Since"))  # one that is no date is to be ignored
    since = None
    with suppress(ValueError, OverflowError):
        since = mktime_tz(date) if date else None
    return Conditions(None if if_match is None else tags("If-Match"), tags("If-None-Match"), since)


TheConditions = Annotated[Conditions, Depends(_conditions)]
