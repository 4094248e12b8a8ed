"""The one error that is the user's to mend."""


class InputError(Exception):
    """A mistake in a spec, a file or an argument. The message names the cause and the fix.

    The command line prints it without a traceback and exits with 2; the API answers 422.
    """
