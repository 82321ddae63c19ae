"""A command writes what its options ask for, and `--resume` continues only the same run."""

import io
import os
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import font_manager

import bpfast
from bpfast.plots.common import create_axes, write_figure
from bpfast.training.checkpoint import Checkpoint
from bpfast.training.monitor import TrainingMonitor


@pytest.fixture
def frame(run):
    frame = pd.DataFrame(
        np.random.default_rng(0).normal(size=(3000, 2)).round(3), columns=["width", "depth"]
    )
    frame["label"] = np.where(frame.width > frame.depth, "=u", "v")
    frame.to_csv("t.csv", index=False)
    return frame


@pytest.mark.parametrize(
    ("name", "read_table"),
    [("p.parquet", pd.read_parquet), ("p.csv.gz", pd.read_csv), ("p.tsv", pd.read_table)],
)
def test_predictions_have_the_format_of_their_suffix(run, frame, name, read_table):
    run("train", "t.csv", "--lambda", 1, "--iters", 9)
    run("predict", "model.npz", "t.csv", "--out", name)
    labels = read_table(name).iloc[:, 0].str.lstrip("'")
    assert labels.tolist() == bpfast.load("model.npz").predict(frame).tolist()
    assert ".parquet" in run("predict", "model.npz", "t.csv", "--out", "p.xlsx", status=1).stderr


def test_partial_dependence_plots_every_named_column(run, frame):
    run("train", "t.csv", "--lambda", 1, "--iters", 9)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        run(
            "show",
            "effect",
            "model.npz",
            "--column",
            "width",
            "--column",
            "depth",
            "--out",
            "p.svg",
        )
    assert all(f">{name}<" in Path("p.svg").read_text() for name in ("width", "depth"))


@pytest.mark.parametrize(("cost", "lam"), [(0.287629, 0), (0.383770, 1)])
def test_cost_check_finds_the_lambda(run, shared, cost, lam):
    paths = shared / "ex4/ex4weights.mat", shared / "ex4/ex4data1.mat"
    assert f"correct for λ = {lam}" in run("check", *paths, "--cost", cost).stdout


def raise_interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(("row", "column"), [(1234, 0), (2999, 1), (1, 2)])
def test_resume_refuses_an_edited_cell(run, frame, monkeypatch, row, column):
    with monkeypatch.context() as patch:
        patch.setattr(TrainingMonitor, "check_interrupted", raise_interrupt)
        run("train", "t.csv", "--lambda", 1, "--iters", 20, status=130)
    frame.iloc[row, column] = 0.123 if column < 2 else {"=u": "v", "v": "=u"}[frame.label[row]]
    frame.to_csv("t.csv", index=False)
    assert "other data" in run("train", "--resume", status=1).stderr


def test_run_killed_before_its_first_checkpoint_resumes(run, frame, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "remove_command", lambda _: None)  # A kill skips the clean-up.
        patch.setattr(TrainingMonitor, "attach_checkpoint", lambda *_: exit(137))
        run("train", "t.csv", "--lambda", 1, "--iters", 7, "--hidden", 3, status=137)
    run("train", "--resume")
    expected = bpfast.train(bpfast.read("t.csv"), lam=1, iters=7, hidden=3)
    assert np.array_equal(bpfast.load("model.npz").theta, expected.theta)
    assert sorted(path.name for path in Path().iterdir()) == ["model.npz", "t.csv"]


@pytest.mark.skipif(
    not Path("/sys/kernel").exists(), reason="it needs a directory that even root cannot write"
)
def test_streamed_model_needs_no_writable_directory(run, monkeypatch):
    monkeypatch.setattr("bpfast.training.monitor.SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr("bpfast.training.monitor.SAVE_SECONDS", 0)
    monkeypatch.chdir("/sys")
    assert (
        run("train", "--lambda", 1, "--iters", 5, "--out", os.devnull, "--json").json["iterations"]
        == 5
    )


def test_label_is_drawn_in_a_font_that_has_its_characters():
    character = "\N{MATHEMATICAL SCRIPT CAPITAL A}"  # Bundled in STIX, but not in DejaVu Sans.
    axes = create_axes(character, "x", "y")
    write_figure(axes.figure, io.BytesIO(), "png")
    paths = [
        font_manager.findfont(font_manager.FontProperties(family=[name]))
        for name in axes.title.get_fontfamily()
    ]
    has_glyph = [bool(font_manager.get_font(path).get_char_index(ord(character))) for path in paths]
    assert has_glyph == [False, True]


def test_label_that_resembles_a_formula_is_escaped_in_csv(run, frame):
    run("train", "t.csv", "--lambda", 1, "--iters", 9)
    run("predict", "model.npz", "t.csv", "--out", "p.csv")
    assert set(pd.read_csv("p.csv").iloc[:, 0]) == {"'=u", "v"}
