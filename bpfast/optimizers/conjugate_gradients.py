"""Polak-Ribière conjugate gradients, with the course's line-search constants."""

from __future__ import annotations

from dataclasses import dataclass

from bpfast.optimizers.line_search_solver import LineSearchMethod
from bpfast.optimizers.search_state import (
    DIRECTION,
    GRADIENT,
    TRIAL,
    TRIAL_GRADIENT,
    SearchState,
    combine_rows,
    get_vectors,
)

MAX_STEP_GROWTH = 100.0


@dataclass(frozen=True)
class ConjugateGradients(LineSearchMethod):
    name = "cg"
    wolfe_constants = 0.01, 0.5

    @staticmethod
    def update_direction(search: SearchState, _: int) -> None:
        V, old, new = get_vectors(search), GRADIENT, TRIAL_GRADIENT
        numerator = combine_rows(V, TRIAL, 1.0, new, -1.0, old, new)
        beta = numerator / combine_rows(V, TRIAL, 1.0, old, 0.0, old, old)
        slope = combine_rows(V, DIRECTION, beta, DIRECTION, -1.0, new, new)
        growth = search.slope / slope  # assume the same first-order decrease as in the last step
        search.slope = slope
        search.step *= growth if growth < MAX_STEP_GROWTH else MAX_STEP_GROWTH
