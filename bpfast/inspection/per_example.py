"""Each example's loss and gradient. A layer's gradient is stored as an outer product's factors."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from bpfast.arrays.custom_loss import LossFunction
from bpfast.arrays.samples import Inputs, SampleView
from bpfast.datasets.dataset import Dataset
from bpfast.kernels.tiled.inference import GradientFactors, PerExampleEvaluator
from bpfast.kernels.vectorised import apply_output_activation
from bpfast.model.model import Model
from bpfast.network import Network, unroll_layers


class PerExample:
    """Arrays have a row for each example. Nothing includes the λ term or the division by `m`.

    `activations` and `deltas` have an entry for each layer after the inputs. They and `gradient`
    are computed on first use, so do not change `X` before then.
    """

    def __init__(self, model: Model, samples: SampleView) -> None:
        self.network, self._theta, self._threads = model.network, model.theta.copy(), model.threads
        self.samples, self._evaluated_network = samples._replace(loss=None), model.network
        self._custom_losses = None
        if samples.loss is not None:
            # With identity outputs, step 2 computes `z - y`, so `y = z - delta` yields `delta`.
            self._evaluated_network = model.network.logit_network
            z = self._create_evaluator().compute_outputs(self._theta)
            self._custom_losses, delta = samples.loss(
                z, samples.get_targets_and_weights(z.shape[1])[0]
            )
            self.samples = self.samples._replace(y=(z - delta).astype(samples.dtype))

    def _create_evaluator(self) -> PerExampleEvaluator:
        return PerExampleEvaluator(self._evaluated_network, self.samples, self._threads)

    @cached_property
    def _losses_and_norms(self) -> tuple[np.ndarray, np.ndarray]:
        return self._create_evaluator().compute_losses_and_norms(self._theta)

    @cached_property
    def _factors(self) -> GradientFactors:
        factors = self._create_evaluator().compute_gradient_factors(self._theta)
        if self._custom_losses is not None:
            factors.activations[-1] = apply_output_activation(self.network, factors.activations[-1])
        return factors

    @property
    def losses(self) -> np.ndarray:
        return self._losses_and_norms[0] if self._custom_losses is None else self._custom_losses

    @property
    def gradient_norms(self) -> np.ndarray:
        return self._losses_and_norms[1]

    @property
    def activations(self) -> list[np.ndarray]:
        return self._factors.activations

    @property
    def deltas(self) -> list[np.ndarray]:
        return self._factors.deltas

    def __len__(self) -> int:
        return self.samples.row_count

    def get_layer_inputs(self, indices: np.ndarray) -> list[np.ndarray]:
        """Return each layer's inputs for the examples at `indices`, with the bias unit first."""
        blocks = self.samples.select_rows(indices).iterate_blocks(self.network.sizes[-1])
        inputs = [
            np.concatenate([X for X, _, _ in blocks]),
            *(a[indices] for a in self.activations[:-1]),
        ]
        return [np.column_stack([np.ones(len(a), a.dtype), a]) for a in inputs]

    def _get_factors(self, example: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        index = range(len(self))[example]
        inputs = self.get_layer_inputs(np.array([index]))
        return [delta[index] for delta in self.deltas], [a[0] for a in inputs]

    def gradient(self, example: int) -> np.ndarray:
        """Return the whole gradient of the example at that index, in the order of `theta`."""
        return unroll_layers(list(map(np.outer, *self._get_factors(example))))

    def inner_products(self, example: int) -> np.ndarray:
        """Return the inner product of one example's gradient with every example's."""
        return self.project_gradients(*self._get_factors(example))

    def project_gradients(self, lefts: list[np.ndarray], rights: list[np.ndarray]) -> np.ndarray:
        """Return each gradient's inner product with the layers `outer(left, right)`."""
        # The inputs may be bytes, sparse or on disk, so a one-unit network reads them.
        unit, inputs = (
            Network((self.network.sizes[0], 1), "identity", "identity"),
            self.samples._replace(y=None),
        )
        evaluator = PerExampleEvaluator(unit, inputs, self._threads)
        input_products = [
            evaluator.compute_outputs(unit.validate_theta(rights[0], inputs.dtype))[:, 0]
        ]
        for a, right in zip(self.activations, rights[1:], strict=False):
            input_products.append(np.einsum("ij,j->i", a, right[1:]) + right[0])
        layers = zip(self.deltas, lefts, input_products, strict=True)
        return np.sum(
            [np.einsum("ij,j->i", delta, left) * product for delta, left, product in layers], axis=0
        )


def per_example(
    model: Model, X: Inputs | Dataset, y: Inputs | None = None, *, loss: LossFunction | None = None
) -> PerExample:
    """Compute each example's loss and gradient.

    Parameters
    ----------
    model : Model
    X, y
        As for `Model.evaluate`.
    loss : callable, optional
        A custom loss, in place of the model's.

    Returns
    -------
    PerExample
        It has `losses`, `gradient_norms`, `activations`, `deltas`, `gradient(i)` and
        `inner_products(i)`.

    Examples
    --------
    >>> import bpfast
    >>> network = bpfast.Network((1, 1), output_activation="identity")
    >>> line = bpfast.Model.from_weights(network, [0, 1])
    >>> each = bpfast.per_example(line, [[2], [3]], [2.5, 1.0])
    >>> each.losses.tolist(), each.gradient(1).tolist()
    ([0.125, 2.0], [2.0, 6.0])
    """
    result = PerExample(model, model.replace_loss(loss).transform_labelled(X, y))
    result.losses  # noqa: B018  (bad input must raise an error now, and not at some later use)
    return result
