"""The coordinators and tokens that `fusefleet login` has saved, in a file that only their user can read."""

import json
from pathlib import Path

from fusefleet.system.atomic import replacing


def logins_file() -> Path:
    import platformdirs

    return platformdirs.user_config_path("fusefleet") / "logins.json"


def saved_login(server: str | None) -> tuple[str, str] | None:
    """The URL and the token of `server`, or else of the latest login. So a token goes to no other server."""
    logins = _read()
    server = server.rstrip("/") if server else next(reversed(logins), None)
    return (server, logins[server]) if server in logins else None


def save_login(server: str, token: str | None) -> None:
    """Saves the token for `server`. With no token, it forgets that server."""
    logins = {url: own for url, own in _read().items() if url != server.rstrip("/")}
    logins_file().parent.mkdir(parents=True, exist_ok=True)
    with replacing(logins_file(), mode=0o600) as file:
        file.write(json.dumps(logins | ({server.rstrip("/"): token} if token else {}), indent=1).encode())


def _read() -> dict[str, str]:
    try:
        return {url: str(token) for url, token in json.loads(logins_file().read_bytes()).items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, AttributeError):
        raise ValueError(f"{logins_file()} cannot be read; delete it, and run `fusefleet login` again") from None
