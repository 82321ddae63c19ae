"""Matching of class labels and categories across the spellings that containers give them."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

UNKNOWN = -1  # The index of a label that matches none.
BOOLEAN_SPELLINGS = (("true", "yes", "1"), ("false", "no", "0"))


def cast_integral_labels(labels: np.ndarray) -> np.ndarray:
    """Cast floats to integers if all are whole, so that MATLAB's 3.0 is printed as 3."""
    if labels.dtype.kind == "f" and ((labels == labels.round()) & (abs(labels) < 2**53)).all():
        return labels.astype(np.int64)
    return labels


def format_labels(labels: np.ndarray) -> np.ndarray:
    return cast_integral_labels(labels).astype(str)


def normalize_name(text: str) -> str:
    """Return a key that ignores case, spacing, underscores and surrounding punctuation."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("_", " ")
    return " ".join(folded.strip(' ."').split())


def normalize_label(text: str) -> str:
    """Like `normalize_name`, and also equate 1 with 1.0 and 007 with 7, as spreadsheets do."""
    if re.fullmatch(r"[-+]?[0-9]{1,15}([.,][0-9]*)?", text.strip()):
        return f"{float(text.replace(',', '.')):.15g}"
    return normalize_name(text)


def match_strings(strings: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Return the index in `known` of each of `strings`, or UNKNOWN. An exact match is preferred."""
    exact = {text: index for index, text in enumerate(known)}
    if all(text in exact for text in strings):
        return np.array([exact[text] for text in strings], int)
    keys = [normalize_label(text) for text in known]
    key_counts = Counter(keys)
    normalized = {key: index for index, key in enumerate(keys) if key_counts[key] == 1}
    if all(any(key in spellings for spellings in BOOLEAN_SPELLINGS) for key in normalized):
        for spellings in BOOLEAN_SPELLINGS:
            if len(present := normalized.keys() & spellings) == 1:
                normalized |= dict.fromkeys(spellings, normalized[present.pop()])
    indices = (exact.get(text, normalized.get(normalize_label(text), UNKNOWN)) for text in strings)
    return np.fromiter(indices, int, len(strings))


def match_labels(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the index in `classes` of each label in `y`, or UNKNOWN."""
    is_text = y.dtype.kind == "U"
    if is_text == (classes.dtype.kind == "U"):
        order = np.argsort(classes)
        nearest = order[np.searchsorted(classes[order], y).clip(max=len(classes) - 1)]
        is_equal = classes[nearest] == y
        if not is_text or is_equal.all():
            return np.where(is_equal, nearest, UNKNOWN)
    labels, inverse = np.unique(y, return_inverse=True)
    return match_strings(format_labels(labels).tolist(), format_labels(classes).tolist())[inverse]
