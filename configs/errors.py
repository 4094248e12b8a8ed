"""The one error that is the user's to mend."""

from collections.abc import Sequence


class InputError(Exception):
    """A mistake in a spec, a file or an argument. The message names the cause and the fix.

    The command line prints it without a traceback and exits with 2; the API answers 422.
    """

    def __init__(self, message: str) -> None:
        # A message quotes its input, which can hold half a surrogate pair: no terminal or reply could carry that.
        super().__init__(message.encode(errors="replace").decode())


def some(names: Sequence[str], most: int = 5) -> str:
    """The start of a list, for a message."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
