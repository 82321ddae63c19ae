"""`TrainingConfig`: everything that determines how one network is fitted."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from numbers import Integral

import numpy as np

from bpfast import kernels
from bpfast.arrays.targets import TargetEncoder
from bpfast.errors import InputError, format_option, require_choice, require_count
from bpfast.network import Activation, Network, Output, parse_activation
from bpfast.objective import validate_lambda
from bpfast.optimizers import OPTIMIZERS, Optimizer, create_optimizer, list_settings
from bpfast.optimizers.stopping import StoppingCriteria
from bpfast.preprocessing.preprocessor import Preprocessor
from bpfast.training import options as defaults
from bpfast.training.options import OPTIMIZER_OPTIONS, Options


class InputTransform(Enum):
    """How features become the network's inputs."""

    STANDARD = auto()  # The training data's own preprocessor, which clips outliers.
    CLIPPED_IN_TRAINING = auto()  # The same, but the fitted model does not clip.
    UNCLIPPED = auto()
    MAX_ABS = auto()
    PIECEWISE_LINEAR = auto()


class Initializer(Enum):
    UNIFORM = auto()
    NGUYEN_WIDROW = auto()
    RANDOM_FEATURES = auto()  # The first layer stays fixed, and one solve finds the last.


@dataclass(frozen=True)
class TrainingConfig:
    hidden: tuple[int, ...]
    activation: Activation
    output_activation: Output
    optimizer: Optimizer
    stopping: StoppingCriteria
    lam: float | None  # None is chosen by cross-validation.
    name: str = ""  # It identifies a configuration within a search.
    kernel: str = defaults.KERNEL
    seed: int = 0
    threads: int | None = None
    input_transform: InputTransform = InputTransform.STANDARD
    initializer: Initializer = Initializer.UNIFORM
    initial_theta: np.ndarray | None = field(default=None, repr=False, compare=False)
    early_stopping: bool = False  # Whether a fold's test rows select the epoch.
    # If set, the inputs are transformed once, in this dtype. It needs local data, and the two
    # settings after it need it.
    materialized_dtype: np.dtype | None = None
    # Automatic relevance determination: refits that penalise the inputs with small weights more.
    reweighting_rounds: int = 0
    augments_images: bool = False

    def create_network(self, preprocessor: Preprocessor) -> Network:
        sizes = preprocessor.input_count, *self.hidden, preprocessor.targets.output_count
        return Network(sizes, self.activation, self.output_activation)


def resolve_config(options: Options, preprocessor: Preprocessor) -> TrainingConfig:
    """Validate `options`, and fill in every default."""
    init, kernel = options.init, options.kernel or defaults.KERNEL
    require_choice("kernel", kernel, kernels.KERNEL_NAMES)
    require_count("seed", options.seed, 0)
    for name, count in ("iters", options.iters), ("threads", options.threads):
        if count is not None:
            require_count(name, count, 1)
    lam = init.lam if init and options.lam is None else options.lam
    lam = None if lam is None or (isinstance(lam, str) and lam == "auto") else validate_lambda(lam)
    optimizer = _resolve_optimizer(options, preprocessor, estimates_lambda=lam is None)
    hidden = init.network.sizes[1:-1] if init else defaults.HIDDEN
    activation = options.activation or (init.network.activation if init else defaults.ACTIVATION)
    config = TrainingConfig(
        hidden=hidden if options.hidden is None else parse_hidden_sizes(options.hidden),
        activation=parse_activation(Activation, activation),
        output_activation=resolve_output_activation(options, preprocessor.targets),
        optimizer=optimizer,
        stopping=optimizer.create_stopping_criteria(options.iters),
        lam=lam,
        kernel=kernel,
        seed=options.seed,
        threads=options.threads,
        input_transform=InputTransform.STANDARD if init else InputTransform.CLIPPED_IN_TRAINING,
        initial_theta=init.theta if init else None,
    )
    if (network := config.create_network(preprocessor)) and init and network != init.network:
        raise InputError(
            f"{format_option('init')} is a {init.network} {init.network.activation.name.lower()} "
            "network: leave out the hidden sizes and the activations, or give its own"
        )
    return config


def resolve_output_activation(options: Options, targets: TargetEncoder) -> Output:
    if options.output_activation is not None:
        return parse_activation(Output, options.output_activation)
    if options.init is not None:
        return options.init.network.output_activation
    return Output.IDENTITY if targets.is_regression else Output.SIGMOID


def _resolve_optimizer(
    options: Options, preprocessor: Preprocessor, estimates_lambda: bool
) -> Optimizer:
    name = options.optimizer or defaults.OPTIMIZER
    settings = {key: getattr(options, key) for key in OPTIMIZER_OPTIONS}
    settings = {key: value for key, value in settings.items() if value is not None}
    if settings.get("dropout") == 0:  # Every optimiser honours that.
        del settings["dropout"]
    for key in sorted(settings.keys() - list_settings(name)):
        takers = [other for other in OPTIMIZERS if key in list_settings(other)]
        raise InputError(
            f"{format_option(key)} has no effect with {name}. "
            f"It applies to {' and '.join(takers)}: "
            f"give {format_option('optimizer', takers[0])}, or leave it out"
        )
    if "estimates_lambda" in list_settings(name):
        settings["estimates_lambda"] = estimates_lambda
    optimizer = create_optimizer(name, **settings)
    if preprocessor.loss_function is not None and not optimizer.supports_custom_loss:
        raise InputError(f"{name} needs a built-in loss: use lbfgs or cg with a custom one")
    if not (preprocessor.targets.is_regression or optimizer.supports_classification):
        raise InputError(
            f"{name} fits numbers, not classes: use lbfgs, or {format_option('task', 'regress')}"
        )
    return optimizer


def parse_hidden_sizes(hidden: int | Sequence[int]) -> tuple[int, ...]:
    if isinstance(hidden, int | Integral):
        return (int(hidden),) if hidden else ()
    if not isinstance(hidden, Iterable):
        raise InputError(f"hidden must be an integer or a sequence of integers, not {hidden!r}")
    return tuple(hidden)
