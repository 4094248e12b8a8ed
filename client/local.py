"""How clients find a coordinator that runs on this machine with the default home, and its token."""

import fcntl
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

ADDRESS_FILE = "address"
CERTIFICATE_LINK = "certificate"
LOOPBACK = ("127.0.0.1", "::1", "localhost")


@contextmanager
def announcing(home: Path, url: str, certificate: Path | None = None) -> Iterator[None]:
    """Keeps a coordinator's address in its home, under a lock that shows that it is still there."""
    url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    with (home / ADDRESS_FILE).open("wb", buffering=0) as file:
        with suppress(OSError):  # a coordinator must start on a full disk too
            file.write(f"{url} {socket.gethostname()}\n".encode())
            fcntl.flock(file, fcntl.LOCK_EX)
            (home / CERTIFICATE_LINK).unlink(missing_ok=True)
            if certificate:
                (home / CERTIFICATE_LINK).symlink_to(certificate.absolute())
        yield


def local_coordinator(server: str | None) -> tuple[str, str] | None:
    """The local coordinator's URL and token, if `server` is None or names it. No other server gets the token."""
    home = _default_home()
    try:
        with (home / ADDRESS_FILE).open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return None  # it has gone, and anyone may have its port now
            except BlockingIOError:
                url, machine = file.read().split()
        if machine != socket.gethostname() or _place(server or url) != _place(url):  # machines may share a home
            return None
        token = home / "token"  # there is none if it has only ever had FUSEFLEET_TOKEN
        return url, token.read_text() if token.exists() else ""
    except (OSError, ValueError):
        return None


def local_certificate(server: str) -> Path | None:
    """The certificate that the local coordinator serves, if `server` is that coordinator on loopback."""
    link = _default_home() / CERTIFICATE_LINK
    return link if urlsplit(server).hostname in LOOPBACK and local_coordinator(server) and link.exists() else None


def _default_home() -> Path:
    import platformdirs

    return platformdirs.user_data_path("fusefleet")


def _place(url: str) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url)
    return parts.scheme, "localhost" if parts.hostname in LOOPBACK else parts.hostname, parts.port
