"""The one error that is the user's to mend."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Mistake:
    """One of an error's complaints, and its place in a spec."""

    path: str = ""  # such as `model.layers[2].kernel`; empty for the spec as a whole
    line: int | None = None  # from 1
    message: str


class InputError(Exception):
    """A mistake in a spec, a file or an argument. The message names the cause and the fix.

    The command line prints it without a traceback and exits with 2; the API answers 422.
    """

    def __init__(self, message: str, mistakes: Sequence[Mistake] = ()) -> None:
        super().__init__(encodable(message))
        self.mistakes = tuple(mistakes)


def encodable(text: str) -> str:
    """A message quotes its input, which can hold half a surrogate pair: no terminal or reply could carry that."""
    return text.encode(errors="replace").decode()


def some(names: Sequence[str], most: int = 5) -> str:
    """The start of a list, for a message."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
