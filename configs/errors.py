"""`InputError`, the exception for mistakes in a user's input."""

from collections.abc import Sequence
from dataclasses import dataclass

from fusefleet.system.text import encodable

MAX_MISTAKES = 50  # the most that one error lists


@dataclass(frozen=True, kw_only=True)
class Mistake:
    """One of an error's complaints, and its place in a spec."""

    path: str = ""  # such as `model.layers[2].kernel`; empty for the spec as a whole
    line: int | None = None  # from 1
    message: str
    code: str = "invalid"  # or `unreachable_path`: no such file, or none that the coordinator may read


class InputError(Exception):
    """A mistake in a spec, a file or an argument. The message names the cause and the fix.

    The command line prints it without a traceback and exits with 2; the API answers 422.
    """

    def __init__(self, message: str, mistakes: Sequence[Mistake] = ()) -> None:
        super().__init__(encodable(message))
        self.mistakes = tuple(mistakes)


class FlawedTextError(InputError):
    """The text has a flaw, but its meaning is clear. `document` holds that, to be checked for more mistakes."""

    def __init__(self, message: str, mistakes: Sequence[Mistake] = (), document: object = None) -> None:
        super().__init__(message, mistakes)
        self.document = document


def joined(errors: Sequence[InputError]) -> InputError:
    """Merges the errors into one, without duplicates."""
    distinct = list({str(error): error for error in errors}.values())
    mistakes = [mistake for error in distinct for mistake in error.mistakes or [Mistake(message=str(error))]]
    return InputError("\n".join(map(str, distinct)), mistakes)


def some(names: Sequence[str], most: int = 5) -> str:
    """The first few names, for a message: `a, b, c and 7 more`."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
