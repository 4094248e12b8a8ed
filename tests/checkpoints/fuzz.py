"""Seeded damage for the readers of users' files. Each function prints what the reader made of each mutant."""

import gzip
import random
import struct
from pathlib import Path

import h5py
import numpy as np

from fusefleet.checkpoints.format import read_checkpoint
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import validate_spec

EDGES = [b"\0", b"\xff", b"\x7f\xff\xff\xff", b"\x80\0\0\0", b"\0" * 8, b"\xff" * 8]


def mutate(content, draw, within):
    """One to three edits among the first `within` bytes."""
    content = bytearray(content)
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(max(1, min(len(content), within)))
        piece = draw.choice([*EDGES, *[draw.randbytes(1)] * 6, draw.randbytes(16)])
        match draw.randrange(8):
            case 0:
                del content[at:]
            case 1:
                content[at:at] = piece
            case 2:
                del content[at : at + len(piece)]
            case _:
                content[at : at + len(piece)] = piece
    return bytes(content)


def _try(read, path, name):
    try:
        read(path)
        print("read")
    except InputError as error:
        print("refused" if name in str(error) else f"unnamed:{error}")


def checkpoint_bytes(path, rounds):
    whole, draw = path.read_bytes(), random.Random(0)
    for _ in range(rounds):
        path.write_bytes(mutate(whole, draw, draw.choice([100, 2000, len(whole)])))
        _try(read_checkpoint, path, path.name)


def checkpoint_structure(path, rounds):
    """Sound HDF5, so that no checksum stands between the reader and the nonsense."""
    whole, draw = path.read_bytes(), random.Random(0)
    texts = [b"", b"null", b"[]", b"7", b'{"a": NaN}', b'{"fingerprint": 1}', b"\xff", b"[" * 100_000, b"9" * 5000]
    values = [
        *(np.array([text]) for text in texts),
        *(1, -1, 2.5, np.nan, np.inf, "text", np.zeros((0, 3)), np.ones((2, 2), "f2"), np.array([b"a", b"b"])),
        *(np.zeros(2, [("a", "f4")]), np.array([1j]), np.array(True), h5py.Empty("f4")),
    ]
    with h5py.File(path) as file:
        names, attributes = [], list(file.attrs)
        file.visit(names.append)
    for _ in range(rounds):
        path.write_bytes(whole)
        with h5py.File(path, "r+") as file:
            name = draw.choice([*names, *attributes])
            holder = file.attrs if name in attributes else file
            del holder[name]
            links = [] if name in attributes else [h5py.SoftLink("/" + name), h5py.SoftLink("/"), np.dtype("f4")]
            value = draw.choice([*values, *links, None])
            if value is not None and (holder is file or np.asarray(value).nbytes < 1000):
                holder[name] = value
        _try(read_checkpoint, path, path.name)


def idx(folder: Path, rounds):
    from fusefleet.trainer.data.opening import open_dataset

    draw = random.Random(0)
    spec = validate_spec({"model": {"arch": "resnet20"}, "data": {"path": str(folder), "val_fraction": 0}})
    files = {
        "train-images-idx3-ubyte": struct.pack(">HBB3I", 0, 8, 3, 6, 4, 4) + draw.randbytes(96),
        "train-labels-idx1-ubyte": struct.pack(">HBBI", 0, 8, 1, 6) + bytes([0, 1] * 3),
    }
    for _ in range(rounds):
        victim, how = draw.choice(list(files)), draw.choice(["plain", "inside gzip", "gzip"])
        for name, content in files.items():
            if name == victim:
                content = gzip.compress(content, mtime=0) if how == "gzip" else content
                content = mutate(content, draw, len(content) if how == "gzip" else 18)
                content = gzip.compress(content, mtime=0) if how == "inside gzip" else content
            (folder / name).write_bytes(content)
        _try(lambda _: open_dataset(spec).fingerprint, folder, "")
