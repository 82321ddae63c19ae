"""Repeated line searches for the strong Wolfe conditions (Nocedal and Wright, 3.5 and 3.6).

The search uses reverse communication, so the objective may be in Python, compiled or on a cluster.
It writes weights to the row THETA. The caller sets `trial_cost` and THETA_GRADIENT, and calls
`advance_search` again.
"""

from __future__ import annotations

import math

import numpy as np

from bpfast.kernels.compiling import jit_helper
from bpfast.kernels.tiled.memory import as_pointer, call_function, get_row_pointer, to_address
from bpfast.optimizers.centring import shift_biases
from bpfast.optimizers.search_state import (
    DIRECTION,
    GRADIENT,
    LOW_GRADIENT,
    POINT,
    THETA,
    THETA_GRADIENT,
    TRIAL,
    TRIAL_GRADIENT,
    SearchState,
    combine_rows,
    get_vectors,
)
from bpfast.optimizers.stopping import CONVERGED, STALLED

MAX_TRIALS = 25
# Step multipliers before a minimum is bracketed. The default applies if the cubic has none ahead.
MIN_STEP_GROWTH, DEFAULT_STEP_GROWTH, MAX_STEP_GROWTH = 1.1, 4.0, 10.0
BRACKET_MARGIN = 0.1  # the fraction of the bracket that a new step must leave at either end
EPSILON = 2.0**-52
NOT_FINITE = -1  # a stop code: the cost or gradient at the initial weights is not finite
ADVANCE, CENTRE_TRIAL, UNCENTRE_TRIAL = range(3)


def advance_search(search: SearchState, request: int) -> None:
    """For ADVANCE, consume an evaluation and write the next trial. Otherwise (un)centre TRIAL."""
    V = get_vectors(search)
    if request != ADVANCE:
        shift_biases(
            search,
            get_row_pointer(V, TRIAL),
            1.0 if request == CENTRE_TRIAL else -1.0,
            is_gradient=np.False_,
        )
        return
    _convert_row(search, V, TRIAL_GRADIENT, THETA_GRADIENT)
    shift_biases(search, get_row_pointer(V, TRIAL_GRADIENT), -1.0, is_gradient=np.True_)
    search.evaluation_count += 1
    search.trial_count += 1
    search.trial_slope = combine_rows(
        V, TRIAL_GRADIENT, 1.0, TRIAL_GRADIENT, 0.0, DIRECTION, DIRECTION
    )
    if search.evaluation_count == 1:
        _accept_step(search, V)
        if not abs(search.cost + search.slope) < math.inf:
            search.stop_code = NOT_FINITE
    elif _evaluate_trial(search, V):
        _accept_step(search, V)
    elif search.trial_count == MAX_TRIALS:
        _handle_search_failure(search, V)
    combine_rows(V, TRIAL, 1.0, POINT, search.step, DIRECTION, TRIAL)
    shift_biases(search, get_row_pointer(V, TRIAL), -1.0, is_gradient=np.False_)
    _convert_row(search, V, THETA, TRIAL)


@jit_helper
def _convert_row(search: SearchState, V: np.ndarray, destination: int, source: int) -> None:
    """Copy the row `source` to `destination`, converting to or from the objective's dtype."""
    float64_row, objective_row = (
        (source, destination) if destination == THETA else (destination, source)
    )
    doubles, singles = (
        get_row_pointer(V, float64_row),
        as_pointer(to_address(get_row_pointer(V, objective_row)), np.float32),
    )
    if not search.is_float32:
        for n in range(search.weight_count):
            get_row_pointer(V, destination)[n] = get_row_pointer(V, source)[n]
    elif destination == THETA:
        for n in range(search.weight_count):
            singles[n] = doubles[n]
    else:
        for n in range(search.weight_count):
            doubles[n] = singles[n]


@jit_helper
def _evaluate_trial(search: SearchState, V: np.ndarray) -> bool:
    """Return whether the trial satisfies the strong Wolfe conditions, or else set the next step."""
    step, cost, slope = search.step, search.trial_cost, search.trial_slope
    previous_low = search.low_step, search.low_cost, search.low_slope
    has_sufficient_decrease = cost <= search.cost + search.sufficient_decrease * step * search.slope
    if not (has_sufficient_decrease and cost < search.low_cost and abs(slope) < math.inf):
        search.high_step, search.high_cost, search.high_slope = step, cost, slope
        search.is_bracketed = 1
    elif abs(slope) <= -search.curvature * search.slope:
        return True
    else:
        if slope * (search.high_step - step if search.is_bracketed else 1.0) >= 0:
            search.high_step, search.high_cost, search.high_slope = previous_low
            search.is_bracketed = 1
        search.low_step, search.low_cost, search.low_slope = step, cost, slope
        combine_rows(V, LOW_GRADIENT, 1.0, TRIAL_GRADIENT, 0.0, TRIAL_GRADIENT, LOW_GRADIENT)

    current_low = search.low_step, search.low_cost, search.low_slope
    if search.is_bracketed:
        width = search.high_step - search.low_step
        if abs(width * search.slope) <= EPSILON * abs(search.cost):
            search.trial_count = MAX_TRIALS  # the bracket is below the cost's precision: stop
        minimum_step = _minimize_cubic(
            current_low, (search.high_step, search.high_cost, search.high_slope)
        )
        fraction = (minimum_step - search.low_step) / width
        if fraction > 1 - BRACKET_MARGIN:
            fraction = 1 - BRACKET_MARGIN
        elif not fraction > BRACKET_MARGIN:  # also for NaN
            fraction = BRACKET_MARGIN
        search.step = search.low_step + width * fraction
    else:
        growth = _minimize_cubic(previous_low, current_low) / step
        if growth > MAX_STEP_GROWTH:
            growth = MAX_STEP_GROWTH
        elif not growth > 1:  # also for NaN
            growth = DEFAULT_STEP_GROWTH
        elif growth < MIN_STEP_GROWTH:
            growth = MIN_STEP_GROWTH
        search.step = step * growth
    return False


@jit_helper
def _minimize_cubic(a: tuple[float, float, float], b: tuple[float, float, float]) -> float:
    """Return the minimiser of the cubic through two `(step, cost, slope)` points, or NaN."""
    (a_step, a_cost, a_slope), (b_step, b_cost, b_slope) = a, b
    d1 = a_slope + b_slope - 3 * (a_cost - b_cost) / (a_step - b_step)
    d2 = math.copysign(math.sqrt(d1 * d1 - a_slope * b_slope), b_step - a_step)
    return b_step - (b_step - a_step) * (b_slope + d2 - d1) / (b_slope - a_slope + 2 * d2)


@jit_helper
def _handle_search_failure(search: SearchState, V: np.ndarray) -> None:
    """Accept the lowest-cost step if there is one, else restart, or stop if just restarted."""
    if search.low_step > 0:
        search.step, search.trial_cost = search.low_step, search.low_cost
        search.trial_slope = search.low_slope
        combine_rows(V, TRIAL_GRADIENT, 1.0, LOW_GRADIENT, 0.0, LOW_GRADIENT, LOW_GRADIENT)
        _accept_step(search, V)
    elif search.iterations_since_restart:
        search.slope = 0.0
        _start_line_search(search, V)
    else:
        search.stop_code = STALLED


@jit_helper
def _accept_step(search: SearchState, V: np.ndarray) -> None:
    """End an iteration at the trial point, and let the method choose the next direction."""
    if search.evaluation_count > 1:
        combine_rows(V, POINT, 1.0, POINT, search.step, DIRECTION, POINT)
        search.iterations += 1
        search.iterations_since_restart += 1
        call_function(search.direction_function, (search, 0))
    search.cost = search.trial_cost
    combine_rows(V, GRADIENT, 1.0, TRIAL_GRADIENT, 0.0, TRIAL_GRADIENT, GRADIENT)
    _start_line_search(search, V)


@jit_helper
def _start_line_search(search: SearchState, V: np.ndarray) -> None:
    if not -math.inf < search.slope < 0:  # restart with steepest descent
        search.slope = combine_rows(V, DIRECTION, -1.0, GRADIENT, 0.0, GRADIENT, GRADIENT)
        search.step = 1 / math.sqrt(-search.slope) if search.slope < -1 else 1.0
        search.iterations_since_restart = 0
    search.low_step, search.low_cost, search.low_slope = 0.0, search.cost, search.slope
    search.trial_count = search.is_bracketed = 0
    for n in range(search.weight_count):
        if abs(get_row_pointer(V, GRADIENT)[n]) > search.gtol and search.slope != 0:
            return
    search.stop_code = CONVERGED
