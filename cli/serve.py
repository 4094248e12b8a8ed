"""`fusefleet serve`."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer


def serve(
    home: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where jobs and the token are kept.", show_default="the user's data folder"),
    ] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="P", min=0, max=65535, help="0 takes a free port.")] = 8470,
    data_root: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="A folder whose files jobs may read. Repeat it for more.")
    ] = None,
    max_ranks: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The most ranks in one fleet.", show_default="the number of cores"),
    ] = None,
) -> None:
    """Run the coordinator: the REST API and the queue.

    Clients need its token: FUSEFLEET_TOKEN if that is set, else the file `token` in the home. Fleets go on when the
    coordinator stops, and the next one on that home picks them up.

    Example: fusefleet serve --data-root ~/datasets
    """
    import logging

    import platformdirs

    from fusefleet.api.auth import TOKEN_FILE, TOKEN_VARIABLE
    from fusefleet.api.server import serving
    from fusefleet.api.settings import Settings

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("fusefleet").setLevel(logging.INFO)
    home = home or platformdirs.user_data_path("fusefleet")
    settings = Settings(home=home, host=host, port=port, data_roots=tuple(data_root or ()), max_ranks=max_ranks)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), serving(settings) as url:
        source = TOKEN_VARIABLE if os.environ.get(TOKEN_VARIABLE, "").strip() else home / TOKEN_FILE
        print(f"Listening on {url}\nThe token is in {source}", flush=True)
        while True:  # not signal.pause(), which sleeps through a signal that lands on another thread
            time.sleep(0.5)
    print("Stopped. Running fleets go on, and the next coordinator on this home picks them up.")
