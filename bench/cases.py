"""Benchmark workloads. Each process generates identical data from a `Case`."""

import functools
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

import bpfast

REPOSITORY_DIRECTORY = Path(__file__).parents[1]
SHARED_DIRECTORY = REPOSITORY_DIRECTORY.parent / "shared"
FASHION_DIRECTORY = "/usr/share/datasets/fashion-mnist"  # From Debian's dataset-fashion-mnist.
PIXEL_COUNTS = {"digits": 400, "fashion": 784}
TABLE_ROW_COUNTS = 100, 5_000, 50_000
MAX_SWEEP_FLOPS = 4e10
MAX_SWEEP_ACTIVATIONS = 1e8


class Case(NamedTuple):
    row_count: int
    layer_sizes: tuple
    activation: str = "sigmoid"
    output_activation: str = "sigmoid"
    dtype: str = "float64"
    source: str = "dense"  # "dense" (Gaussian inputs), "digits" or "fashion".

    def __str__(self):
        sizes = "-".join(map(str, self.layer_sizes))
        text = (
            f"{self.row_count:,} x {sizes} {self.activation} {self.output_activation} {self.dtype}"
        )
        if self.source == "dense":
            return text
        return f"{text} {self.source}"

    @property
    def network(self):
        return bpfast.Network(self.layer_sizes, self.activation, self.output_activation)

    @property
    def hidden_sizes(self):
        return self.layer_sizes[1:-1]

    @property
    def flop_count(self):
        """Per gradient, unpadded: two matrix products for the first layer, three for the others."""
        weight_counts = [inputs * units for inputs, units in pairwise(self.layer_sizes)]
        return 2 * self.row_count * (3 * sum(weight_counts) - weight_counts[0])

    def create_data(self):
        """Return `X`, and `Y` with one column per output."""
        rng = np.random.default_rng(0)
        output_count = self.layer_sizes[-1]
        if self.source == "dense":
            X = rng.standard_normal((self.row_count, self.layer_sizes[0]), np.dtype(self.dtype))
            labels = rng.integers(max(output_count, 2), size=self.row_count)
        else:
            X, labels = load_images(self.source)
            indices = np.arange(self.row_count) % len(X)
            X, labels = X[indices].astype(self.dtype), labels[indices]
        if self.output_activation in ("identity", "exp"):
            return X, rng.poisson(2, (self.row_count, output_count)).astype(self.dtype)
        return X, (labels[:, None] == np.arange(output_count)).astype(self.dtype)

    def create_peer_layers(self):
        """Return the initial weights in the peers' layout: `(W, b)` per layer, W as (inputs, units)."""
        layers = self.network.layers(self.network.random_weights(0).astype(self.dtype))
        return [(Theta[:, 1:].T.copy(), Theta[:, 0].copy()) for Theta in layers]


EX4 = Case(5000, (400, 25, 10), source="digits")
EX4_FLOAT32 = EX4._replace(dtype="float32")
SIMPLE_CHAINS = Case(10_000, (4, 32, 16, 4), "tanh", "identity", "float32")


@functools.cache
def load_images(source):
    if source == "digits":
        return bpfast.load_digits()
    X, y = bpfast.read(FASHION_DIRECTORY)
    return X / np.float32(255), y.astype(int)


def create_classification_table(row_count):
    from sklearn.datasets import make_classification

    return make_classification(
        row_count, 24, n_informative=10, n_classes=4, flip_y=0.03, random_state=row_count
    )


def write_csv(path, X, y):
    import pandas as pd

    pd.DataFrame(X).add_prefix("x").assign(label=y).to_csv(path, index=False)


def sample_cases(seed, case_count):
    """Return random cases with log-uniform sizes."""
    rng = np.random.default_rng(seed)
    cases = []
    while len(cases) < case_count:
        case = _sample_case(rng, len(cases))
        activation_count = case.row_count * sum(case.layer_sizes)
        if case.flop_count < MAX_SWEEP_FLOPS and activation_count < MAX_SWEEP_ACTIVATIONS:
            cases.append(case)
    return cases


def _sample_case(rng, index):
    """Every fifth `index` uses images, and every fourth has a hidden layer wider than 128."""

    def sample_size(low, high):
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    if index % 10 == 4:
        source = "digits"
    elif index % 10 == 9:
        source = "fashion"
    else:
        source = "dense"

    # The order of the draws fixes the cases of a seed, and so the published figures.
    output_activation = str(rng.choice(["sigmoid", "softmax", "identity", "exp"]))
    if source == "dense":
        input_count = sample_size(2, 2000)
        output_count = sample_size(2 if output_activation == "softmax" else 1, 30)
    else:
        input_count, output_count = PIXEL_COUNTS[source], 10
    hidden_sizes = [sample_size(3, 128) for _ in range(rng.integers(1, 5))]
    if index % 4 == 3:
        hidden_sizes = [sample_size(3, 512) for _ in hidden_sizes[1:]] + [sample_size(129, 512)]
    activation = str(rng.choice(["sigmoid", "tanh", "relu", "identity"]))
    dtype = str(rng.choice(["float64", "float32"]))
    row_count = sample_size(200, 200_000)
    layer_sizes = (input_count, *hidden_sizes, output_count)
    return Case(row_count, layer_sizes, activation, output_activation, dtype, source)
