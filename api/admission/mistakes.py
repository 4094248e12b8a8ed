"""A refusal of a spec names all of its mistakes, and not only the one that the checks met first."""

from collections.abc import Callable

from fusefleet.configs.document import parse_document
from fusefleet.configs.errors import FlawedTextError, InputError
from fusefleet.configs.mistakes import find_mistakes


def mistakes_in(text: bytes, check_path: Callable[[str, str], None], *known: InputError) -> InputError | None:
    """Finds a spec's mistakes without opening its data, so it is quick enough to call while somebody types."""
    try:
        document = parse_document(text)
    except FlawedTextError as error:
        document, known = error.document, (error,)
    except InputError as error:
        return error
    return find_mistakes(document, check_path, *known)
