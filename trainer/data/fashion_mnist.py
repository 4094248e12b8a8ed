"""Where Fashion-MNIST comes from. `fashion-mnist-sample.txt` has its licence and credit."""

import hashlib
import math
import os
import zlib
from collections.abc import Mapping
from pathlib import Path

from fusefleet.configs.errors import InputError
from fusefleet.system.atomic import replacing
from fusefleet.system.cache_root import cache_root
from fusefleet.system.file_locks import wait_for_lock

CLASSES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
SAMPLE = Path(__file__).with_name("fashion-mnist-sample.npz")
DEBIAN = Path("/usr/share/datasets/fashion-mnist")
PUBLISHER = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
# The checksums are of the unpacked files. The cache keeps them unpacked, so that they can be memory-mapped.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_MAX_FILE_BYTES = 64 << 20


def locate(*, system: Path = DEBIAN, url: str = PUBLISHER, checksums: Mapping[str, str] = SHA256) -> Path:
    """A folder with the full data set's IDX files: the cache, else Debian's, else the cache after a download."""
    cache = cache_root() / "data" / "fashion-mnist"
    for folder in (cache, system):
        if all(os.path.isfile(folder / name) or os.path.isfile(folder / f"{name}.gz") for name in checksums):
            return folder

    # Imported here, since few runs download anything and httpx is slow to import.
    import httpx

    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / ".lock").open("ab") as lock:
            wait_for_lock(lock, math.inf)  # one rank downloads, and the others then find the files there
            for name, sha256 in checksums.items():
                if not (cache / name).exists():
                    _download(f"{url}/{name}.gz", cache / name, sha256)
    except (httpx.HTTPError, OSError, zlib.error) as error:
        raise InputError(
            f"cannot download fashion-mnist from {url}: {str(error).partition(chr(10))[0]}. "
            f"Put its four IDX files in {cache}, or install Debian's package dataset-fashion-mnist"
        ) from None
    return cache


def _download(url: str, target: Path, sha256: str) -> None:
    import httpx

    unpacker, digest = zlib.decompressobj(wbits=31), hashlib.sha256()  # 31: gzip
    with httpx.stream("GET", url, follow_redirects=True, timeout=30) as response, replacing(target) as file:
        for packed in response.raise_for_status().iter_bytes(1 << 14):
            digest.update(piece := unpacker.decompress(packed))
            file.write(piece)
            if unpacker.eof or file.tell() > _MAX_FILE_BYTES:
                break
        if digest.hexdigest() != sha256:
            raise OSError(f"{target.name} has the wrong checksum")
