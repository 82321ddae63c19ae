"""`Objective`: the exercise's cost function, from weights to the cost and its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from bpfast import kernels
from bpfast.arrays import validation
from bpfast.arrays.custom_loss import CustomLoss, LossFunction
from bpfast.arrays.moments import compute_feature_means
from bpfast.arrays.samples import Inputs, SampleView
from bpfast.arrays.targets import TargetEncoder
from bpfast.errors import InputError, format_option, require_choice, require_count
from bpfast.kernels.protocol import CompiledGradient, Kernel
from bpfast.network import Network

CostFunction = Callable[[np.ndarray], tuple[float, np.ndarray]]


class NetworkCost(Protocol):
    """The interface of an objective for the optimisers, wherever its examples are stored."""

    network: Network
    lam: float
    total_weight: float  # The exercise's `m`.
    row_count: int
    dtype: np.dtype
    threads: int | None
    kernel: str

    @property
    def samples(self) -> SampleView:
        """Raises `DistributedDataError` if they are not in this process."""

    @property
    def input_means(self) -> np.ndarray: ...

    @property
    def compiled_gradient(self) -> CompiledGradient | None:
        """The entry point for compiled code, if one evaluation is short enough for one call."""

    def __call__(self, theta: np.ndarray, /) -> tuple[float, np.ndarray]: ...

    def create_gauss_newton_function(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from weights to the Gauss-Newton matrix `J'J`, without λ."""

    def replace_lambda(self, lam: float) -> Self: ...


def validate_lambda(lam: float | str) -> float:
    try:
        value = float(lam)
    except (TypeError, ValueError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise InputError(f"{format_option('lam')} must be a finite number, 0 or more, not {lam!r}")
    return value


class Objective:
    """The regularised cost of a network on some examples. Call it for `(cost, gradient)`.

    Nothing is scaled. A C-ordered `X` is not copied, so do not change it while this is in use.

    Parameters
    ----------
    network : Network
    X : array_like or sparse matrix of shape (examples, inputs)
    y : array_like
        Labels, or a matrix with a column for each output.
    lam : float, default 0
        λ, the strength of the L2 regularisation.
    kernel : {"tiled", "loop", "vectorised"}
    threads : int, optional
    dtype : {"float64", "float32"}, optional
    classes : array_like, optional
        The label of each output. By default it is the sorted labels of `y`.
    sample_weight : array_like, optional
        With it, the cost's `m` is the sum of the weights.
    loss : callable, optional
        `loss(z, y)` takes the last layer's `z` and the targets, and returns each row's loss and
        step 2's delta.

    Examples
    --------
    >>> import numpy as np, bpfast
    >>> objective = bpfast.Objective(bpfast.Network((1, 2)), [[0], [1]], [0, 1])
    >>> cost, gradient = objective(np.zeros(4))
    >>> round(cost, 4), gradient.tolist()
    (1.3863, [0.0, 0.0, 0.25, -0.25])
    """

    _parent: Objective | None = None

    def __init__(
        self,
        network: Network,
        X: Inputs,
        y: ArrayLike,
        lam: float = 0.0,
        kernel: str = "tiled",
        threads: int | None = None,
        *,
        dtype: DTypeLike | None = None,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        loss: LossFunction | None = None,
    ) -> None:
        samples, y = validation.create_sample_view(X, dtype), validation.validate_y(y)
        samples = samples._replace(loss=None if loss is None else CustomLoss(loss))
        validation.require_feature_count(network.sizes[0], samples)
        validation.require_finite(samples)
        y = TargetEncoder.from_network_and_targets(network, y, classes).encode_known(y)
        samples = validation.attach_weights(
            validation.attach_targets(samples, y, network), sample_weight
        )
        self._initialize_fields(network, samples, lam, kernel, threads)

    @classmethod
    def from_samples(
        cls, network: Network, samples: SampleView, lam: float, kernel: str, threads: int | None
    ) -> Self:
        # `samples` are already validated.
        objective = cls.__new__(cls)
        objective._initialize_fields(network, samples, lam, kernel, threads)
        return objective

    def _initialize_fields(
        self, network: Network, samples: SampleView, lam: float, kernel: str, threads: int | None
    ) -> None:
        self.network, self.samples, self.lam = network, samples, validate_lambda(lam)
        self.kernel, self.threads = kernel, threads
        self.total_weight, self.row_count = (
            validation.validate_total_weight(samples.compute_total_weight()),
            samples.row_count,
        )
        self.dtype = samples.dtype
        require_choice("kernel", kernel, kernels.KERNEL_NAMES)
        if threads is not None:
            require_count("threads", threads, 1)

    @cached_property
    def _kernel(self) -> Kernel:  # Lazy, since minibatch optimisers do not use it.
        return (
            self._parent._kernel
            if self._parent
            else kernels.create_kernel(self.kernel, self.network, self.samples, self.threads)
        )

    @cached_property
    def input_means(self) -> np.ndarray:
        return self._parent.input_means if self._parent else compute_feature_means(self.samples)

    @property
    def compiled_gradient(self) -> CompiledGradient | None:
        return self._kernel.compiled_gradient

    def create_gauss_newton_function(self) -> Callable[[np.ndarray], np.ndarray]:
        return kernels.create_gauss_newton_function(
            self.kernel, self.network, self._kernel.samples, self.threads
        )

    def replace_lambda(self, lam: float) -> Self:
        # The copy shares this objective's kernel.
        other = object.__new__(type(self))
        vars(other).update(vars(self), lam=lam, _parent=self)
        return other

    def __sizeof__(self) -> int:  # As for `Dataset`.
        return getattr(self.samples.X, "nbytes", 0)

    def __reduce__(self) -> tuple:  # A kernel holds addresses, which cannot be pickled.
        return self.from_samples, (self.network, self.samples, self.lam, self.kernel, self.threads)

    def __call__(self, theta: ArrayLike) -> tuple[float, np.ndarray]:
        theta = self.network.validate_theta(theta, self.samples.dtype)
        return self._kernel.compute_gradient(
            theta, 1 / self.total_weight, self.lam / self.total_weight
        )

    def compute_partial_cost(
        self, theta: np.ndarray, m: float, lam: float
    ) -> tuple[float, np.ndarray]:
        # These examples' term in a cost over a total weight of `m`. All terms sum to that cost.
        theta = self.network.validate_theta(theta, self.samples.dtype)
        return self._kernel.compute_gradient(theta, 1 / m, lam / m * (self.total_weight / m))

    def outputs(self, theta: ArrayLike) -> np.ndarray:
        """Compute the exercise's `h`.

        Parameters
        ----------
        theta : array_like of shape (network.weight_count,)

        Returns
        -------
        ndarray of shape (examples, outputs)
        """
        return self._kernel.compute_outputs(self.network.validate_theta(theta, self.samples.dtype))
