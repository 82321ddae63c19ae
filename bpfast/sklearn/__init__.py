"""Estimators for scikit-learn: its own MLPs on bpfast's engine, and two that need no settings."""

from bpfast.errors import import_optional

import_optional("sklearn", "sklearn")

from bpfast.sklearn.auto import AutoClassifier, AutoRegressor  # noqa: E402
from bpfast.sklearn.estimators import MLPClassifier, MLPRegressor  # noqa: E402

__all__ = ["AutoClassifier", "AutoRegressor", "MLPClassifier", "MLPRegressor"]
