"""`TrainingSummary`, which a model exposes as `run`."""

from __future__ import annotations

from typing import NamedTuple


class TrainingSummary(NamedTuple):
    """How a model was trained. A score is an accuracy, or R²."""

    optimizer: str
    kernel: str
    iterations: int
    evaluations: int
    seconds: float
    stop: str  # The value of a `StopReason`.
    lambda_score: float | None = None  # On the data that was held out to choose λ.
    validation_loss: float | None = None
    validation_score: float | None = None
    unit: str = "iteration"  # Or "epoch".
    recipe: str | None = None  # The configuration that model selection chose, if it ran.
