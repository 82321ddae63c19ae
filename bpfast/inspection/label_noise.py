"""Estimation of label error probabilities from held-out predictions, by the EM algorithm."""

from __future__ import annotations

import numpy as np

EM_ITERATIONS = 12
INITIAL_ERROR_RATE = 0.05  # The initial fraction of incorrect labels.
INVERSE_TEMPERATURES = np.geomspace(0.5, 2, 7)
SAMPLE_SIZE = 5000  # The approximate number of examples that the noise model is fitted on.


def _compute_softmax(log_probabilities: np.ndarray) -> np.ndarray:
    exponentials = np.exp(log_probabilities - log_probabilities.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def _estimate_transition_matrix(counts: np.ndarray) -> np.ndarray:
    """Normalise the (true class, label) `counts` to a transition matrix.

    A Dirichlet prior shrinks it towards uniform noise. The prior is stronger when Pearson's χ²
    shows less overdispersion in the off-diagonal counts.
    """
    class_count, diagonal = len(counts), np.diag(counts)
    off_diagonal = ~np.eye(class_count, dtype=bool)
    error_rate = (counts[off_diagonal].sum() + 1) / (counts.sum() + 2)
    expected = counts.sum(axis=1, keepdims=True) * error_rate / (class_count - 1) + 1e-9
    overdispersion = np.mean(((counts - expected) ** 2 / expected)[off_diagonal]) - 1
    # The pseudo-count for each off-diagonal entry.
    prior = max(0.1, expected.mean() / max(overdispersion, 1e-3))
    counts = np.where(
        off_diagonal,
        counts + prior,
        diagonal + prior * (class_count - 1) * (1 - error_rate) / error_rate,
    )
    return counts / counts.sum(axis=1, keepdims=True)


def estimate_label_error_probabilities(
    log_probabilities: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each label's error probability, and each example's posterior over the classes.

    Class j is labelled k with probability `transition_matrix[j, k]`, which captures confusion
    between similar classes. The temperature of `log_probabilities` is fitted jointly.
    """
    class_count, step = log_probabilities.shape[1], max(1, len(log_probabilities) // SAMPLE_SIZE)
    uniform_noise = (1 - np.eye(class_count)) / (class_count - 1)
    transition_matrix = (1 - INITIAL_ERROR_RATE) * np.eye(
        class_count
    ) + INITIAL_ERROR_RATE * uniform_noise
    sampled_labels = labels[::step]
    tempered = np.array(
        [
            _compute_softmax(log_probabilities[::step] * inverse_temperature)
            for inverse_temperature in INVERSE_TEMPERATURES
        ]
    )
    for _ in range(EM_ITERATIONS):
        likelihoods = np.einsum("sij,ij->si", tempered, transition_matrix.T[sampled_labels])
        best = np.log(likelihoods).sum(axis=1).argmax()
        posteriors = (
            tempered[best] * transition_matrix.T[sampled_labels] / likelihoods[best][:, None]
        )
        counts = np.array(
            [np.bincount(sampled_labels, posterior, class_count) for posterior in posteriors.T]
        )
        transition_matrix = _estimate_transition_matrix(counts)
    posteriors = (
        _compute_softmax(log_probabilities * INVERSE_TEMPERATURES[best])
        * transition_matrix.T[labels]
    )
    posteriors /= posteriors.sum(axis=1, keepdims=True)
    return np.where(labels[:, None] == np.arange(class_count), 0, posteriors).sum(
        axis=1
    ), posteriors
