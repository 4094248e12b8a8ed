"""`fusefleet cache`."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from fusefleet.cli.terminal.flags import Json
from fusefleet.cli.terminal.printing import table
from fusefleet.configs.errors import InputError


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete it all. Running jobs go on.")] = False,
    as_json: Json = False,
) -> None:
    """List or clear what is kept under FUSEFLEET_CACHE.

    That is compiled kernels, decoded images and downloaded data.

    Example: fusefleet cache --clear
    """
    from fusefleet.system.cache_root import cache_root
    from fusefleet.system.image_cache import cache_folder, cached_files

    root = cache_root()
    # The root may be a folder that holds a user's own things too, so only what has our names is touched.
    folders = {
        "kernels": list((root / "kernels").glob("[0-9a-f]" * 24)),
        "data": list((root / "data").glob("fashion-mnist")),
    }
    try:
        if clear:
            for path in cached_files():
                path.unlink(missing_ok=True)
            for folder in (*folders["kernels"], *folders["data"]):
                shutil.rmtree(folder, ignore_errors=True)  # a running job may be adding to it
        files = {name: [path for top in tops for path in top.rglob("*")] for name, tops in folders.items()}
        parts = [(name, str(root / name), _size(paths)) for name, paths in files.items()]
        parts.append(("images", str(cache_folder()), _size(cached_files())))
    except OSError as error:
        raise InputError(f"cannot {'clear' if clear else 'read'} {error.filename}: {error.strerror}") from None
    if as_json:
        print(json.dumps({name: {"path": path, "bytes": size} for name, path, size in parts}))
    else:
        print(table(("cache", "folder", "MB"), [(name, path, f"{size / 1e6:,.1f}") for name, path, size in parts], 2))


def _size(paths: list[Path]) -> int:
    total = 0
    for path in paths:
        with suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total
