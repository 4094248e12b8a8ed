"""The `sweep` section, and the specs of the trials that it stands for."""

import copy
import itertools
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from fusefleet.configs.document import explain
from fusefleet.configs.errors import InputError, Mistake
from fusefleet.configs.fields import Count, Number, Section
from fusefleet.configs.overrides import KEY, apply_changes
from fusefleet.configs.spec import JobSpec, validate_spec
from fusefleet.configs.tasks import SCORES

FOLD = "data.split.fold"
MAX_TRIALS = 1000  # in a sweep, counting each fold
_MAX_PROBES = 50  # combinations of values that are tried in search of a valid spec

Values = Annotated[tuple[Any, ...], Field(min_length=1, max_length=MAX_TRIALS)]
Whole = Annotated[int, Field(strict=True, gt=-(2**53), lt=2**53)]


class Distribution(Section):
    uniform: tuple[Number, Number] | None = None
    log_uniform: tuple[Number, Number] | None = None
    int: tuple[Whole, Whole] | None = None
    choice: Values | None = None
    grid: Values | None = None

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("give one of `uniform`, `log_uniform`, `int`, `choice` and `grid`")
        if (bounds := self.uniform or self.log_uniform or self.int) and bounds[0] >= bounds[1]:
            raise ValueError("give the smaller bound first")
        if self.log_uniform and self.log_uniform[0] <= 0:
            raise ValueError("`log_uniform` needs bounds above 0")
        if self.grid and any(value in self.grid[:place] for place, value in enumerate(self.grid)):
            raise ValueError("`grid` may have each value only once")
        return self

    @property
    def examples(self) -> tuple[Any, ...]:
        if bounds := self.uniform or self.log_uniform:
            return bounds[0], sum(bounds) / 2, bounds[1]
        return self.int or self.choice or self.grid or ()


def _key(key: str) -> str:
    if not KEY.fullmatch(key) or key.startswith("sweep"):
        raise ValueError("this should be a key of the spec, such as train.optimizer.lr")
    if key in ("checkpoint", "checkpoint.best_by"):
        raise ValueError("all trials are ranked by `sweep.metric`")
    return key


class SweepSpec(Section):
    parameters: Annotated[dict[Annotated[str, AfterValidator(_key)], Distribution], Field(min_length=1, max_length=50)]
    trials: Count | None = None  # for each point of the grids
    parallel: Annotated[Count, Field(le=MAX_TRIALS)] | None = None
    sampler: Literal["tpe", "random"] = "tpe"
    stopping: Literal["asha", "none"] | None = None  # None: `asha`, unless there are only grids
    metric: Literal["loss", *SCORES] | None = None  # type: ignore[valid-type]

    @model_validator(mode="after")
    def _is_finite(self) -> Self:
        if FOLD in self.parameters and not self.parameters[FOLD].grid:
            raise ValueError(f"`{FOLD}` must be a `grid`, so that every setting is judged on the same folds")
        if self.sampled and self.trials is None:
            raise ValueError(f"`trials` is needed, to say how often `{next(iter(self.sampled))}` is sampled")
        if self.total_trials > MAX_TRIALS:
            raise ValueError(f"this makes {self.total_trials:,} trials, and the limit is {MAX_TRIALS:,}")
        return self

    @property
    def sampled(self) -> dict[str, Distribution]:
        return {key: one for key, one in self.parameters.items() if not one.grid}

    @property
    def grids(self) -> dict[str, tuple[Any, ...]]:
        """The grid parameters, except the grid of folds, which only repeats each setting."""
        return {key: one.grid for key, one in self.parameters.items() if one.grid and key != FOLD}

    @property
    def folds(self) -> tuple[Any, ...]:
        return self.parameters[FOLD].grid or () if FOLD in self.parameters else ()

    @property
    def total_settings(self) -> int:
        return math.prod(map(len, self.grids.values())) * ((self.trials or 1) if self.sampled else 1)

    @property
    def total_trials(self) -> int:
        return self.total_settings * max(len(self.folds), 1)

    @property
    def stops_early(self) -> bool:
        return self.stopping == "asha" if self.stopping else bool(self.sampled)


class _WithSweep(Section):
    sweep: SweepSpec


def split_sweep(document: Any) -> tuple[dict[str, Any], SweepSpec]:
    """The job's spec, not yet checked, and the search."""
    if not isinstance(document, dict) or "sweep" not in document:
        raise InputError("sweep: this section is required; it names the `parameters` to search")
    try:
        search = _WithSweep.model_validate({"sweep": document["sweep"]}).sweep
    except ValidationError as error:
        raise explain(error, document) from None
    return {key: value for key, value in document.items() if key != "sweep"}, search


def trial_spec(base: Mapping[str, Any], search: SweepSpec, values: Mapping[str, Any]) -> JobSpec:
    changes = {"checkpoint.best_by": search.metric} if search.metric else {}
    document, is_folded = copy.deepcopy(dict(base)), FOLD in values
    apply_changes(document, [*changes.items(), *copy.deepcopy(dict(values)).items()], "sweep.parameters.")
    if is_folded:
        document["data"]["split"].setdefault("folds", max(len(search.folds), 2))
    spec = validate_spec(document)
    if search.stops_early and spec.train.time_budget:
        raise InputError(
            "sweep.stopping: `asha` compares trials at equal shares of their steps, which a time budget hides"
        )
    # A rollback lowers the learning rate, and the score would then be that of another setting.
    is_search = search.parameters.keys() != {FOLD}
    return spec.model_copy(update={"guard": spec.guard.model_copy(update={"max_rollbacks": 0})}) if is_search else spec


def valid_trials(base: Mapping[str, Any], search: SweepSpec) -> list[JobSpec]:
    """The specs of some sample trials. Raises an InputError naming the key if none is valid, or a fold is invalid."""
    examples = {key: one.examples for key, one in search.parameters.items()}
    in_step = zip(*(itertools.cycle(values) for values in examples.values()), strict=False)
    first = itertools.islice(in_step, min(max(map(len, examples.values())), _MAX_PROBES))
    specs, errors = [], []
    for combination in [*first, *itertools.islice(itertools.product(*examples.values()), _MAX_PROBES)]:
        try:
            specs.append(trial_spec(base, search, values := dict(zip(examples, combination, strict=True))))
            valid = values
        except InputError as error:
            errors.append(error)
    if not specs:
        raise _at_parameters(errors[0], search)
    try:
        for fold in search.folds:
            trial_spec(base, search, valid | {FOLD: fold})
    except InputError as error:
        raise _at_parameters(error, search) from None
    return specs


def _at_parameters(error: InputError, search: SweepSpec) -> InputError:
    """Moves each mistake that lies in or around a searched key to that key's entry in `sweep.parameters`."""
    mistakes = []
    for mistake in error.mistakes:
        own = f"{mistake.path}."
        keys = [key for key in search.parameters if f"{key}.".startswith(own) or own.startswith(f"{key}.")]
        mistakes.append(Mistake(path=f"sweep.parameters.{keys[0]}", message=mistake.message) if keys else mistake)
    return (
        InputError("\n".join(f"{one.path or 'the spec'}: {one.message}" for one in mistakes), mistakes)
        if mistakes
        else error
    )
