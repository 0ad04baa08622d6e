"""These annotations are for fields that clients fill with placeholders, or with data of their own.

Front ends send their empty text boxes, and some SDKs a zero value for each field that is not set.
"""

from typing import Annotated, Any, TypeVar

from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator
from pydantic_core import PydanticUseDefault

T = TypeVar("T")


def _default_if_blank(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    return validate(value) if value else _default_if_invalid(value, validate)


def _default_if_invalid(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise PydanticUseDefault from None


# A "", [], {}, 0 or false that is not a valid T counts as absent. Any other fault is an error.
OrBlank = Annotated[T, WrapValidator(_default_if_blank)]
# Whatever is not a valid T counts as absent, since the client uses the key for something else.
OrForeign = Annotated[T, WrapValidator(_default_if_invalid)]
