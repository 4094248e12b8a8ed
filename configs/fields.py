"""What every part of a job spec is made of: a strict base model and the common value types."""

import difflib
import re
from collections.abc import Collection, Iterable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from fusefleet.system.text import encodable

_MAX_UNKNOWN_KEYS = 10  # the most that an error lists for one section


def suggest(word: object, known: Iterable[str]) -> str:
    """The end of a message about a word that is not one of the `known`."""
    known = list(known)
    return f"did you mean `{meant}`?" if (meant := _nearest(word, known)) else f"choose from {', '.join(known[:20])}"


def _nearest(word: object, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(str(word).lower(), list(known), n=1)), None)


class Section(BaseModel):
    """A mapping in a spec. It is immutable, and refuses keys that it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="wrap")
    @classmethod
    def _find_every_mistake(cls, given: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        """Adds what pydantic lacks: hints for unknown keys, and rules across keys even when some key is wrong."""
        if not isinstance(given, dict):
            return handler(given)
        known = {key: value for key, value in given.items() if key in cls.model_fields}
        unknown = [encodable(str(key)[:80]) for key in given if key not in known][:_MAX_UNKNOWN_KEYS]
        try:
            section, errors = handler(known), []
        except ValidationError as error:
            section, errors = None, error.errors()
        if not (errors or unknown):
            return section
        meant = {key for typo in unknown if (key := _nearest(typo, cls.model_fields))}
        errors = _without_follow_on_errors(errors, known, meant)
        wrong = {str(one["loc"][0]) for one in errors if one["loc"]} & known.keys()
        if wrong or unknown:
            errors += cls._broken_rules({key: known[key] for key in known if key not in wrong}, left_out=wrong | meant)
        found = [_detail(one["type"], one["msg"], one.get("ctx"), one["loc"], one["input"]) for one in errors]
        hints = [{"key": typo, "hint": suggest(typo, cls.model_fields)} for typo in unknown]
        found += [_detail("unknown_key", "unknown key; {hint}", hint, (), given) for hint in hints]
        raise ValidationError.from_exception_data(cls.__name__, found)

    @classmethod
    def _broken_rules(cls, keys: dict[str, Any], left_out: set[str]) -> list[ErrorDetails]:
        """The errors from rules across `keys`, except those that mention a key in `left_out`."""
        try:
            cls.model_validate(keys)
        except ValidationError as error:
            return [one for one in error.errors() if not (one["loc"] or left_out & set(re.findall(r"\w+", one["msg"])))]
        return []


def _without_follow_on_errors(
    errors: list[ErrorDetails], given: Collection[str], meant: Collection[str]
) -> list[ErrorDetails]:
    """Drops errors that only follow from another mistake, and that name a key which the text does not have.

    A misspelt key is also reported as missing, and a pool's bad kernel also as a bad stride, which defaults to it.
    """
    own = [(one["msg"], one["input"]) for one in errors if one["loc"] and one["loc"][0] in given]

    def is_follow_on(one: ErrorDetails) -> bool:
        if not one["loc"] or (key := one["loc"][0]) in given:
            return False
        return key in meant if one["type"] == "missing" else (one["msg"], one["input"]) in own

    return [one for one in errors if not is_follow_on(one)]


def _detail(kind: str, message: str, context: Any, place: tuple[int | str, ...], given: Any) -> InitErrorDetails:
    return {"type": PydanticCustomError(kind, message, context), "loc": place, "input": given}


def expect(description: str) -> WrapValidator:
    """One plain complaint for a union, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("expected", f"Input should be {description}") from None

    return WrapValidator(validate)


def _text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,)


def _named(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


def _for_both_axes(value: Any) -> Any:
    return (value, value) if isinstance(value, int) else value


NumberAsText = BeforeValidator(_text)
OneOrMore = BeforeValidator(_listed)
NameAlone = BeforeValidator(_named)  # `flip` stands for `{name: flip}`

# Strict, or pydantic would take `true` for 1 and "3" for 3.
Flag = Annotated[bool, Field(strict=True)]
Number = Annotated[float, Field(strict=True, ge=-1e30, le=1e30)]  # well inside float32
Positive = Annotated[float, Field(strict=True, gt=0, le=1e30)]
NonNegative = Annotated[float, Field(strict=True, ge=0, le=1e30)]
Fraction = Annotated[float, Field(strict=True, ge=0, le=1)]
BelowOne = Annotated[float, Field(strict=True, ge=0, lt=1)]
Count = Annotated[int, Field(strict=True, ge=1, lt=2**31)]
CountOrZero = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
CountOrAuto = Annotated[Count | Literal["auto"], expect("a whole number from 1, or `auto`")]
Text = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00-\x1f\x7f]*$"), NumberAsText]

Pixels = Annotated[int, Field(strict=True, ge=1, le=2**16)]
Margin = Annotated[int, Field(strict=True, ge=0, le=2**16)]
Size = Annotated[
    tuple[Pixels, Pixels],
    BeforeValidator(_for_both_axes, json_schema_input_type=Pixels | tuple[Pixels, Pixels]),
    expect("a whole number from 1 to 65536, or [height, width]"),
]
Margins = Annotated[
    tuple[Margin, Margin], BeforeValidator(_for_both_axes, json_schema_input_type=Margin | tuple[Margin, Margin])
]
# For images or volumes. One number becomes a pair, and for a volume a pair of equal numbers stands for all three axes.
_Sides = tuple[Pixels, Pixels] | tuple[Pixels, Pixels, Pixels]
_Borders = tuple[Margin, Margin] | tuple[Margin, Margin, Margin]
Sides = Annotated[
    _Sides,
    BeforeValidator(_for_both_axes, json_schema_input_type=Pixels | _Sides),
    expect("a whole number from 1 to 65536, [height, width] or [depth, height, width]"),
]
Borders = Annotated[
    _Borders,
    BeforeValidator(_for_both_axes, json_schema_input_type=Margin | _Borders),
    expect("a whole number from 0 to 65536, [height, width] or [depth, height, width]"),
]


def _not_a_url(path: str) -> str:
    if re.match(r"\w+://|hf:|job:", path):
        raise ValueError("only a local path will do; download it first")
    return path


LocalPath = Annotated[Text, AfterValidator(_not_a_url)]
