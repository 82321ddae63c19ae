"""Per-example gradients, label auditing and influence estimates."""

import numpy as np
import pytest
from sklearn import datasets
from sklearn.metrics import average_precision_score

import bpfast


@pytest.mark.parametrize(
    "options",
    [{}, {"hidden": (7, 5), "activation": "relu", "output_activation": "softmax"}, {"hidden": ()}],
    ids=["default", "relu-softmax", "no-hidden-layer"],
)
def test_per_example_gradients_match_the_reference_and_average_to_the_batch_gradient(options):
    X, y = datasets.load_wine(return_X_y=True)
    model = bpfast.train(X, y, lam=1, iters=3, **options)
    per_example = bpfast.per_example(model, X, y)
    X_scaled = model.scaling.transform(X)
    gradients = np.array([per_example.gradient(row) for row in range(len(X))])
    for row in 0, 100, 177:
        single_example_objective = bpfast.Objective(
            model.network, X_scaled[[row]], y[[row]], 0, "vectorised", classes=[0, 1, 2]
        )
        loss, gradient = single_example_objective(model.theta)
        assert per_example.losses[row] == pytest.approx(loss, rel=1e-12)
        np.testing.assert_allclose(
            gradients[row], gradient, rtol=0, atol=1e-12 * abs(gradient).max()
        )
    batch_gradient = bpfast.Objective(model.network, X_scaled, y, 0, "vectorised")(model.theta)[1]
    np.testing.assert_allclose(gradients.mean(axis=0), batch_gradient, atol=1e-14)
    np.testing.assert_allclose(
        per_example.gradient_norms, np.linalg.norm(gradients, axis=1), rtol=1e-12
    )
    np.testing.assert_allclose(per_example.inner_products(9), gradients @ gradients[9], atol=1e-12)
    np.testing.assert_allclose(per_example.activations[-1], model.outputs(X), rtol=1e-12)


@pytest.mark.parametrize("is_class_conditional", [False, True], ids=["uniform", "similar-digit"])
def test_audit_detects_and_corrects_corrupted_labels(digits, is_class_conditional):
    X, y_true = digits
    rng = np.random.default_rng(9)
    is_corrupted = rng.random(len(X)) < 0.05
    if is_class_conditional:
        similar_digit = np.array([6, 7, 7, 8, 9, 3, 5, 1, 3, 4])
        incorrect_labels = similar_digit[y_true]
    else:
        incorrect_labels = (y_true + rng.integers(1, 10, len(X))) % 10
    y = np.where(is_corrupted, incorrect_labels, y_true)

    reports = [bpfast.audit(X, y, seed=seed) for seed in range(4)]
    precisions = [average_precision_score(is_corrupted, report.scores) for report in reports]
    assert np.mean(precisions) > (0.9 if is_class_conditional else 0.95)

    report = reports[0]
    assert np.array_equal(np.flatnonzero(report.suggested != y), np.sort(report.suspects))
    true_positives = report.suspects[is_corrupted[report.suspects]]
    assert len(true_positives) > (0.8 if is_class_conditional else 0.9) * is_corrupted.sum()
    correction_accuracy = (report.suggested[true_positives] == y_true[true_positives]).mean()
    assert correction_accuracy > (0.95 if is_class_conditional else 0.92)
    assert report.estimated_wrong == len(report.suspects)
    assert len(report.suspects) == pytest.approx(is_corrupted.sum(), rel=0.2)


def test_audit_detects_target_outliers_independently_of_thread_count():
    X, y = datasets.make_friedman1(1000, noise=0.5, random_state=0)
    y[[5, 50, 500]] += [12, -10, 1e7]
    report = bpfast.audit(X, y, threads=2)
    assert set(report.ranking[:3]) == {5, 50, 500}
    assert report.estimated_wrong < 15
    assert report.suggested[500] == pytest.approx(y[500] - 1e7, abs=3)
    assert np.array_equal(report.scores, bpfast.audit(X, y, threads=1).scores)


def test_removing_supporters_lowers_the_logit_more_than_removing_neighbours(digits):
    X_all, y_all = digits
    permutation = np.random.default_rng(3).permutation(5000)
    queries = X_all[permutation[:30]]
    X = X_all[permutation[30:2030]]
    y = y_all[permutation[30:2030]]
    model = bpfast.train(X, y, lam=1, iters=200)

    probabilities = []
    for query in queries:
        explanation = bpfast.explain(model, query, X, y)
        distances = np.where(y == explanation.prediction, np.square(X - query).sum(axis=1), np.inf)
        neighbours = np.argsort(distances)[:50]
        models = [model]
        for removed_rows in explanation.supporters, neighbours, explanation.opponents:
            X_remaining = np.delete(X, removed_rows, axis=0)
            y_remaining = np.delete(y, removed_rows)
            models.append(bpfast.train(X_remaining, y_remaining, init=model, iters=60))
        probabilities.append(
            [fitted.outputs(query[None])[0, explanation.output] for fitted in models]
        )

    logits = np.log(probabilities) - np.log1p(-np.array(probabilities))
    baseline, without_supporters, without_neighbours, without_opponents = logits.mean(axis=0)
    assert without_supporters < without_neighbours < baseline < without_opponents


def test_audit_flags_few_values_of_a_heavy_tailed_target():
    X = np.random.default_rng(0).normal(size=(1000, 4))
    y_discontinuous = np.where(X[:, 0] > 0.7, 1000 * X[:, 0], X[:, 1])
    y_lognormal = np.exp(2 * X[:, 0])
    for y in y_discontinuous, y_lognormal:
        assert bpfast.audit(X, y).estimated_wrong < 50
