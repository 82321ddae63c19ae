"""How strongly a column's name suggests that it is the target."""

from __future__ import annotations

import re
from enum import IntEnum

from bpfast.arrays.labels import normalize_name


class NameRank(IntEnum):
    """From LIKELY up, the name alone selects the column."""

    NONE = 0
    HINT = 1
    POSSIBLE = 2
    LIKELY = 3
    CERTAIN = 4


AMOUNT_NAME_PATTERN = r"(price|\bvalue|salary|charges|\bmpg|medv)$"
_PATTERNS = {
    NameRank.CERTAIN: r"^(label|target)s?$",
    NameRank.LIKELY: r"^(outcome|output|response|digit|diagnosis|survived|churn)$",
    NameRank.POSSIBLE: r"^(class(es)?|y|species|variety|quality|result)$|\b(label|target)\b",
    NameRank.HINT: rf"{AMOUNT_NAME_PATTERN}|^(type|category|status)$"
    r"|\b(class|outcome|default(ed)?|fraud|churn(ed)?|attrition|exited|approved|purchased|bought"
    r"|clicked|converted|spam|disease|stroke|died|death|failure|passed|admit(ted)?|cancell?ed)\b",
}


def split_name(name: str) -> str:
    """Return the words of `name` in lower case, with one space between them."""
    return normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|[.-]", " ", name))


def rank_target_name(name: str) -> NameRank:
    words = split_name(name)
    matches = (rank for rank, pattern in _PATTERNS.items() if re.search(pattern, words))
    return next(matches, NameRank.NONE)
