import pytest

from fusefleet.configs.sections.train import TrainSpec
from fusefleet.trainer.schedule import learning_rate


def rates(schedule, total):
    train = TrainSpec.model_validate({"optimizer": {"lr": 1.0}, "schedule": schedule})
    return [learning_rate(train, step, total) for step in range(1, total + 1)]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1]),
        ({"name": "multistep", "milestones": [1, 3], "gamma": 0.5}, [1, 0.5, 0.5, 0.25, 0.25]),
        ({"name": "step", "step_size": 2, "gamma": 0.5, "warmup_steps": 2}, [0.5, 1, 0.5, 0.5, 0.25]),
        ({"name": "poly", "power": 2, "warmup_steps": 1, "min_lr": 0.2}, [1, 1, 0.65, 0.4, 0.25]),
        ({"name": "inv", "gamma": 1, "power": 2}, [1, 1 / 4, 1 / 9, 1 / 16, 1 / 25]),
        ({"name": "cosine", "warmup_steps": 2, "min_lr": 0.2}, [0.5, 1, 1, 0.8, 0.4]),
        ({"name": "one_cycle", "warmup_steps": 3}, [0.04, 0.52, 1, 0.500002, 4e-6]),
    ],
)
def test_known_values(schedule, expected):
    assert rates(schedule, 5) == pytest.approx(expected)


def test_an_automatic_warm_up_is_a_twentieth_of_the_run():
    assert rates({"name": "cosine", "warmup_steps": "auto"}, 200).index(1.0) + 1 == 10


@pytest.mark.parametrize("name", ["constant", "poly", "inv", "cosine", "one_cycle"])
@pytest.mark.parametrize("warmup", [0, 1, 3, 100, "auto"])
def test_very_short_runs_still_learn(name, warmup):
    for total in range(1, 6):
        assert all(0 < rate <= 1 for rate in rates({"name": name, "warmup_steps": warmup}, total))


@pytest.mark.peer
@pytest.mark.parametrize(
    ("schedule", "make"),
    [
        ({"name": "multistep", "milestones": [5, 20]}, lambda lr, sgd: lr.MultiStepLR(sgd, [5, 20])),
        ({"name": "step", "step_size": 7, "gamma": 0.5}, lambda lr, sgd: lr.StepLR(sgd, 7, 0.5)),
        ({"name": "poly", "power": 0.9}, lambda lr, sgd: lr.PolynomialLR(sgd, 47, 0.9)),
        ({"name": "cosine", "min_lr": 0.01}, lambda lr, sgd: lr.CosineAnnealingLR(sgd, 47, 0.01)),
        ({"name": "one_cycle"}, lambda lr, sgd: lr.OneCycleLR(sgd, 1.0, 47, cycle_momentum=False)),
        (
            {"name": "cosine", "warmup_steps": 5},
            lambda lr, sgd: lr.SequentialLR(sgd, [lr.LinearLR(sgd, 1 / 5, 1, 4), lr.CosineAnnealingLR(sgd, 42)], [5]),
        ),
    ],
)
def test_rates_are_pytorchs(schedule, make):
    import torch

    sgd = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = make(torch.optim.lr_scheduler, sgd)
    for rate in rates(schedule, 47):
        assert rate == pytest.approx(scheduler.get_last_lr()[0], rel=1e-9)
        sgd.step()
        scheduler.step()
