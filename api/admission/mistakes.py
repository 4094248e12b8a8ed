"""A refusal of a spec names all of its mistakes, and not only the one that the checks met first."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fusefleet.api.admission.roots import find_path
from fusefleet.configs.document import parse_document
from fusefleet.configs.errors import FlawedTextError, InputError
from fusefleet.configs.mistakes import find_mistakes


def mistakes_in(text: bytes, roots: Sequence[Path], *known: InputError) -> InputError | None:
    """It opens no data, and so is quick enough to call while somebody types."""
    try:
        document = parse_document(text)
    except FlawedTextError as error:
        document, known = error.document, (error,)
    except InputError as error:
        return error
    return find_mistakes(document, partial(find_path, roots=roots), *known)
