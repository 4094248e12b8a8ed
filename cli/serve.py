"""`fusefleet serve`."""

import gc
import os
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer


def serve(
    home: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="For jobs and the token; one coordinator to a home.",
            show_default="~/.local/share/fusefleet",
        ),
    ] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="P", min=0, max=65535, help="0 takes a free port.")] = 8470,
    data_root: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="A folder that jobs may read, beside uploads. Repeat it for more."),
    ] = None,
    max_ranks: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="The most ranks in one fleet; it may exceed the cores.",
            show_default="the number of cores",
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A YAML file of limits, launchers, quotas and a webhook.")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Another name to answer to, such as a proxy's. Repeat it, or use `*.example.org`."
        ),
    ] = None,
    root_path: Annotated[
        str,
        typer.Option(metavar="PATH", help="The prefix under which a proxy shows the API, whether or not it strips it."),
    ] = "",
    tls_cert: Annotated[Path | None, typer.Option(metavar="FILE", help="Speak HTTPS, with this PEM chain.")] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its key, if that is kept apart.")] = None,
    log_format: Annotated[
        Literal["text", "json"] | None,
        typer.Option(help="`text` or `json`, on standard error.", show_default="text on a terminal, else json"),
    ] = None,
    log_level: Annotated[
        Literal["debug", "info", "warning"], typer.Option(help="Or `warning`, or `debug`, which logs every request.")
    ] = "info",
) -> None:
    """Run the coordinator: the REST API and the queue.

    Clients need its token: FUSEFLEET_TOKEN if that is set, else the file `token` in the home. Fleets go on when the
    coordinator stops, and the next one on that home picks them up.

    Example: fusefleet serve --data-root ~/datasets
    """
    import logging

    import platformdirs

    from fusefleet.api.auth import TOKEN_FILE
    from fusefleet.api.children import TOKEN_VARIABLE
    from fusefleet.api.dashboard.sessions import new_secret
    from fusefleet.api.dashboard.sign_in import first_link
    from fusefleet.api.host_check import LOOPBACK
    from fusefleet.api.listener import raise_file_limit
    from fusefleet.api.monitoring.logs import start_logging
    from fusefleet.api.server import serving
    from fusefleet.api.settings import Config, Settings, load_config
    from fusefleet.client.local import announcing
    from fusefleet.configs.errors import InputError

    start_logging(as_json=log_format == "json" if log_format else not sys.stderr.isatty(), level=log_level)
    log = logging.getLogger("fusefleet.serve")
    home = home or platformdirs.user_data_path("fusefleet")
    chosen = load_config(config) if config else Config()
    if not re.fullmatch(r"[\w./~-]*", root_path, re.ASCII):
        raise InputError(f"--root-path should be the path of a URL, such as /fusefleet, not {root_path}")
    if wrong := [name for name in allow_host or () if "/" in name or "," in name]:
        raise InputError(f"--allow-host takes one host's name, such as train.example.org, not {wrong[0]}")
    settings = Settings(
        home=home,
        host=host,
        port=port,
        sign_in_code=new_secret() if sys.stdout.isatty() else None,  # a journal or a file would keep it
        allowed_hosts=tuple(allow_host or ()),
        root_path=f"/{root_path.strip('/')}".rstrip("/"),
        tls_cert=tls_cert,
        tls_key=tls_key,
        data_roots=tuple(data_root or ()),
        limits=chosen.limits.model_copy(update={"max_ranks": max_ranks or chosen.limits.max_ranks}),
        launchers=chosen.launchers,
        users=chosen.users,
        webhook=chosen.webhook,
    )
    raise_file_limit()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), serving(settings) as url, announcing(home, url, tls_cert):
        source = TOKEN_VARIABLE if os.environ.get(TOKEN_VARIABLE, "").strip() else home / TOKEN_FILE
        advice = "" if settings.sign_in_code else " (`fusefleet dashboard` prints a link that signs in)"
        print(f"Listening on {url}\nThe token is in {source}")
        print(f"Dashboard: {first_link(url, settings)}{advice}", flush=True)
        if host not in LOOPBACK and not tls_cert:
            log.warning("the token crosses the network in the clear; see --tls-cert")
        log.info("the coordinator has started", extra={"url": url, "home": home})
        gc.freeze()  # or each full collection would walk all that the imports made, while requests wait
        try:
            while True:  # not signal.pause(), which sleeps through a signal that lands on another thread
                time.sleep(0.5)
        finally:
            for number in (signal.SIGINT, signal.SIGTERM):  # a second would cut short the store's last write
                signal.signal(number, lambda *_: None)
            log.info("the coordinator is stopping")
    print("Stopped. Running fleets go on, and the next coordinator on this home picks them up.")
