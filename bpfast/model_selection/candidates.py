"""The configurations that model selection tries. To add one, write a function and list it below."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bpfast.network import Activation, Output
from bpfast.optimizers import Optimizer, create_optimizer
from bpfast.training.config import Initializer, InputTransform, TrainingConfig

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
# Averaging repairs a little overfitting, so a later epoch is kept if its loss is this close.
CHECKPOINT_TOLERANCE = 0.06
EXACT_FIT = 1e-9  # Once the unexplained variance is below this fraction, nothing more is tried.
NOISY_FIT = 0.03


class DatasetProfile(NamedTuple):
    """All that a candidate may depend on."""

    row_count: int
    width: int  # The number of features, before any piecewise-linear encoding.
    output_count: int
    output_activation: Output
    is_sparse: bool
    is_images: bool
    has_test_rows: bool  # False if `row_count` is too small for a test split.
    is_right_skewed: bool  # Whether a regression's targets are non-negative with a long upper tail.
    mean_weight: float

    @property
    def is_regression(self) -> bool:
        return self.output_activation is Output.IDENTITY

    def is_table(self, max_rows: float = np.inf) -> bool:
        is_dense = not (self.is_sparse or self.is_images)
        return is_dense and self.has_test_rows and self.row_count <= max_rows

    def count_epochs(self, example_budget: float, min_epochs: int, max_epochs: int) -> int:
        return int(np.clip(example_budget / self.row_count, min_epochs, max_epochs))


class Candidate(NamedTuple):
    config: TrainingConfig
    # Multiplies its members' squared error. It is below 1 where averaging them will help.
    loss_multiplier: float = 1.0
    # It is tried only if the best candidate so far leaves such a fraction of variance unexplained.
    unexplained_variance_range: tuple[float, float] = (EXACT_FIT, np.inf)

    @property
    def is_linear(self) -> bool:
        config = self.config
        return not config.hidden and config.output_activation is not Output.EXP


def _create_config(
    data: DatasetProfile,
    name: str,
    *,
    hidden: tuple[int, ...],
    activation: Activation = Activation.TANH,
    optimizer: Optimizer | None = None,
    lam: float,
    iterations: int,
    dtype: np.dtype = FLOAT32,
    early_stopping: bool = False,
) -> TrainingConfig:
    optimizer = optimizer or create_optimizer("lbfgs")
    stopping = optimizer.create_stopping_criteria(None)._replace(
        max_iterations=iterations,
        tol=0.0,
        checkpoint_tolerance=CHECKPOINT_TOLERANCE,
        max_stalled_steps=max(3, 0.3 * iterations) if early_stopping else np.inf,
    )
    return TrainingConfig(
        hidden,
        activation if hidden else Activation.IDENTITY,
        data.output_activation,
        optimizer,
        stopping,
        lam * data.mean_weight,
        name,
        input_transform=InputTransform.MAX_ABS if data.is_sparse else InputTransform.STANDARD,
        early_stopping=early_stopping,
        materialized_dtype=dtype,
    )


def _create_adam(learning_rate: float, batch_size: int, dropout: float) -> Optimizer:
    return create_optimizer(
        "adam",
        learning_rate=learning_rate,
        batch_size=batch_size,
        dropout=dropout,
        schedule="linear",
        divergence_ratio=0,  # The held-out error eliminates a diverged candidate.
    )


def create_linear(data: DatasetProfile) -> Candidate | None:
    """No hidden layer. It extrapolates, and suits text."""
    if (data.is_images and not data.is_sparse) or data.row_count > 200_000:
        return None
    if data.is_sparse:
        return Candidate(_create_config(data, "linear", hidden=(), lam=0.1, iterations=60))
    if data.is_regression and data.width * data.output_count <= 200:
        optimizer = create_optimizer("lm", estimates_lambda=True)
        config = _create_config(
            data, "linear", hidden=(), optimizer=optimizer, lam=1e-4, iterations=30, dtype=FLOAT64
        )
    else:
        config = _create_config(data, "linear", hidden=(), lam=3.0, iterations=60)
        config = replace(config, reweighting_rounds=1)
    # Values that look like outliers may be real, and then a line fits them.
    return Candidate(replace(config, input_transform=InputTransform.UNCLIPPED))


def create_loglinear(data: DatasetProfile) -> Candidate | None:
    """Poisson regression, for counts and prices."""
    if not (data.is_right_skewed and data.is_table(200_000)):
        return None
    config = _create_config(data, "loglinear", hidden=(), lam=3.0, iterations=60)
    config = replace(config, output_activation=Output.EXP, reweighting_rounds=1)
    return Candidate(config, unexplained_variance_range=(NOISY_FIT, np.inf))


def create_tiny(data: DatasetProfile) -> Candidate | None:
    """A weakly regularised network, for data that is too small for a test split."""
    if data.has_test_rows:
        return None
    return Candidate(
        _create_config(data, "tiny", hidden=(16,), lam=0.01, iterations=300, dtype=FLOAT64)
    )


def create_exact(data: DatasetProfile) -> Candidate | None:
    """Random-feature ridge regression, for a curve without noise."""
    if not (data.is_regression and data.is_table(5000) and data.width == 1):
        return None
    config = _create_config(
        data,
        "exact",
        hidden=(120,),
        optimizer=create_optimizer("lm"),
        lam=0,
        iterations=1,
        dtype=FLOAT64,
    )
    return Candidate(replace(config, initializer=Initializer.RANDOM_FEATURES), loss_multiplier=4.0)


def create_smooth(data: DatasetProfile) -> Candidate | None:
    """Levenberg-Marquardt with a λ for each input, for a close fit of a smooth function."""
    is_small = data.width <= 130 and data.output_count <= 10
    if not (data.is_regression and data.is_table(20_000) and is_small):
        return None
    weight_budget = np.clip(0.6 * data.row_count * data.output_count, 80, 300)
    units = int(np.clip(weight_budget / (data.width + 1 + data.output_count), 3, 40))
    optimizer = create_optimizer("lm", estimates_lambda=True, initial_damping=0.3)
    config = _create_config(
        data, "smooth", hidden=(units,), optimizer=optimizer, lam=1e-4, iterations=80, dtype=FLOAT64
    )
    is_cheap = data.width <= 3 or (data.width <= 12 and data.row_count <= 1500)
    return Candidate(
        replace(config, initializer=Initializer.NGUYEN_WIDROW),
        loss_multiplier=0.8,
        unexplained_variance_range=(EXACT_FIT, np.inf if is_cheap else 0.1),
    )


def create_modest(data: DatasetProfile) -> Candidate | None:
    """`smooth` with half the units and a larger initial λ, for a function with noise."""
    if (smooth := create_smooth(data)) is None:
        return None
    config = replace(
        smooth.config,
        name="modest",
        hidden=(max(3, smooth.config.hidden[0] // 2),),
        lam=0.1 * data.mean_weight,
        stopping=smooth.config.stopping._replace(max_iterations=50),
    )
    _, max_variance = smooth.unexplained_variance_range
    return Candidate(config, loss_multiplier=0.85, unexplained_variance_range=(0.01, max_variance))


def create_curved(data: DatasetProfile) -> Candidate | None:
    """For smooth decision boundaries and slopes, which binning would only blur."""
    if not data.is_table(20_000):
        return None
    config = _create_config(data, "curved", hidden=(24,), lam=1.0, iterations=40)
    return Candidate(
        replace(config, reweighting_rounds=1),
        loss_multiplier=0.95,
        unexplained_variance_range=(NOISY_FIT if data.is_regression else 0, np.inf),
    )


def create_selective(data: DatasetProfile) -> Candidate | None:
    """A few units with automatic relevance determination, for noisy tables."""
    if not data.is_table(50_000):
        return None
    lam = 3.5 if data.is_regression else 11.0
    config = _create_config(data, "selective", hidden=(16,), lam=lam, iterations=45)
    config = replace(config, input_transform=InputTransform.PIECEWISE_LINEAR, reweighting_rounds=3)
    return Candidate(config, loss_multiplier=0.97, unexplained_variance_range=(NOISY_FIT, np.inf))


def create_proportional(data: DatasetProfile) -> Candidate | None:
    """`selective` with a log link, for targets on which the columns' effects multiply."""
    if not data.is_right_skewed or (selective := create_selective(data)) is None:
        return None
    config = replace(
        selective.config, name="proportional", output_activation=Output.EXP, lam=data.mean_weight
    )
    return selective._replace(config=config)


def create_deep(data: DatasetProfile) -> Candidate | None:
    """Two ReLU layers, for interactions and many classes."""
    if not data.is_table():
        return None
    batch_sizes = {1200: 32, 5000: 64, 100_000: 128, np.inf: 256}  # By the most rows for each.
    batch_size = next(size for max_rows, size in batch_sizes.items() if data.row_count <= max_rows)
    config = _create_config(
        data,
        "deep",
        hidden=(128, 64) if data.row_count > 20_000 or data.output_count > 8 else (64, 32),
        activation=Activation.RELU,
        optimizer=_create_adam(0.02, batch_size, dropout=0.05),
        lam=0.1 if data.is_regression else 1.0,
        iterations=data.count_epochs(1.5e5, 12 if data.row_count < 200_000 else 4, 80),
        early_stopping=data.row_count > 1000,
    )
    config = replace(config, input_transform=InputTransform.PIECEWISE_LINEAR)
    return Candidate(config, loss_multiplier=0.96, unexplained_variance_range=(NOISY_FIT, np.inf))


def create_wide(data: DatasetProfile) -> Candidate | None:
    """One ReLU layer, for images and for sparse rows."""
    if not ((data.is_sparse or data.is_images) and data.has_test_rows):
        return None
    augments_images = not data.is_sparse and data.row_count * data.width <= 5e6
    if data.is_sparse:
        units, learning_rate, epochs = (
            64 if data.width < 50_000 else 16,
            0.005,
            data.count_epochs(1e5, 5, 60),
        )
    elif augments_images:
        units, learning_rate, epochs = 128, 0.004, data.count_epochs(2.5e4, 4, 40)
    else:
        units, learning_rate, epochs = 256, 0.002, data.count_epochs(7e5, 5, 30)
    config = _create_config(
        data,
        "wide",
        hidden=(units,),
        activation=Activation.RELU,
        optimizer=_create_adam(learning_rate, batch_size=128, dropout=0.1),
        lam=0.01,
        iterations=epochs,
        early_stopping=data.is_sparse,
    )
    return Candidate(replace(config, augments_images=augments_images))


# They run in this order. The simpler ones come first, and win a tie.
CANDIDATE_FACTORIES: tuple[Callable[[DatasetProfile], Candidate | None], ...] = (
    create_linear,
    create_loglinear,
    create_tiny,
    create_exact,
    create_smooth,
    create_modest,
    create_curved,
    create_selective,
    create_proportional,
    create_deep,
    create_wide,
)
