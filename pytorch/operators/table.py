"""The table from ATen's operators to the functions that add their nodes to the graph."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fusefleet.configs.graph import PerAxis

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, tuple[Callable[..., Any], frozenset[str]]] = {}  # by operator: its rule, and the rule's parameters


def converts(*operators: str) -> Callable[[Rule], Rule]:
    """Registers a rule for these operators, and for their in-place forms.

    A rule takes the builder, and then whichever of the operator's arguments it names. `x` is the first, `result` is
    what PyTorch computed, and `again(x)` calls the operator with another first argument. It returns the result's value.
    """

    def enter(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, (rule, frozenset(inspect.signature(rule).parameters))))
        return rule

    return enter


def per_axis(given: int | Sequence[int], axes: int) -> PerAxis:
    """As in PyTorch, one number stands for every axis, even in a list."""
    numbers = (given,) if isinstance(given, int) else tuple(given)
    return numbers * axes if len(numbers) == 1 else numbers
