"""Detection of rows far outside the training data, where a prediction is an extrapolation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bpfast.arrays.samples import Bounds
from bpfast.diagnostics import Diagnostics

MARGIN = 0.25  # The tolerated distance beyond either end, as a fraction of a feature's range.
BLOCK_ITEMS = 2**16
MAX_NAMED_ROWS = 9
NOTE = "Found {n} row{s} far outside the training data, where a prediction extrapolates: {some}."


class RangeChecker:
    def __init__(self, ranges: Bounds, feature_names: Sequence[str]) -> None:
        span = ranges.high - ranges.low
        margin = np.where(span > 0, MARGIN * span, np.inf)  # A constant feature has no effect.
        self.ranges, self.feature_names = ranges, feature_names
        self.low, self.high = ranges.low - margin, ranges.high + margin
        self.block_rows = max(1, BLOCK_ITEMS // len(span))

    def check_rows(self, X: np.ndarray, row_names: np.ndarray | None, noun: str) -> Diagnostics:
        """A note calls a row `noun`, followed by its entry in `row_names` or else by its index."""
        diagnostics, low, high = Diagnostics(), self.low[None], self.high[None]
        if len(X) > self.block_rows:  # Broadcasting over short rows is many times slower.
            low, high = low.repeat(self.block_rows, axis=0), high.repeat(self.block_rows, axis=0)
        for start in range(0, len(X), self.block_rows):
            block = X[start : start + self.block_rows]
            is_outside = (block < low[: len(block)]) | (block > high[: len(block)])
            if not np.count_nonzero(is_outside):
                continue
            rows, subjects = np.flatnonzero(is_outside.any(axis=1)), []
            for row in rows[:MAX_NAMED_ROWS]:
                feature = is_outside[row].argmax()
                name = start + row if row_names is None else row_names[start + row]
                value = f"{self.feature_names[feature]} is {block[row, feature]:.4g}"
                seen = f"{self.ranges.low[feature]:.4g} to {self.ranges.high[feature]:.4g}"
                subjects.append(f"{noun} {name} ({value}; training had {seen})")
            diagnostics.add(NOTE, subjects, len(rows))
        return diagnostics
