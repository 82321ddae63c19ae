"""User-defined loss functions."""

import numpy as np
import pytest

import bpfast

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (600, 2))
y = 1000 + 300 * X[:, 0] + 50 * RNG.standard_normal(600)


def compute_squared_error(z, y):
    return ((z - y) ** 2).sum(axis=1) / 2, z - y


def compute_log_cosh(z, y):
    return np.log(np.cosh(z - y)).sum(axis=1), np.tanh(z - y)


@pytest.mark.parametrize("kernel", ["tiled", "loop", "vectorised"])
def test_gradient_matches_finite_differences(kernel):
    network, weights = bpfast.Network((2, 5, 2), "tanh", "identity"), RNG.random(600)
    objective = bpfast.Objective(
        network, X, X**2, 1, kernel, sample_weight=weights, loss=compute_log_cosh
    )
    assert bpfast.check_gradient(objective, network.random_weights())


@pytest.mark.parametrize("options", [{"optimizer": "cg"}, {"validation": 0.2}])
def test_custom_squared_error_matches_built_in_loss(options):
    built_in, custom = (
        bpfast.train(X, y, lam=1, iters=8, loss=loss, **options)
        for loss in (None, compute_squared_error)
    )
    np.testing.assert_allclose(built_in.theta, custom.theta, atol=1e-6)
    np.testing.assert_allclose(built_in.validation_history, custom.validation_history, atol=1e-6)


def test_quantile_loss_gets_unscaled_targets_and_model_reloads_without_it(tmp_path):
    def compute_pinball_loss(z, y):
        assert y.min() > 400 and y.max() < 1600
        delta = np.where(z > y, 0.1, -0.9)
        return (delta * (z - y)).sum(axis=1), delta

    bpfast.train(X, y, hidden=3, loss=compute_pinball_loss).save(tmp_path / "m.npz")
    assert np.mean(y < bpfast.load(tmp_path / "m.npz").predict(X)) == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda z, y: (z - y, z - y)}, "shape"),
        ({"loss": lambda z, y: z - y}, "shape"),
        ({"loss": lambda z, y: (np.log(-abs(z[:, 0])), z)}, "NaN"),
        ({"loss": "huber"}, "function"),
        ({"loss": compute_squared_error, "optimizer": "adam"}, "lbfgs"),
    ],
)
def test_invalid_loss_error_names_the_cause(options, message):
    with pytest.raises(bpfast.InputError, match=message):
        bpfast.train(X, y, lam=1, **options)


def test_reports_use_custom_loss_and_loaded_model_requires_it(tmp_path):
    def compute_absolute_error(z, y):
        return abs(z - y).sum(axis=1), np.sign(z - y)

    model = bpfast.train(X, y, hidden=3, loss=compute_absolute_error)
    expected = abs(model.predict(X) - y) / y.std()  # Like any loss, it is in scaled units.
    assert model.evaluate(X, y).loss == pytest.approx(expected.mean())
    assert model.held_out.loss == pytest.approx(expected.mean(), rel=0.1)
    np.testing.assert_allclose(bpfast.per_example(model, X, y).losses, expected, atol=1e-8)
    influences = bpfast.explain(model, X[0], X, y).influences

    model.save(tmp_path / "m.npz")
    loaded = bpfast.load(tmp_path / "m.npz")
    for call in (
        lambda **loss: loaded.evaluate(X, y, **loss),
        lambda **loss: bpfast.per_example(loaded, X, y, **loss),
        lambda **loss: bpfast.explain(loaded, X[0], X, y, **loss),
    ):
        with pytest.raises(bpfast.InputError, match="loss="):
            call()
    assert loaded.evaluate(X, y, loss=compute_absolute_error).loss == pytest.approx(expected.mean())
    loaded = bpfast.load(tmp_path / "m.npz", loss=compute_absolute_error)
    np.testing.assert_allclose(bpfast.explain(loaded, X[0], X, y).influences, influences)
    squared_influences = bpfast.explain(loaded, X[0], X, y, loss=compute_squared_error).influences
    assert not np.allclose(squared_influences, influences)
