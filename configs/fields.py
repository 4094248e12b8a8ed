"""What every part of a job spec is made of: a strict base model and the common value types."""

import difflib
import re
from collections.abc import Iterable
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
from pydantic_core import PydanticCustomError


def suggest(word: object, known: Iterable[str]) -> str:
    """The end of a message about a word that is not one of the `known`."""
    known = list(known)
    nearest = difflib.get_close_matches(str(word).lower(), known, n=1)
    return f"did you mean `{nearest[0]}`?" if nearest else f"choose from {', '.join(known[:20])}"


class Section(BaseModel):
    """A mapping in a spec. It is immutable, and refuses keys that it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                context = {
                    "key": str(key)[:80].encode(errors="replace").decode(),
                    "hint": suggest(key, cls.model_fields),
                }
                raise PydanticCustomError("unknown_key", "unknown key; {hint}", context)
        return given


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
    tuple[Margin, Margin],
    BeforeValidator(_for_both_axes, json_schema_input_type=Margin | tuple[Margin, Margin]),
    expect("a whole number from 0 to 65536, or [height, width]"),
]


def _not_a_url(path: str) -> str:
    if re.match(r"\w+://|hf:|job:", path):
        raise ValueError("only a local path will do; download it first")
    return path


LocalPath = Annotated[Text, AfterValidator(_not_a_url)]
