import fcntl
import re

import h5py
import numpy as np
import pytest

from fusefleet.checkpoints.format import NonFiniteStateError, read_checkpoint, write_checkpoint
from fusefleet.configs.errors import InputError
from tests.checkpoints.examples import VERSION_1, checkpoint, contents
from tests.configs.capped import run_capped


@pytest.fixture
def path(tmp_path):
    write_checkpoint(tmp_path / "saved.h5", checkpoint())
    return tmp_path / "saved.h5"


def test_round_trip_is_exact(path):
    wide = {"fc.weight": np.random.default_rng(0).random((1001, 1100), np.float32)}  # more than one chunk
    saved = checkpoint(7, model=wide, solver={}, metrics={"accuracy": 0.8, "loss": 1 / 3})
    write_checkpoint(path, saved)
    assert contents(read_checkpoint(path)) == contents(saved)
    assert path.stat().st_size < 1.01 * wide["fc.weight"].nbytes


def test_a_version_1_checkpoint_still_opens():
    old = read_checkpoint(VERSION_1)
    assert old.model["fc.weight"].tolist() == [[0.05459427833557129], [-0.40063801407814026]]
    assert (old.step, old.classes, old.solver["updates"], old.metrics["accuracy"]) == (2, ("0", "1"), 2, 1)
    assert (old.spec.model.layers[0].op, old.preprocessing.input_shape, old.run_state.epoch) == ("linear", (1, 1, 1), 1)


def test_counters_keep_their_type_under_any_name(path):
    solver = {"adam/steps": np.array(2**53 + 1), "updates": np.array(3), "scale": np.array(0.5, np.float32)}
    write_checkpoint(path, checkpoint(solver=solver))
    assert sorted(contents(read_checkpoint(path))["solver"]) == sorted(contents(checkpoint(solver=solver))["solver"])


def test_h5py_alone_can_read_it(path):
    with h5py.File(path) as file:
        assert dict(file.attrs) == {"format": "fusefleet", "format_version": 2, "step": 1}
        assert list(file["model"]) == ["conv1.weight", "bn1.num_batches_tracked"]
        weight, count = file["model"].values()
        assert (weight.dtype, weight.shape, weight.fletcher32) == (np.float32, (4, 3, 3, 3), True)
        assert (count.dtype, count.shape, count[()]) == (np.int64, (), 1)
        assert list(file["classes"].asstr()) == ["ant", "bee"]


def test_thousands_of_class_names_in_any_script(path):
    classes = tuple(f"Ameise-蟻-🐜-{number}" for number in range(5000))
    write_checkpoint(path, checkpoint(classes=classes))
    assert read_checkpoint(path).classes == classes


def test_a_non_finite_metric_is_stored_as_null(path):
    write_checkpoint(path, checkpoint(metrics={"loss": np.float32("nan")}))
    assert read_checkpoint(path).metrics == {"loss": None}


@pytest.mark.parametrize("part", ["model", "solver"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_non_finite_state_leaves_the_last_good_file(path, part, value):
    with pytest.raises(NonFiniteStateError, match=r"fc\.bias"):
        write_checkpoint(path, checkpoint(2, **{part: {"fc.bias": np.array([0, value], np.float32)}}))
    assert read_checkpoint(path).step == 1
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("room", [10, 3000, 100_000, 400_500])
def test_a_full_disk_leaves_the_last_good_file(path, room):
    code = """
        import pathlib, sys
        import numpy as np
        from fusefleet.checkpoints.format import CheckpointData, read_checkpoint, write_checkpoint
        path, room = pathlib.Path(sys.argv[1]), int(sys.argv[2])
        larger = CheckpointData(**vars(read_checkpoint(path)) | {"step": 2, "model": {"w": np.ones(100_000)}})
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        try:
            write_checkpoint(path, larger)
        except OSError as error:
            print(error.strerror)
    """
    assert run_capped(code, path, room) == "File too large\n"
    assert read_checkpoint(path).step == 1
    assert list(path.parent.iterdir()) == [path]


def test_reading_needs_no_lock(path):
    with path.open("rb") as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        assert read_checkpoint(path).step == 1


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file_is_refused_by_name(path, kept):
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=re.escape(f"{path} is damaged")):
        read_checkpoint(path)


def test_a_flipped_bit_is_refused_or_harmless(path):
    code = """
        import pathlib, pickle, sys
        from fusefleet.checkpoints.format import InputError, read_checkpoint
        path = pathlib.Path(sys.argv[1])
        whole, expected = path.read_bytes(), pickle.dumps(read_checkpoint(path))
        for offset in range(0, len(whole), 17):
            path.write_bytes(whole[:offset] + bytes([whole[offset] ^ 1 << offset % 8]) + whole[offset + 1 :])
            try:
                print("same" if pickle.dumps(read_checkpoint(path)) == expected else "changed")
            except InputError as error:
                print("refused" if str(path) in str(error) else "unnamed")
    """
    assert set(run_capped(code, path).split()) - {"same"} == {"refused"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.attrs.pop("format"), "is not a fusefleet checkpoint"),
        (lambda file: file.attrs.modify("format_version", 3), "format version 3"),
        (lambda file: file.pop("spec"), "is damaged"),
        (lambda file: file.create_dataset("model/huge", (1 << 20,), "f4"), "does not hold the arrays that it lists"),
    ],
)
def test_a_foreign_file_is_refused(path, change, message):
    with h5py.File(path, "r+") as file:
        change(file)
    with pytest.raises(InputError, match=message):
        read_checkpoint(path)
