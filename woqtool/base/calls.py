"""The decorator of public functions, which reports a wrong argument by name and silences lm-eval's warnings."""

import functools
import inspect
import logging
import typing
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from woqtool.base.errors import InputError, WoqError, nearest

P = ParamSpec("P")
R = TypeVar("R")

LM_EVAL_LOGGER = logging.getLogger("lm_eval")


class ArgumentError(InputError, TypeError):
    """A call with a wrong keyword, or with a value of the wrong type."""


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Decorates a public function, so that a wrong keyword or type raises an ArgumentError that names it."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
            require_keywords(function.__qualname__, kwargs, signature.parameters)
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise ArgumentError(f"{function.__qualname__}: {error}. Its options are given by keyword.") from None
        # lm-eval's warnings are hidden, unless the calling program has set a level for them.
        if is_unset := LM_EVAL_LOGGER.level == logging.NOTSET:
            LM_EVAL_LOGGER.setLevel(logging.ERROR)
        try:
            return function(*args, **kwargs)
        except WoqError:
            raise
        except (TypeError, AttributeError) as error:
            # Types are validated only after a failure, so that an argument that works is never refused.
            if wrong := _wrong_type(function, arguments):
                raise ArgumentError(wrong) from error
            raise
        finally:
            if is_unset:
                LM_EVAL_LOGGER.setLevel(logging.NOTSET)

    return call


def require_keywords(function: str, given: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for name in given:
        if name not in known:
            others = [other for other in known if other != "self"]
            raise ArgumentError(f"{function} has no option {name!r}. The nearest are {nearest(name, others)}.")


def _wrong_type(function: Callable[..., Any], arguments: Mapping[str, Any]) -> str | None:
    import pydantic

    hints = typing.get_type_hints(function)
    for name in arguments.keys() & hints.keys():
        try:
            pydantic.TypeAdapter(hints[name]).validate_python(arguments[name], strict=True)
        except pydantic.ValidationError:
            wanted = inspect.formatannotation(hints[name]).replace("collections.abc.", "").replace("pathlib.", "")
            return f"{name} of {function.__qualname__} must be {wanted}, and is a {type(arguments[name]).__name__}."
    return None
