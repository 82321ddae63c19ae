"""Column roles that some text formats declare above their data."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

ORANGE_TYPE_PATTERN = r"|[cdst]|continuous|discrete|string|text|time|basket|\S+( \S+)+"
ORANGE_FLAG_PATTERN = r"[cmiw]|class|meta|ignore|weight|\w+=\S*"


class DeclaredRoles(NamedTuple):
    targets: Sequence[int] = ()
    identifiers: Sequence[int] = ()


def parse_orange_roles(rows: Sequence[Sequence[str]]) -> DeclaredRoles | None:
    """Orange writes a row of names, a row of types, and a row of flags."""
    if len(rows) < 4 or len(rows[1]) != len(rows[0]) or len(rows[2]) > len(rows[0]):
        return None
    flags = [cell.split() for cell in rows[2]]
    has_types = all(re.fullmatch(ORANGE_TYPE_PATTERN, cell) for cell in rows[1])
    has_flags = all(re.fullmatch(ORANGE_FLAG_PATTERN, flag) for cell in flags for flag in cell)
    if not (has_types and has_flags and {"c", "d", "continuous", "discrete"} & set(rows[1])):
        return None
    if all(flags) and not any("class" in cell for cell in flags):  # They may be one-letter values.
        return None
    return DeclaredRoles(
        [column for column, cell in enumerate(flags) if {"class", "c"} & set(cell)],
        [column for column, cell in enumerate(flags) if {"meta", "m", "ignore", "i"} & set(cell)],
    )


def parse_output_count(preamble: Sequence[Sequence[str]], width: int) -> DeclaredRoles:
    """PROBEN1 counts its outputs, which are the last columns, in lines such as `real_out=2`."""
    pattern = r"(?i)[#% ]*(?:\w+_)?out(?:puts?)? ?[=:] ?(\d+) *"
    matches = (re.fullmatch(pattern, " ".join(row)) for row in preamble)
    count = sum(int(match[1]) for match in matches if match)
    return DeclaredRoles(range(width - count, width) if count < width else ())
