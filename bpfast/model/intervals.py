"""Prediction intervals, from held-out errors and the disagreement of an ensemble's members."""

from __future__ import annotations

import numpy as np

from bpfast.arrays.targets import TargetEncoder
from bpfast.ensemble import BatchPredictor, Ensemble
from bpfast.model.validation_report import ValidationReport


def compute_member_statistics(
    predictor: BatchPredictor, ensemble: Ensemble, targets: TargetEncoder
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the standard deviation of the members' values, in the user's units."""
    members = (Ensemble(ensemble.member, (theta,)) for theta in ensemble.thetas)
    outputs = np.array([predictor.compute_outputs(member) for member in members], float)
    mean, std = outputs.mean(axis=0), outputs.std(axis=0)
    if targets.scaling is None:
        return mean, std
    return targets.scaling.inverse_transform(mean), std / targets.scaling.factor


def compute_intervals(
    predictor: BatchPredictor,
    ensemble: Ensemble,
    targets: TargetEncoder,
    report: ValidationReport,
    level: float,
) -> np.ndarray:
    """Return the lower bounds beside the upper ones.

    The held-out errors are those of single members, so the centre is the members' mean value.
    """
    mean, std = compute_member_statistics(predictor, ensemble, targets)
    half_widths = report.compute_half_widths(level, std)
    return np.hstack([mean - half_widths, mean + half_widths])
