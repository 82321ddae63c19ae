"""Runs many fits concurrently in compiled code, including their line searches and stopping."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from bpfast.kernels.compiling import jit_inline
from bpfast.kernels.threads import choose_thread_count, run_on_threads
from bpfast.kernels.tiled.drivers import compile_driver
from bpfast.kernels.tiled.kernel import run_gradient_pass
from bpfast.kernels.tiled.memory import (
    Pointer,
    advance_pointer,
    as_pointer,
    call_function,
    get_row_pointer,
    swap_atomically,
    to_address,
)
from bpfast.optimizers import Solver
from bpfast.optimizers.line_search import ADVANCE
from bpfast.optimizers.line_search_solver import LineSearchSolver
from bpfast.optimizers.search_state import THETA, THETA_GRADIENT, get_search_state, get_vectors
from bpfast.optimizers.stopping import StoppingCriteria, StopReason, compute_stop_code

MULTIPLY_ADDS_PER_CALL = 2**30  # about 0.1 s, because a compiled call delays Ctrl-C
EVALUATION_OVERHEAD = 50_000  # the fixed cost of one evaluation, in multiply-adds
MAX_HISTORY_LENGTH = 10**6  # each fit's cost history is preallocated
# The task table has one row per fit: its `SearchState` address, the multiply-adds per evaluation,
# and whether a worker has claimed it.
STATE_COLUMN, WORK_COLUMN, CLAIM_COLUMN, COLUMN_COUNT = range(4)

_compute_stop_code = jit_inline(compute_stop_code)


class _TaskQueue(ctypes.Structure):
    _fields_ = (("fit_count", ctypes.c_int64),)


def _run_fits(
    queue: _TaskQueue,
    tasks: Pointer,
    start_stage: int,
    end_stage: int,
    worker: int,
    worker_count: int,
) -> None:
    """A driver. Each worker claims and runs fits until it has done MULTIPLY_ADDS_PER_CALL."""
    budget = MULTIPLY_ADDS_PER_CALL
    for fit_index in range(queue.fit_count):
        task = advance_pointer(tasks, fit_index * COLUMN_COUNT)
        if (
            budget <= 0
            or task[CLAIM_COLUMN]
            or swap_atomically(advance_pointer(task, CLAIM_COLUMN), 1)
        ):
            continue
        search = get_search_state(task[STATE_COLUMN], 0)
        V, costs = get_vectors(search), as_pointer(search.cost_history, np.float64)
        theta = to_address(get_row_pointer(V, THETA))
        gradient = to_address(get_row_pointer(V, THETA_GRADIENT))
        while budget > 0 and not search.stop_code:
            iteration = search.iterations
            budget -= task[WORK_COLUMN]
            search.trial_cost = run_gradient_pass(
                search.pass_table, worker, theta, gradient, search.loss_scale, search.weight_decay
            )
            call_function(search.advance_function, (search, ADVANCE))
            if search.iterations > iteration:
                costs[iteration] = search.cost
                stop_code = _compute_stop_code(
                    search, costs, iteration + 1, search.evaluation_count
                )
                if stop_code:
                    search.stop_code = stop_code


def can_run_compiled(solver: Solver, criteria: StoppingCriteria, fit_count: int) -> bool:
    """Return whether `run_compiled` supports `solver`, and `fit_count` fits would use all threads.

    It supports a line-search solver that has not started, on an objective with a compiled gradient.
    """
    if (
        not isinstance(solver, LineSearchSolver)
        or solver.evaluation_count
        or criteria.max_iterations > MAX_HISTORY_LENGTH
    ):
        return False
    gradient = solver.objective.compiled_gradient
    if gradient is None:
        return False
    return choose_thread_count(solver.objective.threads, gradient.multiply_add_count) <= fit_count


def run_compiled(
    fits: Sequence[tuple[Solver, StoppingCriteria]],
    threads: int | None,
    report_progress: Callable[[int], None],
) -> list[tuple[list[float], StopReason | None]]:
    """Return each fit's cost history and stop reason. `report_progress` gets the finished count."""
    solvers = [solver for solver, _ in fits if isinstance(solver, LineSearchSolver)]
    worker_count = 1
    if len(fits) > 1:
        worker_count = min(len(fits), choose_thread_count(threads, MULTIPLY_ADDS_PER_CALL))
    histories, tasks = [np.empty(criteria.max_iterations) for _, criteria in fits], []
    for solver, (_, criteria), history in zip(solvers, fits, histories, strict=True):
        search, objective = solver.search, solver.objective
        gradient = objective.compiled_gradient
        assert gradient is not None
        search.max_iterations = criteria.max_iterations
        search.max_evaluations = criteria.max_evaluations
        search.window = criteria.window
        search.ftol = criteria.ftol
        search.min_cost_scale = criteria.min_cost_scale
        search.pass_table = gradient.get_pass_table(worker_count)
        search.cost_history = history.ctypes.data
        search.loss_scale = 1 / objective.total_weight
        search.weight_decay = objective.lam / objective.total_weight
        tasks.append((solver.search_address, gradient.multiply_add_count + EVALUATION_OVERHEAD, 0))

    driver = compile_driver(_run_fits, np.dtype(np.int64), _TaskQueue)
    while pending := [
        task for task, solver in zip(tasks, solvers, strict=True) if not solver.search.stop_code
    ]:
        report_progress(len(tasks) - len(pending))
        queue, table = _TaskQueue(fit_count=len(pending)), np.array(pending, np.int64)
        run_fits = partial(driver, ctypes.addressof(queue), table.ctypes.data, 1)
        run_on_threads(min(worker_count, len(pending)), run_fits)
    return [
        (history[: solver.search.iterations].tolist(), solver.get_stop_reason())
        for solver, history in zip(solvers, histories, strict=True)
    ]
