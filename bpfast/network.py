"""A network's shape, and the layout of its weights in one flat vector."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from bpfast.errors import InputError, require_choice


class Activation(IntEnum):
    """The activation function of the hidden units."""

    SIGMOID = 0
    TANH = 1
    RELU = 2
    IDENTITY = 3


class Output(IntEnum):
    """The activation function of the last layer. Each has the loss whose delta is `a - y`."""

    SIGMOID = 0  # The cross-entropy of each unit separately.
    SOFTMAX = 1  # The cross-entropy over the units.
    IDENTITY = 2  # Half the squared error.
    EXP = 3  # Half the Poisson deviance.


COURSE_SIZES = (400, 25, 10)
COURSE_INIT_EPSILON = 0.12
# The standard deviation of a hidden unit's initial `z`, on standardised inputs. With less, a
# sigmoid is nearly linear, and training starts on a plateau.
INITIAL_Z_STD = {
    Activation.SIGMOID: 2.0,
    Activation.TANH: 1.0,
    Activation.RELU: math.sqrt(2),
    Activation.IDENTITY: 1.0,
}
ActivationEnum = TypeVar("ActivationEnum", Activation, Output)


def parse_activation(enum: type[ActivationEnum], name: str | ActivationEnum) -> ActivationEnum:
    if isinstance(name, enum):
        return name
    option = "activation" if enum is Activation else "output_activation"
    require_choice(option, str(name).lower(), [member.name.lower() for member in enum])
    return enum[str(name).upper()]


@dataclass(frozen=True, init=False)
class Network:
    """The layer sizes and activations of a dense network. Its weights, `theta`, are kept apart.

    `theta` is each layer's matrix unrolled column by column, as in the exercise.

    Parameters
    ----------
    sizes : iterable of int
        The number of units in each layer, the inputs first.
    activation : {"sigmoid", "tanh", "relu", "identity"}
    output_activation : {"sigmoid", "softmax", "identity", "exp"}

    Examples
    --------
    >>> import bpfast
    >>> network = bpfast.Network((400, 25, 10))
    >>> [Theta.shape for Theta in network.layers(network.random_weights())]
    [(25, 401), (10, 26)]
    """

    sizes: tuple[int, ...]
    activation: Activation
    output_activation: Output

    def __init__(
        self,
        sizes: Iterable[int],
        activation: str | Activation = "sigmoid",
        output_activation: str | Output = "sigmoid",
    ) -> None:
        try:
            sizes = tuple(operator.index(size) for size in sizes)
        except TypeError:
            raise InputError(f"layer sizes must be integers, not {sizes!r}") from None
        if len(sizes) < 2 or min(sizes) < 1:
            raise InputError(f"a network needs two or more layers of 1 unit or more, not {sizes}")
        vars(self).update(
            sizes=sizes,
            activation=parse_activation(Activation, activation),
            output_activation=parse_activation(Output, output_activation),
        )

    def __str__(self) -> str:
        return "-".join(map(str, self.sizes))

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """The index in `theta` at which each layer's matrix starts, and at which the last ends."""
        offsets = [0]
        for input_count, unit_count in pairwise(self.sizes):
            offsets.append(offsets[-1] + (input_count + 1) * unit_count)
        return tuple(offsets)

    @cached_property
    def weight_count(self) -> int:
        """The length of `theta`."""
        return self.offsets[-1]

    @cached_property
    def logit_network(self) -> Network:
        """The same network without its output activation."""
        return Network(self.sizes, self.activation, Output.IDENTITY)

    def validate_theta(self, theta: ArrayLike, dtype: np.dtype | None = None) -> np.ndarray:
        theta = np.ascontiguousarray(theta, dtype)
        if theta.shape != (self.weight_count,):
            raise InputError(
                f"a {self} network takes a flat vector of {self.weight_count:,} weights, "
                f"not an array of shape {theta.shape}"
            )
        return theta

    def layers(self, theta: np.ndarray) -> list[np.ndarray]:
        """Split flat weights into the layers' matrices.

        Parameters
        ----------
        theta : ndarray of shape (weight_count,)

        Returns
        -------
        list of ndarray of shape (units, 1 + inputs)
            Views of `theta`, with the bias in the first column.
        """
        if np.shape(theta) != (self.weight_count,):
            self.validate_theta(theta)
        spans = zip(pairwise(self.offsets), self.sizes[1:], strict=True)
        return [theta[start:end].reshape(-1, unit_count).T for (start, end), unit_count in spans]

    def sum_squared_weights(self, theta: np.ndarray) -> float:
        # This is the sum that λ multiplies, so it leaves out the biases.
        layers = self.layers(theta)
        return sum(float(np.square(Theta[:, 1:], dtype=np.float64).sum()) for Theta in layers)

    def random_weights(self, seed: int | np.random.Generator | None = 0) -> np.ndarray:
        """Draw uniform initial weights.

        The exercise's network gets its range of ±0.12. In any other, each layer's range follows
        from its size and its activation.

        Parameters
        ----------
        seed : int, Generator or None, default 0

        Returns
        -------
        ndarray of shape (weight_count,)
        """
        theta = np.random.default_rng(seed).uniform(-1, 1, self.weight_count)
        if self.sizes == COURSE_SIZES and self.activation is Activation.SIGMOID:
            return theta * COURSE_INIT_EPSILON
        *hidden, last = self.layers(theta)
        for Theta in hidden:
            Theta *= INITIAL_Z_STD[self.activation] * math.sqrt(3 / Theta.shape[1])
        last *= math.sqrt(6 / sum(last.shape))
        return theta


def unroll_layers(Thetas: Sequence[np.ndarray]) -> np.ndarray:
    """Invert `Network.layers`."""
    return np.concatenate([Theta.ravel(order="F") for Theta in Thetas])


def zero_bias_column(Theta: np.ndarray) -> np.ndarray:
    """Return the part of a layer that λ acts on."""
    return np.column_stack([np.zeros(len(Theta)), Theta[:, 1:]])
