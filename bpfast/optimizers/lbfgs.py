"""Limited-memory BFGS (Nocedal and Wright, algorithm 7.4), in centred variables."""

from __future__ import annotations

from dataclasses import dataclass

from bpfast.kernels.tiled.memory import advance_pointer, get_row_pointer
from bpfast.optimizers.line_search_solver import LineSearchMethod
from bpfast.optimizers.search_state import (
    DIRECTION,
    GRADIENT,
    SHARED_ROW_COUNT,
    TRIAL_GRADIENT,
    SearchState,
    combine_rows,
    get_vectors,
)

HISTORY_SIZE = 10  # correction pairs, in a ring buffer
# The first rows of V that hold the pairs' steps (s) and gradient differences (y).
S, Y = SHARED_ROW_COUNT, SHARED_ROW_COUNT + HISTORY_SIZE


@dataclass(frozen=True)
class LBFGS(LineSearchMethod):
    name = "lbfgs"
    wolfe_constants = 1e-4, 0.9
    extra_row_count = 2 * HISTORY_SIZE
    uses_centring = True

    @staticmethod
    def update_direction(search: SearchState, _: int) -> None:
        if search.trial_slope <= search.slope:  # no positive curvature: restart
            search.slope = 0.0
            return
        V, newest = get_vectors(search), search.iterations_since_restart - 1
        # s'y per pair, in the scalars after the last row
        curvatures = get_row_pointer(V, search.row_count)
        alphas, slot = advance_pointer(curvatures, HISTORY_SIZE), newest % HISTORY_SIZE
        oldest = newest - HISTORY_SIZE + 1 if newest >= HISTORY_SIZE else 0
        y_squared = combine_rows(V, Y + slot, 1.0, TRIAL_GRADIENT, -1.0, GRADIENT, Y + slot)
        curvatures[slot] = combine_rows(
            V, S + slot, search.step, DIRECTION, 0.0, DIRECTION, Y + slot
        )
        scale = curvatures[slot] / y_squared

        # Two-loop recursion. Each pass also computes the dot product that the next one needs.
        dot_product = combine_rows(
            V, DIRECTION, -1.0, TRIAL_GRADIENT, 0.0, TRIAL_GRADIENT, S + slot
        )
        for pair in range(newest, oldest - 1, -1):
            slot = pair % HISTORY_SIZE
            alphas[slot] = dot_product / curvatures[slot]
            if pair == oldest:
                factor, dot_row = scale, Y + slot
            else:
                factor, dot_row = 1.0, S + (pair - 1) % HISTORY_SIZE
            dot_product = combine_rows(
                V, DIRECTION, factor, DIRECTION, -factor * alphas[slot], Y + slot, dot_row
            )
        for pair in range(oldest, newest + 1):
            slot = pair % HISTORY_SIZE
            dot_row = Y + (pair + 1) % HISTORY_SIZE if pair < newest else TRIAL_GRADIENT
            coefficient = alphas[slot] - dot_product / curvatures[slot]
            dot_product = combine_rows(V, DIRECTION, 1.0, DIRECTION, coefficient, S + slot, dot_row)
        search.slope, search.step = dot_product, 1.0
