"""Metrics, held-out scores, prediction intervals, feature importances and prediction output."""

import csv
import io
import warnings
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.base import BaseEstimator
from sklearn.inspection import permutation_importance

import bpfast
from bpfast.inspection.partial_dependence import compute_partial_dependence
from bpfast.kernels.tiled import inference
from bpfast.metrics import ranking


def make_houses(row_count, seed):
    """Return a table in which `price` depends on `area` and `town`, but not on `noise`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"id": np.arange(row_count) + 100})
    frame["area"] = rng.uniform(40, 200, row_count)
    frame["noise"] = rng.normal(size=row_count)
    frame["town"] = rng.choice(["Ulm", "Bern", "Graz"], row_count)
    frame["price"] = 3 * frame.area + 90 * (frame.town == "Bern") + 20 * rng.normal(size=row_count)
    return frame


@pytest.fixture(scope="module")
def price_model():
    with pytest.warns(UserWarning, match="Left out column 'id'"):
        return bpfast.train(make_houses(800, 0), target="price")


def make_random_model(input_count, class_count, output_activation, seed):
    network = bpfast.Network((input_count, 4, class_count), "tanh", output_activation)
    return bpfast.Model.from_weights(network, 2 * network.random_weights(seed), range(class_count))


@settings(max_examples=25)
@given(
    st.integers(2, 5), st.sampled_from(["softmax", "sigmoid"]), st.booleans(), st.integers(0, 999)
)
def test_classification_metrics_match_sklearn(class_count, output_activation, is_weighted, seed):
    rng, model = (
        np.random.default_rng(seed),
        make_random_model(2, class_count, output_activation, seed),
    )
    X, y = rng.integers(-3, 3, (200, 2)) + 0.0, rng.permutation(200) % class_count  # Scores tie.
    weight_options = {"sample_weight": rng.random(200) if is_weighted else None}
    result, probabilities = model.evaluate(X, y, **weight_options), model.predict_proba(X)
    scores, average = (
        (probabilities[:, 1], "binary") if class_count == 2 else (probabilities, "macro")
    )
    assert result.auc == pytest.approx(
        metrics.roc_auc_score(y, scores, multi_class="ovr", **weight_options)
    )
    assert result.f1 == pytest.approx(
        metrics.f1_score(y, model.predict(X), average=average, **weight_options)
    )
    assert result.log_loss == pytest.approx(metrics.log_loss(y, probabilities, **weight_options))
    assert result.brier == pytest.approx(metrics.brier_score_loss(y, scores, **weight_options))
    assert result.baseline == pytest.approx(
        max(np.average(y == n, weights=weight_options["sample_weight"]) for n in range(class_count))
    )


def test_multi_output_metrics_match_sklearn():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 3))
    y = (X[:, :2] + rng.normal(size=(300, 2))) * [1, 50]
    model = bpfast.train(X, y, lam=1, iters=10)
    result, predictions = model.evaluate(X, y), model.predict(X)
    assert result.mae == pytest.approx(metrics.mean_absolute_error(y, predictions))
    reference_metrics = {
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
    }
    for name, compute_metric in reference_metrics.items():
        expected = compute_metric(y, predictions, multioutput="raw_values")
        assert result.by_output[name] == pytest.approx(expected)

    y = (y > -0.5).astype(int)
    model = bpfast.train(X, y, lam=1, iters=10)
    result, probabilities = model.evaluate(X, y), model.predict_proba(X)
    assert result.by_output["auc"] == pytest.approx(
        metrics.roc_auc_score(y, probabilities, average=None)
    )
    assert result.f1 == pytest.approx(metrics.f1_score(y, model.predict(X), average="macro"))
    assert result.log_loss == pytest.approx(metrics.log_loss(y.ravel(), probabilities.ravel()))
    assert result.baseline == np.unique(y, axis=0, return_counts=True)[1].max() / 300


def test_binned_auc_approximates_exact_auc(monkeypatch):
    rng, model = np.random.default_rng(0), make_random_model(2, 2, "softmax", 0)
    X = rng.normal(size=(40_000, 2))
    y = rng.random(40_000) < model.predict_proba(X)[:, 1]
    exact_auc = model.evaluate(X, y.astype(int)).auc
    monkeypatch.setattr(ranking, "MAX_EXACT_ITEMS", 4000)
    monkeypatch.setattr(inference, "MAX_BLOCK_ITEMS", 2**14)
    assert 0 < abs(model.evaluate(X, y.astype(int)).auc - exact_auc) < 1e-3


@pytest.mark.parametrize("options", [(), ("--lambda", "auto")], ids=["ensemble", "single network"])
class TestHeldOutScores:
    """Each leakage test has a control: the same features, with a label that can be learned."""

    @pytest.fixture
    def train_on_case(self, run, shared, options):
        return lambda name, *flags: run("train", shared / "cases" / f"{name}.csv", *options, *flags)

    @pytest.fixture
    def train_on_control(self, run, shared, options):
        def train_with_learnable_label(name):
            frame = pd.read_csv(shared / "cases" / f"{name}.csv")
            frame["label"] = np.where(frame.a > frame.a.median(), "high", "low")
            frame.to_csv("control.csv", index=False)
            return run("train", "control.csv", *options, "--json")

        return train_with_learnable_label

    def test_duplicate_rows_do_not_inflate_accuracy(self, train_on_case, train_on_control):
        assert train_on_case("repeated-rows", "--json").json["held_out"]["accuracy"] < 0.62
        assert train_on_control("repeated-rows").json["held_out"]["accuracy"] > 0.8

    def test_autocorrelated_rows_do_not_inflate_accuracy(self, train_on_case, train_on_control):
        assert train_on_case("runs-in-time", "--json").json["held_out"]["accuracy"] < 0.65
        assert train_on_control("runs-in-time").json["held_out"]["accuracy"] > 0.8

    def test_report_flags_only_models_no_better_than_baseline(
        self, train_on_case, train_on_control
    ):
        assert "no better than always predicting 'ok'" in train_on_case("rare-class").stdout
        parity = train_on_case("parity6", "--json").json["held_out"]
        assert parity["accuracy"] > 0.9 or not parity["beats_baseline"]
        assert train_on_control("rare-class").json["held_out"]["beats_baseline"]

    def test_features_that_leak_the_target_rank_first_in_importance(self, train_on_case):
        ranked_features = list(train_on_case("sum-of-inputs", "--json").json["importance"])
        assert set(ranked_features[:2]) == {"members", "guests"}


def test_training_accuracy_is_not_reported_as_held_out(run, shared):
    arguments = "train", shared / "cases" / "noise-labels.csv", "--lambda", 0.1
    assert "training accuracy 100.00%" in run(*arguments).stdout
    assert run(*arguments, "--json").json["held_out"] is None


def test_train_prints_held_out_score_first_and_uses_evaluate_json_keys(run):
    make_houses(300, 0).to_csv("h.csv", index=False)
    text = run("train", "h.csv").stdout
    assert text.index("held-out R2") < text.index("baseline") < text.index("training R2")
    held_out = run("train", "h.csv", "--json").json["held_out"]
    evaluation = run("evaluate", "model.npz", "h.csv", "--json").json
    assert evaluation.keys() <= held_out.keys() and held_out["examples"] == 300


@pytest.mark.parametrize("options", [{}, {"lam": "auto"}, {"lam": 0.1, "validation": 0.4}], ids=str)
def test_held_out_rmse_and_interval_coverage_match_test_data(options):
    model = bpfast.train(make_houses(1500, 0).drop(columns="id"), target="price", **options)
    test_frame = make_houses(5000, 1)
    assert model.held_out.rmse == pytest.approx(model.evaluate(test_frame).rmse, rel=0.08)
    for level in 0.5, 0.9:
        low, high = model.predict_interval(test_frame, level)
        assert np.mean((low < test_frame.price) & (test_frame.price < high)) == pytest.approx(
            level, abs=0.04
        )


def test_intervals_widen_where_ensemble_members_disagree():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (1000, 2))
    X = X[np.hypot(*X.T) > 0.7]
    model = bpfast.train(X, np.sin(4 * X[:, 0]) * np.cos(3 * X[:, 1]))
    low, high = model.predict_interval([[0, 0], [0.7, 0.6]])
    assert (high - low)[0] > 3 * (high - low)[1]


def test_predict_interval_without_held_out_rows_suggests_validation():
    with pytest.raises(bpfast.InputError, match="validation"):
        bpfast.train([[0.0], [1], [2]], [0.5, 1, 2], lam=1).predict_interval([[1.0]])


def test_out_of_range_warning_counts_and_identifies_rows(price_model, run):
    test_frame = make_houses(70_000, 1)
    test_frame["noise"] = 0.0
    with warnings.catch_warnings(action="error"):
        price_model.predict(test_frame)
    test_frame.loc[[3, 69_000], "area"] = 900, -400
    for predict in price_model.predict, price_model.predict_interval:
        with pytest.warns(
            UserWarning, match=r"2 rows far .* example 3 \(area is 900.*example 69000"
        ):
            predict(test_frame)
    price_model.save("m.npz")
    test_frame[:9].to_csv("new.csv", index=False)
    assert "row 5 (area is 900" in run("predict", "m.npz", "new.csv").stderr


def test_records_series_and_dicts_predict_like_frame_rows(price_model):
    test_frame = make_houses(4, 1)
    expected, records = price_model.predict(test_frame), test_frame.to_dict("records")
    assert price_model.predict(records) == pytest.approx(expected)
    assert price_model.predict(test_frame.iloc[1]) == pytest.approx(expected[1:2])
    assert price_model.predict(test_frame.to_dict("list")) == pytest.approx(expected)
    assert price_model.predict(
        {name: str(value) for name, value in records[2].items()}
    ) == pytest.approx(expected[2:3])
    with pytest.raises(bpfast.InputError, match=r"lacks columns.*'area'"):
        price_model.predict({"town": "Ulm", "noise": 0})


def test_missing_target_values_warn_and_unknown_target_column_raises():
    frame = make_houses(50, 0)
    frame.loc[7, "price"] = np.nan
    with pytest.warns(UserWarning, match="1 row with no 'price'"):
        model = bpfast.train(frame, target="price", keep="id", lam=1)
    assert [column.name for column in model.schema.inputs] == ["id", "area", "noise", "town"]
    with pytest.raises(bpfast.InputError, match="no column 'cost'"):
        bpfast.train(frame, target="cost")


def test_prediction_csv_has_ids_target_name_probabilities_and_intervals(run, price_model):
    make_houses(200, 0).to_csv("h.csv", index=False)
    run("train", "h.csv", "--target", "town")
    header, first_row, *_ = csv.reader(io.StringIO(run("predict", "model.npz", "h.csv").stdout))
    assert header == [
        "id",
        "town",
        "probability",
        *(f"probability of {t}" for t in ("Bern", "Graz", "Ulm")),
    ]
    actual = run("predict", "model.npz", "h.csv", "--json").json
    expected = bpfast.load("model.npz").predict_proba(make_houses(200, 0))
    assert np.array(actual["class_probabilities"]) == pytest.approx(expected, abs=1e-5)
    assert first_row[0] == "100" and list(map(float, first_row[3:])) == pytest.approx(
        expected[0], abs=1e-5
    )
    price_model.save("p.npz")
    for _ in range(2):  # The second run overwrites the output of the first.
        run("predict", "p.npz", "h.csv", "--interval", 0.8, "--out", "p.csv")
    written = pd.read_csv("p.csv")
    assert list(written) == ["id", "price", "low", "high"]
    expected_bounds = np.column_stack(price_model.predict_interval(make_houses(200, 0), 0.8))
    assert written[["low", "high"]].to_numpy() == pytest.approx(expected_bounds)


def test_permutation_importance_matches_sklearn(price_model):
    test_frame = make_houses(3000, 1)
    X, y = test_frame[["area", "noise", "town"]], test_frame.price

    class FittedEstimator(BaseEstimator):
        def fit(self, X, y):
            return self

        def score(self, X, y):
            return -price_model.evaluate(X, y).loss

    expected = permutation_importance(FittedEstimator(), X, y, random_state=0).importances_mean
    actual = bpfast.importance(price_model, X, y)
    assert list(actual) == ["area", "town", "noise"]
    assert [actual[name] for name in X] == pytest.approx(expected, rel=0.06, abs=1e-3)


def test_partial_dependence_recovers_numeric_and_categorical_coefficients(price_model):
    for X in make_houses(300, 1), None:
        area, town = (compute_partial_dependence(price_model, name, X) for name in ("Area", "town"))
        assert np.polyfit(area.grid, area.means[:, 0], 1)[0] == pytest.approx(3, rel=0.03)
        assert town.grid[0] == "Bern" and town.means[0] - town.means[1] == pytest.approx(
            90, rel=0.1
        )


def test_tune_extends_default_grid_but_not_explicit_grid():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 30))
    result = bpfast.tune(X, rng.normal(size=60), hidden=[0], iters=30)
    assert result.best.lam > 10 and result.best.spread > 0
    assert result.model.held_out.score == pytest.approx(result.best.score)
    explicit_grid = bpfast.tune(X, rng.normal(size=60), hidden=[0], lam=[1, 10])
    assert max(row.lam for row in explicit_grid.table) == 10


@pytest.mark.parametrize("target", ["price", "town", "price,area"])
def test_plots_show_column_names_verbatim(run, target):
    make_houses(120, 0).rename(columns={"noise": "$x$"}).to_csv("h.csv", index=False)
    run("train", "h.csv", "--target", target)
    for command, *arguments in (
        ("hidden",),
        ("mistakes", "h.csv"),
        ("importance",),
        ("effect", "--column", "$x$"),
    ):
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            run("show", command, "model.npz", *arguments, "--out", "p.svg")
        assert "$x$<" in Path("p.svg").read_text()
