"""`Ensemble`: networks of one shape whose logits are averaged. Every prediction goes through it."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bpfast import kernels
from bpfast.arrays.samples import SampleView
from bpfast.kernels.vectorised import OUTPUT_FUNCTIONS, apply_output_activation
from bpfast.network import Network

if TYPE_CHECKING:
    from bpfast.kernels.tiled.inference import PerExampleEvaluator


@dataclass(frozen=True, eq=False)
class Ensemble:
    """A single network is an ensemble of one member."""

    member: Network
    thetas: tuple[np.ndarray, ...]

    @cached_property
    def merged_network(self) -> Network:
        """The shape of the one wider network that computes the same function."""
        inputs, *hidden, outputs = self.member.sizes
        sizes = inputs, *(len(self.thetas) * units for units in hidden), outputs
        return Network(sizes, self.member.activation, self.member.output_activation)

    @cached_property
    def merged_theta(self) -> np.ndarray:
        """First layers are stacked, middle ones are block-diagonal, and last ones averaged."""
        if len(self.thetas) == 1:
            return self.thetas[0]
        merged = np.zeros(self.merged_network.weight_count, self.thetas[0].dtype)
        merged_layers = self.merged_network.layers(merged)
        for index, theta in enumerate(self.thetas):
            for target, Theta in zip(merged_layers, self.member.layers(theta), strict=True):
                unit_count, input_count = len(Theta), Theta.shape[1] - 1
                top, left = index * unit_count, 1 + index * input_count
                if target is merged_layers[0]:
                    left = 1
                if target is merged_layers[-1]:
                    top, Theta = 0, Theta / len(self.thetas)
                target[top : top + unit_count, 0] += Theta[:, 0]
                target[top : top + unit_count, left : left + input_count] += Theta[:, 1:]
        merged.flags.writeable = False  # A change would not reach the members.
        return merged

    @property
    def terms(self) -> tuple[Network, tuple[np.ndarray, ...]]:
        """The cheapest networks to run: the merged one, unless it is mostly zeros.

        Several terms yield logits, and a single term yields the outputs.
        """
        if len(self.thetas) > 1 and len(self.member.sizes) > 3:
            return self.member.logit_network, self.thetas
        return self.merged_network, (self.merged_theta,)

    def combine_terms(self, results: Sequence[np.ndarray]) -> np.ndarray:
        """Average the logits of `terms` and apply the activation. One result is the outputs."""
        if len(results) == 1:
            return results[0]
        return apply_output_activation(self.member, average_arrays(results))


def average_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else reduce(operator.add, arrays) / len(arrays)


class OutputBatch(NamedTuple):
    rows: slice | np.ndarray  # Indices into the samples' `X`.
    outputs: np.ndarray
    losses: np.ndarray  # Multiplied by the weights. Meaningless if the samples have no targets.


class BatchPredictor:
    """Runs ensembles on fixed samples in batches, so that memory does not grow with the rows."""

    def __init__(self, samples: SampleView, threads: int | None) -> None:
        self.samples, self.threads = samples, threads
        self._evaluators: dict[Network, PerExampleEvaluator] = {}

    def iterate_batches(self, ensemble: Ensemble) -> Iterator[OutputBatch]:
        samples, (network, thetas) = self.samples, ensemble.terms
        yields_logits = len(thetas) > 1 or samples.loss is not None
        network = network.logit_network if yields_logits else network
        if network not in self._evaluators:
            self._evaluators[network] = kernels.create_evaluator(network, samples, self.threads)
        evaluator = self._evaluators[network]
        streams = (evaluator.iterate_outputs(t.astype(samples.dtype, copy=False)) for t in thetas)
        for results in zip(*streams, strict=True):
            span, outputs, losses = results[0]
            rows = span if samples.row_indices is None else samples.row_indices[span]
            if yields_logits:
                logits = average_arrays([result[1] for result in results])
                outputs = apply_output_activation(ensemble.member, logits)
                if samples.y is not None:
                    losses = self._compute_losses(ensemble.member, logits, rows)
            yield OutputBatch(rows, outputs, losses)

    def _compute_losses(
        self, network: Network, logits: np.ndarray, rows: slice | np.ndarray
    ) -> np.ndarray:
        Y, weights = self.samples.get_targets_and_weights(logits.shape[1], rows)
        if self.samples.loss is not None:
            return weights * self.samples.loss(logits, Y)[0]
        _, compute_loss = OUTPUT_FUNCTIONS[network.output_activation]
        return weights * np.einsum("ij->i", compute_loss(logits, Y))

    def compute_outputs(self, ensemble: Ensemble) -> np.ndarray:
        return np.concatenate([batch.outputs for batch in self.iterate_batches(ensemble)])
