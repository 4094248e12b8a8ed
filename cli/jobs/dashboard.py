"""`fusefleet dashboard`."""

import json

from fusefleet.cli.terminal.flags import Json, Server
from fusefleet.cli.terminal.printing import complain


def dashboard(server: Server = None, as_json: Json = False) -> None:
    """Print a link that signs in to the dashboard, once.

    Example: xdg-open $(fusefleet dashboard)
    """
    from fusefleet.cli.jobs.connecting import connect
    from fusefleet.client.connection import sign_in_link

    with connect(server) as client:
        url, seconds = sign_in_link(client)
    if as_json:
        print(json.dumps({"url": url, "seconds": seconds}))
    else:
        print(url)
        complain(f"The link works once, within {seconds // 60} minutes.")
