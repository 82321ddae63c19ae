"""The optimiser state that `warm_start` and `partial_fit` resume from.

It is pickled as the estimator's `_memory`, so it holds only built-in values and arrays, and its
keys must not change.
"""

from __future__ import annotations

from dataclasses import astuple

import numpy as np

from bpfast.optimizers.stopping import Plateau
from bpfast.training.training_run import TrainingRun


def get_update_rule(solver: str, nesterov: bool) -> str:
    """Return the name of the update rule. Moments are valid only for the rule that made them."""
    return "nesterov" if solver == "sgd" and nesterov else solver


def create_initial_state(seed: int) -> dict:
    return {"seed": seed, "kind": None}


def capture_state(run: TrainingRun, update_rule: str | None, seed: int) -> dict:
    """Return the state at the end of `run`, or an initial state if `update_rule` is None."""
    if update_rule is None:
        return create_initial_state(seed)
    monitor = run.monitor
    monitor_state = {
        "watched": run.monitored_metric,
        "plateau": astuple(monitor.plateau),
        "shown": monitor.best_theta,
    }
    return run.solver.get_state() | monitor_state | {"seed": seed, "kind": update_rule}


def restore_state(
    state: dict, run: TrainingRun, update_rule: str | None, theta: np.ndarray
) -> None:
    """Restore `state` into `run` if they are compatible.

    `theta` is the estimator's current weights: the best of the last run, unless the user edited
    them.
    """
    if (
        update_rule is None
        or update_rule != state["kind"]
        or state["moments"].shape[1] != len(theta)
    ):
        return
    best_theta = state["shown"]
    is_unedited = best_theta is not None and np.array_equal(best_theta, theta)
    can_resume = state["watched"] == run.monitored_metric and (
        is_unedited or not run.monitored_metric
    )
    run.solver.restore_state(state if can_resume and is_unedited else state | {"point": theta})
    if can_resume:
        run.monitor.plateau, run.monitor.best_theta = Plateau(*state["plateau"]), best_theta
