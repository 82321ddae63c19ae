"""Edge cases of the reader. Most input files are in the `cases` reference directory."""

import numpy as np
import pytest
from scipy import sparse

import bpfast
from bpfast import InputError
from bpfast.errors import AmbiguousInputError

pytestmark = pytest.mark.quick

FAST_TRAINING_OPTIONS = "--lambda", 0.01, "--iters", 200


@pytest.fixture
def cases_directory(shared):
    return shared / "cases"


@pytest.mark.parametrize(
    ("name", "shape", "label", "classes"),
    [
        ("stray-quote.csv", (200, 6), "label", ["x", "y"]),
        ("ditto-marks.tsv", (200, 6), "label", ["x", "y"]),
        ("late-column/*.csv", (220, 2), "label", ["x", "y"]),
        ("average-category.csv", (90, 4), "price", None),
        ("parquet-by-label", (60, 2), "label", ["a", "b"]),
        ("parquet-by-label/*/*.parquet", (60, 2), "label", ["a", "b"]),
        ("train-test-structs.mat", (80, 3), "train.y", None),
        ("train-test-structs-v7.3.mat", (80, 3), "train.y", None),
        ("train-and-test.mat", (40, 3), "y", None),
        ("weight-with-unit.csv", (120, 2), "weight", None),
        ("one-hot-tail.txt", (60, 12), [12, 13, 14], [0, 1]),
        ("stray-commas.csv", (60, 3), "level", None),
        ("salary-then-exited.csv", (60, 4), "Exited", [0, 1]),
        ("count-first-binary-last.csv", (60, 8), 8, [0, 1]),
        ("toolbox-x-t.mat", (60, 1), "t", None),
        ("toolbox-xt-wide-target.mat", (60, 1), "t", None),
        ("toolbox-input-target.mat", (60, 1), "target", None),
        ("one-matrix-by-column.mat", (60, 3), 3, [0, 1]),
        ("cell-labels-v7.3.mat", (80, 3), "y", ["cat", "dog"]),
        ("char-labels-v7.3.mat", (80, 3), "y", ["cat", "dog"]),
        ("weka-syntax.arff", (30, 2), "class", ["a", "b"]),
        ("single-quotes.csv", (60, 3), 3, [-1, 1]),
        ("row-names-with-gap.csv", (60, 3), "sick", [0, 1]),
        ("full.libsvm", (60, 4), "y", [0, 1]),
        ("ragged.libsvm", (60, 3), "y", [0, 1]),
        ("fann.train", (60, 3), "y", [0, 1]),
        ("records.jsonl", (60, 2), "label", [0, 1]),
        ("one-table.zip", (60, 3), "label", [0, 1]),
        ("xy-beside-object.mat", (60, 3), "y", [0, 1]),
        ("sparse-v7.3.mat", (60, 8), "y", None),
    ],
)
def test_file_has_the_expected_shape_target_and_classes(
    cases_directory, name, shape, label, classes
):
    data = bpfast.read(cases_directory / name)
    assert (data.X.shape, data.label) == (shape, label)
    assert classes is None or np.unique(data.y).tolist() == classes
    assert sparse.issparse(data.X) == ("libsvm" in name or "sparse" in name)


@pytest.mark.parametrize(
    ("name", "target", "row_count"),
    [
        ("label-first-all-words.csv", "type", 60),
        ("label-in-middle.csv", "default", 60),
        ("split-flag-last.csv", "growth", 60),
        ("year-first.csv", "dust", 200),
        ("class-id-last.csv", "class_id", 120),
        ("numbered-header.csv", "2", 60),
        ("matrix-per-class.mat", "cats,dogs", 40),
    ],
)
def test_ambiguous_target_raises_and_the_suggested_target_resolves_it(
    cases_directory, name, target, row_count
):
    with pytest.raises(AmbiguousInputError, match=f"target='{target}'") as exception_info:
        bpfast.read(cases_directory / name)
    assert target in exception_info.value.choices
    assert len(bpfast.read(cases_directory / name, target=target).y) == row_count


@pytest.mark.parametrize(
    "name", ["train-test-structs.mat", "train-test-structs-v7.3.mat", "train-and-test.mat"]
)
def test_evaluate_uses_the_test_split_and_train_uses_the_training_split(run, cases_directory, name):
    training_row_count = run(
        "train", cases_directory / name, *FAST_TRAINING_OPTIONS, "--json"
    ).json["examples"]
    assert run("evaluate", "model.npz", cases_directory / name, "--json").json["examples"] == 20
    assert (
        run("train", cases_directory / name, "--init", "model.npz", "--json").json["examples"]
        == training_row_count
    )


@pytest.mark.parametrize("name", ["dotted-thousands", "small-percent"])
def test_predict_uses_the_number_format_of_the_training_data(run, cases_directory, name):
    run("train", cases_directory / f"{name}.csv", *FAST_TRAINING_OPTIONS)
    result = run("predict", "model.npz", cases_directory / f"{name}-later.csv", "--json")
    assert result.json["labels"] == ["hi"]


def test_category_named_average_is_not_dropped_in_prediction(run, cases_directory):
    run("train", cases_directory / "average-category.csv", *FAST_TRAINING_OPTIONS)
    prediction_path = cases_directory / "average-category-later.csv"
    assert len(run("predict", "model.npz", prediction_path, "--json").json["values"]) == 5


def test_target_file_is_joined_on_id_columns_with_different_names(run, cases_directory):
    result = run(
        "train",
        cases_directory / "ids-x.csv",
        "--target-file",
        cases_directory / "ids-y.csv",
        "--json",
    )
    assert result.json["accuracy"] == 1


@pytest.mark.parametrize("options", [(), ("--lambda", 0.1), ("--lambda", 0.1, "--kernel", "loop")])
def test_single_outlier_does_not_degrade_accuracy(run, cases_directory, options):
    assert (
        run("train", cases_directory / "one-outlier.csv", *options, "--json").json["accuracy"]
        > 0.97
    )


def test_target_sentinel_requires_the_missing_option_which_the_model_stores(run, cases_directory):
    path = cases_directory / "sentinel.csv"
    assert "--missing -200" in run("train", path, status=1).stderr
    assert (
        run("train", path, "--missing", "", *FAST_TRAINING_OPTIONS, "--json").json["examples"]
        == 200
    )
    assert run("train", path, "--missing", -200, "--json").json["r2"] > 0.99
    assert run("evaluate", "model.npz", path, "--json").json["examples"] == 189


def test_constant_training_column_does_not_affect_predictions(cases_directory):
    model = bpfast.train(bpfast.read(cases_directory / "constant-train.csv"))
    X, _ = bpfast.read(cases_directory / "constant-later.csv", model=model)
    assert np.array_equal(model.predict(X), model.predict(X * [1, 0, 1]))


def test_lambda_search_continues_past_the_first_local_minimum(cases_directory):
    assert bpfast.train(bpfast.read(cases_directory / "lambda-two-dips.csv"), lam="auto").lam == 3


def test_values_are_parsed_without_truncation(cases_directory):
    assert bpfast.read(cases_directory / "weka-syntax.arff").X[0, 0] == 0.75
    assert bpfast.read(cases_directory / "weight-with-unit.csv").y[0] == 60.81
    assert bpfast.read(cases_directory / "ragged.libsvm").X[[0]].toarray().tolist() == [
        [0.906, 0, 0.319]
    ]


def test_sparse_matrix_is_read_with_a_separate_target_file(cases_directory, tmp_path):
    X, y = bpfast.read(cases_directory / "sparse-v7.3.mat")
    sparse.save_npz(tmp_path / "X.npz", X.tocsc())
    np.save(tmp_path / "y.npy", y)
    reloaded = bpfast.read(tmp_path / "X.npz", target_file=tmp_path / "y.npy")
    assert (reloaded.X != X).nnz == 0
    assert X.nnz == 144
    assert np.array_equal(reloaded.y, y)


def test_weight_files_load_with_the_expected_sizes_or_report_the_cause(run, cases_directory):
    expected_sizes = {
        "layer?.csv": (400, 5, 10),
        "whole-number-weights.mat": (2, 2, 1),
        "name-between-weights.txt": (5, 4, 3),
    }
    assert {
        name: bpfast.load(cases_directory / name).network.sizes for name in expected_sizes
    } == expected_sizes
    assert (
        "a layer seems to be missing"
        in run("evaluate", cases_directory / "layer1.csv", status=1).stderr
    )
    with pytest.raises(InputError, match="unrolled by row"):
        bpfast.load(cases_directory / "unrolled-C.npy")


CATEGORICAL_CSV = "colour,size,buy\n" + "red,S,yes\nblue,M,no\ngreen,M,no\nblue,S,yes\n" * 10
TIME_SERIES_CSV = "t,v\n" + "".join(f"{n / 4},{n * n / 7:.3f}\n" for n in range(40))
NUMERIC_CSV = "a,b,c,label\n" + "1.5,2,3,x\n2.5,1,7,y\n" * 20


@pytest.mark.parametrize(
    ("preamble", "table", "footer"),
    [
        ("Exported,2024-01-03,\n", CATEGORICAL_CSV, ""),
        ("Shop survey,March,2024\n", CATEGORICAL_CSV, ""),
        ("Item,Item,Answer\n", CATEGORICAL_CSV, ""),
        ("Sample rate,100\nChannels,2\n\n", TIME_SERIES_CSV, ""),
        ("", NUMERIC_CSV, "\nSource: office, 2024\n"),
    ],
    ids=["export-date", "title", "column-groups", "metadata", "footnote"],
)
def test_lines_around_a_table_are_skipped_and_reported(tmp_path, preamble, table, footer):
    (tmp_path / "clean.csv").write_text(table)
    (tmp_path / "annotated.csv").write_text(preamble + table + footer)
    clean, annotated = (bpfast.read(tmp_path / name) for name in ("clean.csv", "annotated.csv"))
    assert annotated.schema == clean.schema
    assert (annotated.X == clean.X).all()
    assert (annotated.y == clean.y).all()
    assert "Skipped" in annotated.notes[0]


def test_category_named_total_is_kept_despite_a_coincidental_sum(tmp_path):
    csv_body = "Part,1,a\nPart,2,b\nTotal,3,a\n" + "Total,5,b\nPart,7,a\n" * 9
    (tmp_path / "t.csv").write_text("loss,size,label\n" + csv_body)
    assert len(bpfast.read(tmp_path / "t.csv").X) == 21


def test_booleans_in_a_numeric_column_are_parsed_as_1_and_0(tmp_path):
    (tmp_path / "t.csv").write_text(
        "flag,x,label\n" + "0,1,a\n1,2,b\n" * 20 + "TRUE,3,a\nfalse,4,b\n"
    )
    assert bpfast.read(tmp_path / "t.csv").X[-2:, 0].tolist() == [1, 0]


def test_training_value_range_disambiguates_the_thousands_separator(tmp_path):
    (tmp_path / "t.csv").write_text("pay,x,label\n" + "2500.5,1,a\n4100.25,2,b\n" * 10)
    (tmp_path / "later.csv").write_text("pay;x\n3.200;1\n")
    model = bpfast.train(bpfast.read(tmp_path / "t.csv"), lam=1, iters=1)
    assert bpfast.read(tmp_path / "later.csv", model=model).X.tolist() == [[3200, 1]]


def test_row_numbers_are_correct_across_chunks(tmp_path):
    (tmp_path / "t.csv").write_text("x,z,label\n" + "1.25,7,a\n2.75,8,b\n" * 150_000)
    assert bpfast.read(tmp_path / "t.csv").rows[-1] == 300_001
