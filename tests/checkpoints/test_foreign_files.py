import h5py
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from fusefleet.checkpoints.hdf5 import open_hdf5
from fusefleet.checkpoints.safetensors_file import read_safetensors
from fusefleet.configs.errors import InputError


def external_link(group, other):
    group["x"] = h5py.ExternalLink(str(other), "x")


def external_storage(group, other):
    group.create_dataset("x", (4,), "u1", external=[(str(other), 0, 4)])


def virtual_dataset(group, other):
    layout = h5py.VirtualLayout((4,), "i8")
    layout[:] = h5py.VirtualSource(str(other), "x", (4,))
    group.create_virtual_dataset("x", layout)


@pytest.mark.parametrize("refer", [external_link, external_storage, virtual_dataset])
def test_hdf5_that_refers_to_another_file_is_refused(tmp_path, refer):
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["x"] = np.arange(4)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        refer(file.create_group("deep/down"), tmp_path / "other.h5")
    message = f"`deep/down/x` .* {refer.__name__.replace('_', ' ')}"
    with pytest.raises(InputError, match=message), open_hdf5(tmp_path / "a.h5"):
        pass


def test_links_within_a_file_are_followed_and_cycles_end(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["group/x"] = 3
        file["group/loop"] = file["group"]
        file["alias"] = h5py.SoftLink("/group/x")
    with open_hdf5(tmp_path / "a.h5") as file:
        assert file["alias"][()] == 3


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_safetensors_floats_become_float32(tmp_path, dtype):
    save_file({"w": np.array([[1.5, -0.25]], dtype), "n": np.array(7)}, tmp_path / "w.safetensors")
    tensors = read_safetensors(tmp_path / "w.safetensors")
    np.testing.assert_array_equal(tensors["w"], np.array([[1.5, -0.25]], np.float32), strict=True)
    np.testing.assert_array_equal(tensors["n"], np.array(7), strict=True)


def test_bad_safetensors_are_named(tmp_path):
    path = tmp_path / "w.safetensors"
    with pytest.raises(InputError, match=r"w\.safetensors: no such file"):
        read_safetensors(path)
    save_file({"w": np.zeros(8, np.int8)}, path)
    with pytest.raises(InputError, match="`w` has the type I8"):
        read_safetensors(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"w\.safetensors cannot be read"):
        read_safetensors(path)
