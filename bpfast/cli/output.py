"""Printing. Results go to standard output, and messages to standard error."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence

import click

from bpfast import progress
from bpfast.text import escape_control_characters

FIELD_WIDTH = 17


def print_stdout(text: str = "") -> None:
    with progress.pause_progress():
        click.echo(text)


def print_stderr(message: str) -> None:
    with progress.pause_progress():
        click.echo(escape_control_characters(message), err=True)


def print_fields(fields: Mapping[str, object]) -> None:
    """Print a line for each field whose value is not None."""
    for name, value in fields.items():
        if value is not None:
            print_stdout(f"{name:<{FIELD_WIDTH}} {escape_control_characters(value)}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [[escape_control_characters(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print_stdout("\n".join("  ".join(map(str.rjust, row, widths)) for row in cells))


def format_short(value: object) -> str:
    """Round a float to four significant digits, without an exponent where one is avoidable."""
    if isinstance(value, list):
        return ",".join(map(format_short, value))
    return f"{float(f'{value:.4g}'):.12g}" if isinstance(value, float) else str(value)


def print_json(result: dict) -> None:
    def convert_object(value: object) -> object:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    print_stdout(json.dumps(_replace_non_finite(result), default=convert_object))


def _replace_non_finite(value: object) -> object:
    """JSON has no NaN. Long lists of numbers are not visited, since they are always finite."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
