"""Results do not depend on the units of the targets or the weights."""

import warnings

import numpy as np
import pytest

import bpfast
from bpfast.errors import BaselineWarning, DivergedError
from bpfast.model_selection import racing

X = np.random.default_rng(0).normal(size=(300, 3))
y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * np.random.default_rng(1).normal(size=300)
SELECTIONS = pytest.mark.parametrize("options", [{}, {"lam": "auto"}], ids=["ensemble", "single"])


@SELECTIONS
@pytest.mark.parametrize("scale", [1e-170, 1e-40, 1e40, 1e160])
def test_scaled_targets_give_the_scaled_model(options, scale):
    model, expected = (
        bpfast.train(X, y * scale, task="regress", **options),
        bpfast.train(X, y, **options),
    )
    assert np.std(model.predict(X) / scale - expected.predict(X)) < 0.06
    assert model.held_out.r2 == pytest.approx(expected.held_out.r2, abs=0.005)
    assert model.evaluate(X, y * scale).rmse / scale == pytest.approx(
        expected.evaluate(X, y).rmse, rel=0.2
    )


@SELECTIONS
@pytest.mark.parametrize("weight", [1e-40, 1e40])
def test_uniform_weights_give_the_unweighted_model(options, weight):
    model = bpfast.train(X, y, sample_weight=np.full(300, weight), **options)
    assert np.std(model.predict(X) - bpfast.train(X, y, **options).predict(X)) < 0.06


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("row", [0, 7, 150])
def test_one_no_data_cell_does_not_end_model_selection(row):
    features = X.astype(np.float32)
    features[row, 1] = -3.4e38
    assert bpfast.train(features, y).evaluate(X, y).r2 > 0.9


def test_diverging_candidate_is_eliminated(monkeypatch):
    compute_errors, names = racing.RacingSearch._compute_squared_errors, []

    def raise_for_first_candidate(search, trial, result):
        names.append(trial.candidate.config.name)
        if names[-1] == names[0]:
            raise DivergedError.from_non_finite_cost()
        return compute_errors(search, trial, result)

    monkeypatch.setattr(racing.RacingSearch, "_compute_squared_errors", raise_for_first_candidate)
    model = bpfast.train(X, y)
    assert model.held_out.r2 > 0.9 and not model.run.recipe.startswith(names[0])


@SELECTIONS
def test_only_a_model_no_better_than_the_baseline_warns(options):
    with pytest.warns(BaselineWarning, match="no better than"):
        bpfast.train(X, np.random.default_rng(2).integers(2, size=300), **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert bpfast.train(X, y > 0, **options).held_out.accuracy > 0.85


@pytest.mark.parametrize("direction", [-1, 1])
def test_range_warning_starts_a_quarter_of_the_range_beyond_either_end(direction):
    model = bpfast.train(np.linspace(-1, 1, 50)[:, None], np.arange(50) / 3, lam=1, iters=2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.predict([[1.45 * direction]])
    with pytest.warns(UserWarning, match="far outside"):
        model.predict([[1.55 * direction]])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_clipping_does_not_hide_a_non_finite_input(value):
    features = X.copy()
    features[7, 1] = -9999
    model = bpfast.train(features, y)
    assert np.isfinite(np.array(model.encoding.bounds)[:, 1]).all()
    with pytest.raises(bpfast.InputError, match="example 0, input 1"):
        model.predict([[0, value, 0]])
