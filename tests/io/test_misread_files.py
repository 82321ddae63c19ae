"""Files in forms that are easy to misread, from `../shared/misread_files`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bpfast
from bpfast.errors import AmbiguousInputError, InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def files(shared):
    return shared / "misread_files"


def test_hand_edited_prices_survive_predict(run, files):
    shutil.copy(files / "houses-my-prices.csv", "prices.csv")
    run("train", files / "houses.csv", "--lambda", 1)
    run("predict", "model.npz", files / "houses.csv", "--out", "prices.csv", status=1)
    assert Path("prices.csv").read_bytes() == (files / "houses-my-prices.csv").read_bytes()


@pytest.mark.parametrize(
    ("name", "min_r2"), [("one-or-blank.csv", 0.95), ("gap-with-unit.csv", 0.9)]
)
def test_columns_with_missing_values_keep_their_information(files, name, min_r2):
    assert bpfast.train(bpfast.read(files / name)).held_out.r2 > min_r2


def test_id_column_never_becomes_a_feature(run, files):
    run("train", files / "id-shift.csv", "--target", "last", "--lambda", 1)
    message = run("predict", "model.npz", files / "id-shift-later.csv", status=1).stderr
    assert "ID" in message and "column 0" in message and "column 4 is absent" in message


def test_workbook_is_trained_on_one_sheet_and_evaluated_on_the_other(run, files):
    path = files / "train-test-sheets.xlsx"
    assert run("train", path, "--lambda", 1, "--json").json["examples"] == 100
    assert run("evaluate", "model.npz", path, "--json").json["examples"] == 40
    assert run("evaluate", "model.npz", path, "--sheet", "train", "--json").json["examples"] == 100
    assert "--sheet test" in run("evaluate", "model.npz", path, "--sheet", "none", status=1).stderr


def test_column_name_with_a_hash_matches_from_a_file_and_a_frame(files):
    model = bpfast.train(bpfast.read(files / "hash-header.csv"), lam=1)
    expected = model.predict([[3, 10]])
    later = files / "hash-header-later.csv"
    for data in bpfast.read(later, model=model), pd.read_csv(later):
        assert model.predict(data) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "shape", "class_count"),
    [
        ("orange-roles.tab", (60, 2), 2),
        ("na-is-a-category.arff", (60, 4), 2),
        ("with-bom.libsvm", (60, 3), 2),
        ("words-among-numbers.csv", (300, 2), 2),
    ],
)
def test_classification_file_has_expected_shape(files, name, shape, class_count):
    X, y = bpfast.read(files / name)
    assert (X.shape, len(np.unique(y))) == (shape, class_count)


@pytest.mark.parametrize(("name", "encoding"), [("shift-jis.csv", "cp932"), ("gbk.csv", "gbk")])
def test_encoding_is_asked_about_and_then_works(files, name, encoding):
    expected = pd.read_csv(files / name, encoding=encoding).iloc[:, -1].tolist()
    with pytest.raises(AmbiguousInputError, match="encoding="):
        bpfast.read(files / name)
    assert bpfast.read(files / name, encoding=encoding).y.tolist() == expected


def test_numbers_above_the_header_are_skipped(files):
    assert len(bpfast.read(files / "numbers-above-header.xlsx").y) == 80


def test_shifted_rows_are_refused_by_number(files):
    lines = (files / "shifted-cells.csv").read_text().splitlines()
    shifted = [str(number) for number, line in enumerate(lines, 1) if ",," in line]
    with pytest.raises(InputError, match=", row ".join(shifted)):
        bpfast.read(files / "shifted-cells.csv", target=3)


def test_declared_outputs_are_all_targets(files):
    X, y = bpfast.read(files / "declared-outputs.dt")
    assert (X.shape[1], y.shape[1]) == (3, 2)


@pytest.mark.parametrize(
    ("name", "choice"), [("multi-label.arff", "TAG_"), ("label-before-series.csv", "Brix")]
)
def test_ambiguous_target_is_asked_about(files, name, choice):
    with pytest.raises(AmbiguousInputError, match=choice):
        bpfast.read(files / name)


def test_binary_arff_attribute_is_one_feature(files):
    path = files / "multi-label.arff"
    attribute_count = path.read_text().lower().count("@attribute")
    assert bpfast.read(path, target="target").X.shape[1] == attribute_count - 1


def test_recoded_label_is_dropped_and_named(files):
    data = bpfast.read(files / "label-twice.csv")
    assert data.schema.input_names == ["length", "width"] and "'kind_code'" in str(data.notes)


def test_spreadsheet_errors_are_missing_values(files):
    data = bpfast.read(files / "error-cells.csv")
    assert len(data.y) == 400 and "3 missing values" in str(data.notes)


def test_censored_values_and_placeholders_are_read_and_named(files):
    path = files / "words-among-numbers.csv"
    data, cells = bpfast.read(path), pd.read_csv(path, dtype=str).lead
    assert (data.X[cells == "<0.5", 0] == 0.5).all() and (cells == "<0.5").any()
    assert "'<0.5'" in str(data.notes) and "'n.d.'" in str(data.notes)
    with pytest.raises(AmbiguousInputError, match="not a number"):
        bpfast.read(path, target="lead")


def test_nested_json_objects_become_dotted_columns(files):
    names = bpfast.read(files / "nested-records.json").schema.input_names
    assert names == ["features.length", "features.width"]


def test_single_json_record_may_hold_an_unused_list(files):
    model = bpfast.train(bpfast.read(files / "words-among-numbers.csv"), lam=1)
    data = bpfast.read(files / "one-record-with-list.json", model=model)
    assert np.array_equal(model.outputs(data), model.outputs([[1.2, 7.1]]))


@pytest.mark.parametrize(
    ("name", "format_name"), [("survey.dta", "Stata"), ("excel-biff2.xls", "Excel")]
)
def test_unsupported_format_is_named(files, name, format_name):
    with pytest.raises(InputError, match=f"{format_name}.*as CSV"):
        bpfast.read(files / name)
