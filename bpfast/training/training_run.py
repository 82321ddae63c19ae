"""The one training loop. `train`, `tune`, `audit` and the scikit-learn estimators all run it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import astuple

import numpy as np

from bpfast.errors import DivergedError
from bpfast.metrics.accumulator import ValidationScore
from bpfast.optimizers import Solver, SolverState, batched
from bpfast.optimizers.stopping import ConvergenceMonitor, Plateau, StoppingCriteria, StopReason


class TrainingRun:
    """A solver in progress. A callback receives it after each iteration.

    `validate` scores weights on validation data. The `monitored_metric`, "loss" or "score", then
    selects the weights to keep, and may stop the run early.
    """

    def __init__(
        self,
        solver: Solver,
        criteria: StoppingCriteria,
        step_name: str,
        validate: Callable[[np.ndarray], ValidationScore] | None = None,
        monitored_metric: str | None = "loss",
    ) -> None:
        self.solver, self.monitor, self.step_name = solver, ConvergenceMonitor(criteria), step_name
        self.validate, self.monitored_metric = validate, monitored_metric
        self.costs: list[float] = []
        self.validation_scores: list[ValidationScore] = []
        self.stop_reason: StopReason | None = None
        self._start_time = time.perf_counter()

    def __str__(self) -> str:
        text = f"{self.step_name} {self.iteration} of {self.monitor.criteria.max_iterations}"
        return f"{text}, cost {self.costs[-1]:.6f}" if self.costs else text

    @property
    def iteration(self) -> int:
        """The number of completed iterations, or epochs."""
        return len(self.costs)

    @property
    def cost(self) -> float:
        return self.solver.cost

    @property
    def theta(self) -> np.ndarray:
        """A copy of the current weights."""
        return self.solver.theta

    @property
    def best_theta(self) -> np.ndarray:
        """The weights that did best on the validation data, or else the current ones."""
        return self.theta if self.monitor.best_theta is None else self.monitor.best_theta

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start_time

    def run_until_stopped(self, callback: Callable[[TrainingRun], object] | None = None) -> None:
        """`callback` stops the run by returning a true value."""
        solver, monitor = self.solver, self.monitor
        if callback is None and self.can_run_compiled(1):
            run_compiled([self], 1, lambda _: None)
            return
        self.stop_reason = (
            monitor.check_limits(self.costs, solver.evaluation_count) if self.costs else None
        )
        while self.stop_reason is None:
            self.stop_reason = solver.run_iteration()
            if self.stop_reason is None:
                self.costs.append(solver.cost)
                self.stop_reason = monitor.check_iteration(
                    self.costs,
                    solver.evaluation_count,
                    solver.reduce_learning_rate,
                    self._score_weights(),
                )
                if callback is not None and callback(self):
                    self.stop_reason = StopReason.CALLBACK
        solver.check_divergence(self.best_theta)

    def can_run_compiled(self, run_count: int) -> bool:
        """Return whether it can run entirely in compiled code, as one of `run_count` runs."""
        criteria = self.monitor.criteria
        return self.validate is None and batched.can_run_compiled(self.solver, criteria, run_count)

    def _score_weights(self) -> tuple[float, np.ndarray] | None:
        """Return the monitored metric, for which lower is better, and the weights that have it."""
        if self.validate is None:
            return None
        try:
            self.validation_scores.append(result := self.validate(theta := self.theta))
        except DivergedError:
            self.solver.check_divergence(None)
            raise
        if self.monitored_metric is None:
            return None
        return result.loss if self.monitored_metric == "loss" else -result.score, theta

    def get_state(self) -> SolverState:
        """Between iterations, return a copy of what `restore_state` needs to resume bitwise."""
        return self.solver.get_state() | {
            "costs": np.array(self.costs),
            "validation_scores": np.array(self.validation_scores),
            "plateau": astuple(self.monitor.plateau),
            "best_theta": self.monitor.best_theta,
        }

    def restore_state(self, state: SolverState) -> None:
        self.solver.restore_state(state)
        self.costs = state["costs"].tolist()
        self.validation_scores = [
            ValidationScore(*row) for row in state["validation_scores"].tolist()
        ]
        self.monitor.plateau = Plateau(*state["plateau"])
        self.monitor.best_theta = state["best_theta"]


def run_compiled(
    runs: Sequence[TrainingRun], threads: int | None, report_progress: Callable[[int], None]
) -> None:
    """Complete `runs` concurrently. `report_progress` receives the number that have finished."""
    tasks = [(run.solver, run.monitor.criteria) for run in runs]
    results = batched.run_compiled(tasks, threads, report_progress)
    for run, (costs, stop_reason) in zip(runs, results, strict=True):
        run.costs, run.stop_reason = costs, stop_reason
