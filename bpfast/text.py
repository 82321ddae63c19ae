"""Escaping and formatting of user-supplied text for terminals, CSV files and plots."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import islice

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA = re.compile(r"\s*(?:[=@]|[-+](?![\d.]*(?:[eE][-+]?\d+)?$))")


def escape_control_characters(value: object) -> str:
    """Return `str(value)` with control characters as escape sequences, such as `\\x1b`."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))


def escape_formula(value: object) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    text = escape_control_characters(value)
    return f"'{text}" if _FORMULA.match(text) else text


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def join_truncated(names: Iterable[object], max_count: int = 8) -> str:
    """Join the first `max_count` names with commas, and append "..." if there are more."""
    first = list(islice(names, max_count + 1))
    return ", ".join(map(str, first[:max_count])) + (", ..." if len(first) > max_count else "")
