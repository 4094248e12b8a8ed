"""What the faults strike: a stream of jobs of one kind, or of sweeps, whose results must all be the same."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from fusefleet.client import Job, Sweep
from tests.api.harness import PATIENCE_S, bits, stopped, tiny_spec, until, write_data
from tests.soak.moments import EPOCH, STEPS
from tests.soak.rig import Rig
from tests.volumes.scans import pairs

STALL_S = 2


def plain(data: Path) -> dict:
    with np.load(path := write_data(data / "tiny.npz")) as arrays:  # with evaluations long enough to strike
        longer = {name: np.repeat(array, 16 if "val" in name else 1, axis=0) for name, array in arrays.items()}
    np.savez(path, **longer)
    spec = tiny_spec(steps=STEPS, ranks=2, restarts=1000)
    spec["data"] |= {"shuffle": True, "augment": ["flip"]}
    spec["train"] |= {"schedule": "cosine", "log_every": 1}
    return spec | {"checkpoint": {"every_steps": 23}}  # in mid-epoch


def converted(data: Path) -> dict:
    from torch import nn

    from fusefleet.pytorch import convert

    first = [nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU()]
    second = [nn.Conv2d(8, 8, 3, groups=8), nn.GroupNorm(2, 8), nn.GELU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(8, 2)]
    convert(nn.Sequential(*first, *second, *head), (1, 8, 8), data / "net.safetensors")
    return plain(data) | {"model": {"file": "net.safetensors"}}


def ema(data: Path) -> dict:
    spec = plain(data)
    spec["train"] |= {"ema": 0.9, "optimizer": {"name": "adamw", "lr": 0.01}}
    return spec


def volumes(data: Path) -> dict:
    pairs(data / "scans", count=12)
    spec, levels = plain(data), [{"filters": 4, "kernel": [3] * 3, "stride": [stride] * 3} for stride in (1, 2)]
    spec["train"] |= {"batch_size": 2, "eval_every": EPOCH}
    scans = {"path": "scans", "task": "segmentation", "image_size": [8, 8, 8], "val_fraction": 0.3, "augment": ["flip"]}
    return spec | {"model": {"arch": "unet3d", "levels": levels}, "data": scans}


def sweep(data: Path) -> dict:
    parameters = {"train.optimizer.lr": {"grid": [0.001, 0.1, 0.01]}}
    return plain(data) | {"sweep": {"parameters": parameters, "parallel": 1, "stopping": "none", "metric": "loss"}}


WORKLOADS: dict[str, Callable[[Path], dict]] = {one.__name__: one for one in (plain, converted, ema, volumes, sweep)}


class Jobs:
    """The first runs undisturbed, and so compiles the kernels before any has a short `stall_seconds`."""

    def __init__(self, rig: Rig, spec: dict) -> None:
        self._rig, self._spec, self.ids = rig, spec, list[str]()
        self._submit(stall_seconds=300)
        self._expected = self._result(self.ids[0])
        assert [job.restarts for job in rig.client.jobs()] == [0] * len(self._job_ids())

    def running(self) -> Job:
        """The job to strike next."""
        if self._rig.client.job(self.ids[-1]).stopped:
            self._submit(STALL_S)
        return self._rig.client.job(self.ids[-1])

    def check_none_is_lost(self) -> None:
        until(lambda: [job.id for job in self._rig.client.jobs()] == self._job_ids()[::-1])

    def check_results(self) -> None:
        for one in self.ids[1:]:
            assert self._result(one) == self._expected, f"{one} has other bits than an undisturbed run"
        self.check_none_is_lost()

    def _submit(self, stall_seconds: float) -> None:
        self.ids.append(self._rig.client.submit(self._spec | {"guard": {"stall_seconds": stall_seconds}}).id)

    def _job_ids(self) -> list[str]:
        return self.ids

    def _result(self, job_id: str) -> object:
        return self._losses(job_id), self._checkpoints(job_id)

    def _losses(self, job_id: str) -> dict[int, float]:
        """Each step's loss, however often it was taken."""
        client = self._rig.client
        job = stopped(client, client.job(job_id))
        assert (job.state, job.step) == ("succeeded", STEPS), job
        events = client.events(job.id)
        assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
        losses = sorted({(event["step"], event["loss"]) for event in events if event["type"] == "step"})
        assert [step for step, _ in losses] == list(range(1, STEPS + 1))
        return dict(losses)

    def _checkpoints(self, job_id: str) -> list[dict]:
        path = self._rig.data.parent / "result.h5"
        found = [bits(self._rig.client.download(job_id, name, path)) for name in ("latest", "best")]
        assert all(found)
        return found


class Sweeps(Jobs):
    """Its `ids` are those of sweeps, whose trials run one at a time."""

    def running(self) -> Job:
        client = self._rig.client

        def active_trial() -> Job | None:
            if (last := client.sweep(self.ids[-1])).stopped:
                self._submit(STALL_S)
            return next((job for job in map(client.job, _trial_jobs(last)) if not job.stopped), None)

        return until(active_trial)

    def _submit(self, stall_seconds: float) -> None:
        self.ids.append(self._rig.client.submit_sweep(self._spec | {"guard": {"stall_seconds": stall_seconds}}).id)

    def _job_ids(self) -> list[str]:
        return [job for one in self.ids for job in _trial_jobs(self._rig.client.sweep(one))]

    def _result(self, sweep_id: str) -> object:
        ended = self._rig.client.wait_for_sweep(sweep_id, timeout=PATIENCE_S)
        assert ended.state == "succeeded", ended
        rows = [row | {"job": self._losses(row["job"])} for row in ended.trials]
        return rows, ended.best["trial"], self._checkpoints(ended.best["job"])


def _trial_jobs(one: Sweep) -> list[str]:
    return [row["job"] for row in one.trials if row["job"]]
