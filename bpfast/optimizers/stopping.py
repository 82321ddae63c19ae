"""Stopping criteria, and the reasons why a run stops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

MAX_ITERATIONS = 1000
MAX_EPOCHS = 200


class StopReason(StrEnum):
    CONVERGED = "converged"
    ITERATIONS = "iterations"
    EVALUATIONS = "evaluations"
    STALLED = "stalled"
    VALIDATION = "validation"
    CALLBACK = "callback"
    INTERRUPTED = "interrupted"

    @property
    def description(self) -> str:
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    StopReason.CONVERGED: "the cost has converged",
    StopReason.ITERATIONS: "it reached the limit of iterations",
    StopReason.EVALUATIONS: "it reached the limit of evaluations",
    StopReason.STALLED: "no step lowers the cost at this precision",
    StopReason.VALIDATION: "the validation metric has stopped improving",
    StopReason.CALLBACK: "the callback requested a stop",
    StopReason.INTERRUPTED: "it was interrupted",
}

# Compiled code represents a reason by its index in this tuple: the stop code.
STOP_REASONS_BY_CODE = (
    None,
    StopReason.CONVERGED,
    StopReason.ITERATIONS,
    StopReason.EVALUATIONS,
    StopReason.STALLED,
)
CONTINUE, CONVERGED, ITERATIONS, EVALUATIONS, STALLED = range(len(STOP_REASONS_BY_CODE))


class StoppingCriteria(NamedTuple):
    max_iterations: int
    max_evaluations: float = math.inf
    # A monotone cost has converged when its relative decrease over `window` iterations is at most
    # `ftol`. A `window` of 0 marks a noisy cost, which uses `tol` and `max_stalled_steps` instead.
    window: int = 0
    ftol: float = 0.0
    min_cost_scale: float = 0.0  # lower bound on the cost that `ftol` is relative to
    # A noisy cost or a validation metric must improve by `tol` within `max_stalled_steps`.
    tol: float = 0.0
    max_stalled_steps: float = math.inf
    # Later weights are preferred if their validation loss is within this fraction of the best.
    checkpoint_tolerance: float = 0.0


def compute_stop_code(
    criteria: StoppingCriteria, costs: Sequence[float], iteration_count: int, evaluation_count: int
) -> int:
    """Return the stop code after `iteration_count` iterations. Also compiled, by `batched`."""
    if iteration_count > criteria.window > 0:
        cost = costs[iteration_count - 1]
        cost_scale = cost if cost > criteria.min_cost_scale else criteria.min_cost_scale
        if costs[iteration_count - 1 - criteria.window] - cost <= criteria.ftol * cost_scale:
            return CONVERGED
    if iteration_count >= criteria.max_iterations:
        return ITERATIONS
    return EVALUATIONS if evaluation_count > criteria.max_evaluations else CONTINUE


@dataclass
class Plateau:
    """Tracks a metric to minimise. Estimators pickled by 0.1.0 refer to this class's path."""

    best: float = math.inf
    waited: int = 0  # consecutive iterations without an improvement of `tol` on `best`


class ConvergenceMonitor:
    """Decides when a run stops, and keeps the weights with the best validation metric."""

    def __init__(self, criteria: StoppingCriteria) -> None:
        self.criteria, self.plateau = criteria, Plateau()
        self.best_theta: np.ndarray | None = None

    def check_iteration(
        self,
        costs: list[float],
        evaluation_count: int,
        reduce_learning_rate: Callable[[], bool],
        validation: tuple[float, np.ndarray] | None,
    ) -> StopReason | None:
        """Return why to stop, or None. `validation` is `(metric to minimise, its weights)`."""
        criteria, plateau = self.criteria, self.plateau
        if validation or not criteria.window:
            metric, theta = validation or (costs[-1], None)
            plateau.waited = 0 if metric <= plateau.best - criteria.tol else plateau.waited + 1
            margin = criteria.checkpoint_tolerance * abs(plateau.best)
            if metric < plateau.best:
                plateau.best, self.best_theta = metric, theta
            elif validation and metric < plateau.best + margin:
                plateau.waited, self.best_theta = 0, theta
            if plateau.waited > criteria.max_stalled_steps:
                if not reduce_learning_rate():
                    return StopReason.VALIDATION if validation else StopReason.CONVERGED
                plateau.waited = 0
        return self.check_limits(costs, evaluation_count)

    def check_limits(self, costs: list[float], evaluation_count: int) -> StopReason | None:
        stop_code = compute_stop_code(self.criteria, costs, len(costs), evaluation_count)
        return STOP_REASONS_BY_CODE[stop_code]
