"""The settings that Adam and SGD share. The CLI reads the defaults without importing NumPy."""

from __future__ import annotations

from dataclasses import dataclass

from bpfast.errors import require_choice, require_count, require_range

SCHEDULES = ("constant", "invscaling", "adaptive", "linear")


@dataclass(frozen=True)
class MinibatchSettings:
    learning_rate: float
    batch_size: int = 200
    schedule: str = "constant"
    invscaling_power: float = 0.5
    momentum: float = 0.9  # also Adam's beta 1
    shuffle: bool = True
    dropout: float = 0.0
    lambda_per_batch: bool = False  # divide λ by each batch's size, as scikit-learn does
    loss_scale: float = 1.0  # scales the loss in the reported cost, but not the gradient
    # A run has diverged if its final loss exceeds this multiple of its initial loss. 0 disables it.
    divergence_ratio: float = 10

    def __post_init__(self) -> None:
        require_choice("schedule", self.schedule, SCHEDULES)
        require_count("batch_size", self.batch_size, 1)
        require_range("learning_rate", self.learning_rate, 1e-300, 1e300, "above 0")
        require_range("momentum", self.momentum, 0, 1, "from 0 to 1")
        require_range("dropout", self.dropout, 0, 1 - 1e-9, "at least 0 and less than 1")
