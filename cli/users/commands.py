"""`fusefleet login`, `users`, `tokens`, `share` and `audit`."""

import json
import sys
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from fusefleet.cli.terminal.flags import Json, Server
from fusefleet.cli.terminal.printing import complain, local_time, printable, table
from fusefleet.configs.errors import InputError

if TYPE_CHECKING:
    pass


def login(
    server: Annotated[str, typer.Argument(metavar="URL", help="The coordinator.")],
    forget: Annotated[bool, typer.Option("--forget", help="Remove its saved token instead.")] = False,
) -> None:
    """Save your token, so that other commands use this coordinator.

    It asks for the token, or reads it from standard input.

    Example: fusefleet login https://train.example.org
    """
    from fusefleet.cli.jobs.connecting import connect
    from fusefleet.client.logins import logins_file, save_login

    token = None
    if not forget:
        token = (
            typer.prompt("Token", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.readline()
        ).strip()
        if not token:
            raise InputError("no token was given; an admin makes one with `fusefleet users add NAME`")
        with connect(server, token) as client:
            me = client.me()
    try:
        save_login(server, token)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot save the login in {logins_file()}: {error}") from None
    print(
        f"Forgot {server}" if forget else f"You are {me.name} ({me.role}) at {server}. The token is in {logins_file()}"
    )


def users(
    action: Annotated[Literal["list", "add", "remove"], typer.Argument(metavar="[list|add|remove]")] = "list",
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="In lower case.")] = None,
    role: Annotated[
        Literal["admin", "member", "viewer"], typer.Option(help="With `add`: `admin`, `member` or `viewer`.")
    ] = "member",
    server: Server = None,
    as_json: Json = False,
) -> None:
    """List, add or remove a coordinator's users. For admins.

    Example: fusefleet users add ada
    """
    from fusefleet.cli.jobs.connecting import connect

    if (action == "list") != (name is None):
        raise InputError("`add` and `remove` take a NAME, and `list` takes none")
    with connect(server) as client:
        if name is None:
            _print_rows(client.users(), ("name", "role", "created_at"), as_json)
        elif action == "add":
            _print_secret(client.create_user(name, role), f"{name}'s token", as_json)
        else:
            client.delete_user(name)
            print(json.dumps({"name": name, "deleted": True}) if as_json else f"Removed {name}, whose jobs stay")


def tokens(
    action: Annotated[Literal["list", "add", "remove"], typer.Argument(metavar="[list|add|remove]")] = "list",
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="What it is for; for `remove`, its id.")] = None,
    days: Annotated[float, typer.Option(metavar="N", min=0, help="Until a new one expires; 0 is never.")] = 90,
    job: Annotated[
        str | None, typer.Option(metavar="ID", help="A new one can only claim this job for an external fleet.")
    ] = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="For admins: whose tokens.")] = None,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """List, make or revoke your tokens.

    Example: fusefleet tokens add laptop --days 30
    """
    from fusefleet.cli.jobs.connecting import connect

    with connect(server) as client:
        if action == "list":
            _print_rows(client.tokens(user), ("id", "name", "job", "created_at", "expires_at"), as_json)
        elif action == "add":
            token = client.create_token(name or "token", days=days or None, job=job, user=user)
            _print_secret(token, "The token", as_json)
        elif name:
            client.revoke_token(name)
            print(json.dumps({"id": name, "deleted": True}) if as_json else f"Revoked {printable(name)}")
        else:
            raise InputError("`remove` takes a token's id, as `fusefleet tokens` lists it")


def share(
    kind: Annotated[Literal["job", "sweep", "dataset"], typer.Argument(metavar="job|sweep|dataset")],
    name: Annotated[str, typer.Argument(metavar="ID", help="Or an upload's name.")],
    others: Annotated[list[str] | None, typer.Argument(metavar="[USER]...", help="Or '*' for everyone.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Stop sharing with these users, or with all.")] = False,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Let other users read a job, a sweep or an upload.

    With no USER, it shows who can.

    Example: fusefleet share job 3f9a1c0b7d2e ada grace
    """
    from fusefleet.cli.jobs.connecting import connect

    with connect(server) as client:
        now = client.shared_with(kind, name)
        if others or remove:
            now = client.share(kind, name, sorted({*now} - {*(others or now)} if remove else {*now, *(others or ())}))
    print(
        json.dumps({"users": now}) if as_json else f"Shared with {', '.join(now).replace('*', 'everyone') or 'nobody'}"
    )


def audit(
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=2**31, help="The newest so many.")] = 50,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Show who started, stopped, deleted or shared what. For admins.

    Example: fusefleet audit --limit 200
    """
    from fusefleet.cli.jobs.connecting import connect

    with connect(server) as client:
        _print_rows(list(islice(client.audit(), limit)), ("time", "user", "action", "subject", "detail"), as_json)


def _print_rows(items: list[Any], columns: tuple[str, ...], as_json: bool) -> None:
    from fusefleet.cli.jobs.connecting import reply_json

    def cell(value: Any) -> str:
        return local_time(value) if isinstance(value, datetime) else value or "-"

    rows = [[cell(getattr(item, column)) for column in columns] for item in items]
    headings = [column.removesuffix("_at") for column in columns]
    print(f"[{', '.join(map(reply_json, items))}]" if as_json else table(headings, rows, left=len(columns)))


def _print_secret(made: Any, whose: str, as_json: bool) -> None:
    from fusefleet.cli.jobs.connecting import reply_json

    if not as_json:
        complain(f"{whose} is shown only this once. `fusefleet login URL` saves it, given this server's URL.")
    print(reply_json(made) if as_json else made.token)
