"""The one error that is the user's to mend."""


class InputError(Exception):
    """A mistake in a spec, a file or an argument. The message names the cause and the fix.

    The command line prints it without a traceback and exits with 2; the API answers 422.
    """

    def __init__(self, message: str) -> None:
        # A message quotes its input, which can hold half a surrogate pair: no terminal or reply could carry that.
        super().__init__(message.encode(errors="replace").decode())
