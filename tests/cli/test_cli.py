"""The commands, end to end: reports, plots, error messages and help examples."""

import re
import shlex
from pathlib import Path

import click
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.io import savemat
from sklearn import datasets
from sklearn.metrics import confusion_matrix

import bpfast
from bpfast.cli import cli
from bpfast.network import unroll_layers
from bpfast.plots import common as plots_common

DATA_NAMES = ["wine.csv", "diabetes.csv", "digits"]
COMMANDS = [cli, *cli.commands.values(), *cli.commands["show"].commands.values()]


@pytest.fixture
def csv_files(run):
    """Write a classification and a regression table to the working directory."""
    wine = datasets.load_wine(as_frame=True).frame
    # Invalid matplotlib mathtext and a terminal escape sequence: both must be escaped.
    class_names = np.array(["$a^$", "\x1b[2Jb", "c"])
    wine.assign(target=class_names[wine.target]).to_csv("wine.csv", index=False)
    datasets.load_diabetes(as_frame=True, scaled=False).frame.to_csv("diabetes.csv", index=False)


@pytest.fixture
def render_plot(run, monkeypatch):
    """Return a function that runs `bpfast show` and returns the main axes of the saved figure."""
    saved_plots = []
    write_figure = plots_common.write_figure

    def record_figure(figure, *arguments):
        saved_plots.append(figure)
        write_figure(figure, *arguments)

    def run_show_command(*arguments):
        run("show", *arguments, "--out", "plot.png")
        assert np.asarray(Image.open("plot.png").convert("L")).std() > 10
        return saved_plots.pop().axes[0]

    monkeypatch.setattr(plots_common, "write_figure", record_figure)
    return run_show_command


def train_and_load(run, data_name):
    """Train `model.npz` for 5 iterations, so that it still makes errors. Return (model, X, y)."""
    run("train", data_name, "--lambda", 1, "--iters", 5, "--hidden", 9)
    model = bpfast.load("model.npz")
    X, y = bpfast.load_digits() if data_name == "digits" else bpfast.read(data_name)
    return model, X, y


def get_captions(axes, data_name):
    """Return the caption of each example in an image grid or a heat map."""
    texts = axes.texts if data_name == "digits" else axes.get_yticklabels()
    return [text.get_text() for text in texts]


def get_grid_image(axes, index, column_count, cell_height):
    """Return image `index` from a grid of 20x20 images with 2 pixels of horizontal padding."""
    row, column = divmod(index, column_count)
    top = row * cell_height
    left = 2 + column * 22
    return np.asarray(axes.images[0].get_array())[top : top + 20, left : left + 20, 0]


def test_train_saves_a_model_that_evaluate_and_predict_load(run):
    first_run = run("train", "--lambda", 1, "--iters", 50)
    for term in "cost", "accuracy", "time", "model.npz", "tiled", "lbfgs":
        assert term in first_run.stdout
    first_model_bytes = Path("model.npz").read_bytes()

    second_run = run("train", "--lambda", 1, "--iters", 5, "--json")
    assert "renamed model.1.npz" in second_run.stderr
    assert Path("model.1.npz").read_bytes() == first_model_bytes
    expected_keys = {"accuracy", "lambda", "iterations", "evaluations", "seconds", "stop", "model"}
    assert expected_keys <= second_run.json.keys()

    assert run("evaluate", "model.npz", "--json").json["cost"] == second_run.json["cost"]
    labels = run("predict", "model.1.npz", "digits", "--json").json["labels"]
    assert labels[::1000] == [0, 2, 4, 6, 8]


def test_train_backs_up_the_checkpoint_of_a_crashed_run(run):
    Path("model.checkpoint.npz").write_text("previous checkpoint")
    assert "renamed model.checkpoint.1.npz" in run("train", "--iters", 2).stderr
    assert Path("model.checkpoint.1.npz").read_text() == "previous checkpoint"
    assert not Path("model.checkpoint.npz").exists()


def test_default_plot_name_does_not_overwrite_an_existing_file(run):
    Path("data.png").write_text("user data")
    assert "data.1.png" in run("show", "data").stderr
    assert Path("data.png").read_text() == "user data"


def test_commands_reproduce_the_course_reference_values(run, shared):
    paths = [shared / "ex4/ex4weights.mat", shared / "ex4/ex4data1.mat"]
    report = run("evaluate", *paths, "--lambda", 3, "--json").json
    assert report["cost"] == pytest.approx(0.576051246950131)
    assert report["loss"] == pytest.approx(0.287629165161317)
    assert run("predict", *paths, "--json").json["labels"][0] == 10
    assert run("check", *paths, "--json").json["relative_difference"] < 1e-9

    trace_output = run("trace", *paths, "--example", 1200).stdout
    for term in "a1", "z2", "δ3", "δ2", "Δ1", "(25x401)", "Step 5":
        assert term in trace_output

    ex4_output = run("ex4", shared / "ex4").stdout
    for value in "0.383770      0.383770", "2.146359815", "97.52%":
        assert value in ex4_output
    assert Path("ex4-pictures/hidden.png").exists()


def test_check_fails_when_the_activation_derivative_is_incorrect(run, monkeypatch):
    assert run("check", "--lambda", 3, "--json").json["cost"] == pytest.approx(2.146359815024359)
    monkeypatch.setitem(bpfast.kernels.vectorised.ACTIVATIONS, 0, (bpfast.sigmoid, lambda a: a))
    assert "FAILED" in run("check", status=1).stdout


@pytest.mark.parametrize(
    ("modify_gradient", "expected_pattern"),
    [
        pytest.param(lambda G, T, W: G, "is correct", id="correct"),
        pytest.param(
            lambda G, T, W: G + 3 / 5000 * (T - W),
            "bias column is regularised",
            id="regularised-bias",
        ),
        pytest.param(lambda G, T, W: G - 3 / 5000 * W, "λ term is left out", id="unregularised"),
        pytest.param(lambda G, T, W: 5000 * G, "1/m is left out", id="sum-instead-of-mean"),
        pytest.param(
            lambda G, T, W: G.ravel().reshape(G.shape, order="F"), "unrolled by row", id="row-major"
        ),
        pytest.param(
            lambda G, T, W: G * (1.01 if len(G) == 25 else 1),
            r"Theta1 differs.*\nTheta2 matches",
            id="scaled-first-layer",
        ),
    ],
)
def test_check_diagnoses_errors_in_a_gradient_file(
    run, digits, digits_model, modify_gradient, expected_pattern
):
    """G is a layer's gradient for λ = 3, m = 5000; T its weights; W is T with a zero bias column."""
    digits_model.save("m.npz")
    network = digits_model.network
    _, gradient = bpfast.Objective(network, *digits, lam=3)(digits_model.theta)
    modified_layers = []
    for G, T in zip(network.layers(gradient), network.layers(digits_model.theta), strict=True):
        W = T.copy()
        W[:, 0] = 0
        modified_layers.append(modify_gradient(G, T, W))
    np.savetxt("g.txt", unroll_layers(modified_layers), "%.8e")

    expected_status = 0 if expected_pattern == "is correct" else 1
    result = run("check", "m.npz", "--gradient", "g.txt", "--lambda", 3, status=expected_status)
    assert re.search(expected_pattern, result.stdout)


def test_layer_sizes_of_unrolled_weights_are_inferred_from_the_data(run):
    X, y = datasets.load_iris(return_X_y=True)
    model = bpfast.train(X, y, hidden=6, lam=1, scale="none")
    savemat("weights.mat", {"nn_params": model.theta})
    savemat("data.mat", {"X": X, "y": y + 1})
    report = run("evaluate", "weights.mat", "data.mat", "--json").json
    assert report["cost"] == pytest.approx(model.history[-1])


@pytest.mark.parametrize("data_name", DATA_NAMES)
def test_commands_accept_classification_regression_and_image_data(
    run, csv_files, render_plot, data_name
):
    report = run("train", data_name, "--iters", 20, "--validation", 0.2, "--json").json
    if data_name == "diabetes.csv":
        assert {"rmse", "r2"} <= report.keys()
    else:
        assert report["validation"]["accuracy"] > 0.85

    render_plot("data", data_name)
    render_plot("hidden", "model.npz")
    render_plot("curve", "model.npz")
    render_plot("confusion", "model.npz", data_name)
    render_plot("mistakes", "model.npz", data_name)

    for command in [
        f"evaluate model.npz {data_name}",
        f"predict model.npz {data_name}",
        f"trace model.npz {data_name}",
        f"explain model.npz {data_name} --example 3 --train {data_name} --out plot.png",
        f"audit {data_name} --plot plot.png",
        f"train {data_name} --init model.npz --validation {data_name} --optimizer adam --iters 2",
    ]:
        result = run(*command.split())
        assert result.stdout, command
        assert not re.search(r"[\x1b\r]", result.output), command

    tuning = run(
        "tune", data_name, "--lambda", "0.1,1000", "--hidden", 5, "--iters", 20, "--json"
    ).json
    assert tuning["best"] == min(tuning["table"], key=lambda row: row["loss"])
    assert Path(tuning["plot"]).exists()


def test_data_plot_shows_standardised_rows_with_their_labels(run, render_plot):
    X = np.random.default_rng(0).normal(5, 3, size=(30, 4))
    np.savez("data.npz", X=X, y=np.arange(30))  # Each label is its row's index.
    axes = render_plot("data", "data.npz")
    row_indices = [int(caption) for caption in get_captions(axes, "data.npz")]
    assert sorted(row_indices) == list(range(30))
    z_scores = (X - X.mean(axis=0)) / X.std(axis=0)
    np.testing.assert_allclose(axes.images[0].get_array(), z_scores[row_indices], atol=1e-6)


def test_data_plot_shows_upright_images_with_their_labels(render_plot, digits):
    X, y = digits
    axes = render_plot("data", "digits")
    captions = get_captions(axes, "digits")
    assert len(captions) == 100
    for index in 0, 37, 99:
        pixels = get_grid_image(axes, index, column_count=10, cell_height=26).ravel(order="F")
        distances = abs(X.clip(0, 1) - pixels).max(axis=1)
        assert distances.min() < 1e-6
        assert captions[index] == str(y[distances.argmin()])


@pytest.mark.parametrize("data_name", DATA_NAMES)
def test_hidden_plot_shows_the_first_layer_weights(run, csv_files, render_plot, data_name):
    model, _, _ = train_and_load(run, data_name)
    weights = model.network.layers(model.theta)[0][:, 1:]
    axes = render_plot("hidden", "model.npz")
    if data_name == "digits":
        for unit, unit_weights in enumerate(weights):
            expected = 0.5 + unit_weights / abs(unit_weights).max() / 2
            image = get_grid_image(axes, unit, column_count=3, cell_height=22)
            np.testing.assert_allclose(image.ravel(order="F"), expected, atol=1e-6)
    else:
        np.testing.assert_allclose(axes.images[0].get_array(), weights)


def test_curve_plot_shows_the_training_cost_and_validation_loss(run, render_plot):
    run("train", "--lambda", 1, "--iters", 5, "--validation", 0.2)
    model = bpfast.load("model.npz")
    training_line, validation_line = render_plot("curve", "model.npz").lines
    np.testing.assert_array_equal(training_line.get_xdata(), [1, 2, 3, 4, 5])
    np.testing.assert_array_equal(training_line.get_ydata(), model.history)
    np.testing.assert_array_equal(validation_line.get_ydata(), model.validation_history)


@pytest.mark.parametrize("data_name", DATA_NAMES)
def test_confusion_plot_shows_targets_against_predictions(run, csv_files, render_plot, data_name):
    model, X, y = train_and_load(run, data_name)
    predictions = model.predict(X)
    axes = render_plot("confusion", "model.npz", data_name)
    if data_name == "diabetes.csv":
        np.testing.assert_allclose(axes.lines[0].get_xydata(), np.column_stack([y, predictions]))
    else:
        expected_counts = confusion_matrix(y, predictions)
        np.testing.assert_allclose(axes.images[0].get_array(), np.log1p(expected_counts))
        cell_counts = [int(text.get_text()) for text in axes.texts]
        assert cell_counts == expected_counts[expected_counts > 0].tolist()


def test_mistakes_plot_shows_misclassified_examples(run, render_plot):
    model, X, y = train_and_load(run, "digits")
    predictions = model.predict(X)
    captions = get_captions(render_plot("mistakes", "model.npz", "digits"), "digits")
    assert len(set(captions)) == 60
    for caption in captions:
        row = int(caption.split("#")[1])
        assert y[row] != predictions[row]
        assert caption == f"{y[row]} → {predictions[row]}\n#{row}"


def test_mistakes_plot_shows_the_largest_residuals(run, csv_files, render_plot):
    model, X, y = train_and_load(run, "diabetes.csv")
    captions = get_captions(render_plot("mistakes", "model.npz", "diabetes.csv"), "diabetes.csv")
    row_indices = [int(caption.split("#")[1]) for caption in captions]
    assert row_indices == np.argsort(-abs(y - model.predict(X)))[:30].tolist()


def test_audit_reports_the_source_file_row_of_a_mislabelled_example(run):
    frame = datasets.load_wine(as_frame=True).frame
    frame.loc[2, "target"] = np.nan  # A skipped row must not shift the later indices.
    frame.loc[10, "target"] = 2  # The true class is 0.
    Path("t.csv").write_text("Wines\n\n" + frame.to_csv(index=False))
    top_suspect = run("audit", "t.csv", "--json").json["suspects"][0]
    assert (top_suspect["example"], top_suspect["row"]) == (10, 14)
    assert (top_suspect["label"], top_suspect["suggested"]) == (2, 0)
    assert pd.read_csv("audit.csv").example[0] == 10


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train missing.csv", "cannot read missing.csv"),
        ("train --lambda -1", "0 or more"),
        ("train --hidden 25,x", "such as 25 or 64,32"),
        ("train --hidden 900000,900000", "GB of memory"),
        ("train missing.csv --out missing/m.npz", "cannot write missing/m.npz"),
        ("train wine.csv --out wine.csv", "would be lost"),
        ("train wine.csv --out diabetes.csv", "not written by bpfast"),
        ("train wine.csv --target colour", "no column 'colour'"),
        ("train wine.csv --task regress", "regression needs numbers"),
        ("train m.npz", "is a model, where data was expected"),
        ("train --resume", "no run to resume"),
        ("evaluate wine.csv", "neither a bpfast model"),
        ("evaluate m.npz wine.csv", "takes 400 inputs"),
        ("trace m.npz --example 5000", "examples 0 to 4999"),
        ("export m.npz m.h5", ".mat, .onnx, .c"),
        ("show data --out data.doc", ".png, .svg or .pdf"),
    ],
)
def test_invalid_command_reports_the_cause(run, csv_files, digits_model, command, message):
    digits_model.save("m.npz")
    is_usage_error = command in ("train --lambda -1", "train --hidden 25,x")
    assert message in run(*command.split(), status=2 if is_usage_error else 1).stderr


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_help_example_parses_and_invokes_its_command(run, monkeypatch, command):
    invoked_commands = []

    def record_invocation(**_):
        invoked_commands.append(click.get_current_context().command)

    # Click parses and validates the arguments as usual, but no command body runs.
    for stubbed_command in COMMANDS:
        monkeypatch.setattr(stubbed_command, "callback", record_invocation)
    Path("machine-learning-ex4/ex4").mkdir(parents=True)  # The parser requires it to exist.

    program, *arguments = shlex.split(command.epilog.removeprefix("Example: "))
    assert program == "bpfast"
    run(*arguments)
    assert command in invoked_commands


def test_per_example_traces_sum_to_the_batch_gradient(run):
    X = np.random.default_rng(0).normal(size=(4, 3))
    y = np.array([0, 1, 2, 1])
    np.savez("d.npz", X=X, y=y)
    model = bpfast.train(X, y, hidden=(4, 2), lam=3, iters=2, scale="none")
    model.save("m.npz")
    traces = [run("trace", "m.npz", "d.npz", "--example", row, "--json").json for row in range(4)]
    _, gradient = bpfast.Objective(model.network, X, y, 3)(model.theta)
    for layer, expected in enumerate(model.network.layers(gradient), 1):
        # D is one example's Δ / m plus the regularisation term, so it is counted only once.
        remaining_sum = sum(np.array(trace[f"Δ{layer}"]) for trace in traces[1:])
        np.testing.assert_allclose(traces[0][f"D{layer}"] + remaining_sum / 4, expected, atol=1e-14)
