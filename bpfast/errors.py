"""Errors that a user's input can cause. Each message gives the cause and the fix."""

from __future__ import annotations

import importlib
import shlex
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from numbers import Integral, Real
from types import ModuleType

from bpfast.text import join_truncated

# Set by the CLI, so that a message names `--learning-rate` instead of `learning_rate`.
is_command_line = ContextVar("is_command_line", default=False)
FLAG_NAMES = {"lam": "lambda"}


def format_option(name: str, value: object = None) -> str:
    """Spell the keyword `name`, with its `value` if given, as the current user would type it."""
    if not is_command_line.get():
        return name if value is None else f"{name}={value!r}"
    flag = FLAG_NAMES.get(name, name).replace("_", "-")
    if value is False:
        return f"--no-{flag}"
    if value is None or value is True:
        return f"--{flag}"
    return f"--{flag} {shlex.quote(str(value))}"


class InputError(ValueError):
    """The data, a file or an option cannot be used. The message names the cause."""


class EmptyDataError(InputError):
    """A file or a partition has no examples. Readers skip it if others have some."""


class AmbiguousInputError(InputError):
    """The input has several readings. `choices` maps each value of `option` to its meaning."""

    def __init__(self, reason: str, option: str, choices: Mapping) -> None:
        super().__init__(reason, option, choices)
        self.reason, self.option, self.choices = reason, option, choices

    @property
    def sentence(self) -> str:
        return self.reason if self.reason.endswith("?") else f"{self.reason}."

    def __str__(self) -> str:
        options = (format_option(self.option, value) for value in self.choices)
        return f"{self.sentence} Give one of: {join_truncated(options, 12)}"


class UnknownOptionError(InputError, TypeError):
    """A function was given a keyword that it does not have."""


class BaselineWarning(UserWarning):
    """On held-out data, a model is no better than a constant prediction."""


class DistributedDataError(InputError):
    """An operation needs the examples in this process, but they are on a cluster."""

    def __str__(self) -> str:
        return "this operation needs the data on one machine: call X.compute() first"


class DivergedError(InputError):
    """Training left the range of finite numbers."""

    @classmethod
    def from_non_finite_cost(cls) -> DivergedError:
        return cls(
            "the cost or its gradient is not finite. "
            "The data holds values too large to train on: scale it"
        )


def import_optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"this needs the package {error.name}. Install it, or bpfast's '{extra}' extra"
        ) from error


def require_choice(option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(
            f"unknown {format_option(option)} {value!r}: choose from {', '.join(choices)}"
        )


def require_count(option: str, value: object, minimum: int) -> None:
    if not isinstance(value, int | Integral) or int(value) < minimum:
        raise InputError(
            f"{format_option(option)} must be an integer of at least {minimum}, not {value!r}"
        )


def require_range(option: str, value: object, low: float, high: float, description: str) -> None:
    if not isinstance(value, float | Real) or not low <= float(value) <= high:
        raise InputError(f"{format_option(option)} must be {description}, not {value!r}")
