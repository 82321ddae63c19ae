"""The reader uses or reports every row, column and file, and all formats give the same features."""

import bz2
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.io import savemat
from sklearn.datasets import dump_svmlight_file

import bpfast
from bpfast.errors import AmbiguousInputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

COLUMN_GENERATORS = {
    "size": lambda rng, row_count: rng.normal(size=row_count).round(2),
    "partly_missing": lambda rng, row_count: np.where(
        np.arange(row_count) % 3 == 1, np.nan, rng.random(row_count).round(2)
    ),
    "mostly_missing": lambda rng, row_count: np.where(
        np.arange(row_count) < row_count - 5, np.nan, rng.random(row_count).round(2)
    ),
    "grade": lambda rng, row_count: rng.choice(
        ["Good", "Average", "Total", "None", "#1", 'a "b'], row_count
    ),
    "id": lambda rng, row_count: [f"# {n}" for n in range(row_count)],
    "full_name": lambda rng, row_count: [f"Name {n}, of\nthe {n}th" for n in range(row_count)],
    "date": lambda rng, row_count: pd.date_range("2020-01-01", periods=row_count).strftime(
        "%Y-%m-%d"
    ),
    "all_missing": lambda rng, row_count: np.full(row_count, np.nan),
}


def write_parts(frame, path):
    """Write three CSV files, of which the second has no rows, and return their glob pattern."""
    for index, rows in enumerate([slice(7), slice(7, 7), slice(7, None)]):
        frame[rows].to_csv(path.with_name(f"part{index}.csv"), index=False)
    return path.with_name("part*.csv")


def write_zip(frame, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data/t.csv", frame.to_csv(index=False))


def write_arff(frame, path):
    attribute_types = {
        name: "real" if column.dtype.kind == "f" else "string" for name, column in frame.items()
    }
    header = "".join(
        f"@attribute {name} {attribute_type}\n" for name, attribute_type in attribute_types.items()
    )
    rows = (
        ",".join("?" if pd.isna(cell) else repr(cell) for cell in row)
        for row in frame.to_numpy().tolist()
    )
    path.write_text(f"@relation r\n{header}@data\n" + "\n".join(rows))


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "titled": lambda frame, path: path.write_text(
        "A title\n\n" + frame.to_csv(index=False) + "# the end\n"
    ),
    "decimal_comma": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=","),
    "bz2": lambda frame, path: path.write_bytes(
        bz2.compress(frame.to_csv(index=False, sep="\t").encode())
    ),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "json": lambda frame, path: frame.to_json(path, orient="records"),
    "arff": write_arff,
    "zip": write_zip,
    "parts": write_parts,
}


def write_table(frame, file_format, directory):
    """Write `frame` in `file_format`, and return the path or glob pattern to read."""
    path = directory / f"t.{file_format}"
    result = WRITERS[file_format](frame, path)
    return result if file_format == "parts" else path


@st.composite
def generate_frames(draw):
    """Draw a table with "size", "label" and a subset of the other columns, in random order."""
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    row_count = draw(st.integers(30, 60))
    optional_names = draw(st.sets(st.sampled_from(list(COLUMN_GENERATORS)[1:])))
    names = draw(st.permutations(["size", *sorted(optional_names)]))
    frame = pd.DataFrame({name: COLUMN_GENERATORS[name](rng, row_count) for name in names})
    labels = rng.choice(np.array(["cat", "dog", np.nan], object), row_count, p=[0.45, 0.45, 0.1])
    frame.insert(draw(st.integers(0, len(names))), "label", labels)
    return frame.assign(label_copy=labels) if draw(st.booleans()) else frame


@settings(max_examples=150)
@given(generate_frames(), st.sampled_from(list(WRITERS)))
def test_every_row_and_column_is_used_or_reported(tmp_path_factory, frame, file_format):
    path = write_table(frame, file_format, tmp_path_factory.mktemp("t"))
    data = bpfast.read(path)
    notes = " ".join(data.notes)
    labelled = frame.dropna(subset="label")
    skipped_row_count = sum(map(int, re.findall(r"Skipped (\d+) row", notes)))
    assert len(data.X) + skipped_row_count == len(frame)
    assert data.y.tolist() == labelled.label.tolist()
    used_columns = [column.name for column in data.schema.inputs]
    column_notes = " ".join(note for note in data.notes if "Left out col" in note)
    dropped_columns = re.findall(r"'(\w+)'", column_notes)
    assert sorted([*used_columns, *dropped_columns, data.label]) == sorted(frame)
    nonempty_columns = set(labelled.dropna(axis=1, how="all"))
    assert (
        set(used_columns)
        == {"size", "partly_missing", "mostly_missing", "grade"} & nonempty_columns
    )
    assert data.X[:, data.schema.input_names.index("size")].tolist() == labelled["size"].tolist()
    model = bpfast.train(data, lam=1, iters=1)
    assert len(bpfast.read(path, model=model, labels=False).X) == len(frame)


@settings(max_examples=100)
@given(
    generate_frames(),
    st.sampled_from(list(WRITERS)),
    st.sampled_from(list(WRITERS)),
    st.integers(0, 29),
)
def test_row_outputs_are_independent_of_file_format_and_other_rows(
    tmp_path_factory, frame, training_format, prediction_format, row
):
    directory = tmp_path_factory.mktemp("t")
    model = bpfast.train(
        bpfast.read(write_table(frame, training_format, directory)), lam=1, iters=1
    )
    expected = model.outputs(pd.read_csv(write_table(frame, "csv", directory)))
    for rows in slice(None), slice(row, row + 1):
        data = bpfast.read(
            write_table(frame[rows].drop(columns="label"), prediction_format, directory),
            model=model,
        )
        np.testing.assert_allclose(model.outputs(data.X), expected[rows], rtol=1e-12)
        assert data.y is None


@settings(max_examples=25)
@given(st.integers(0, 999), st.sampled_from(["mat", "npz", "libsvm", "fann"]))
def test_array_files_round_trip_and_report_unused_variables(tmp_path_factory, seed, file_format):
    rng = np.random.default_rng(seed)
    path = tmp_path_factory.mktemp("arrays") / f"a.{file_format}"
    X = rng.random((rng.integers(5, 40), rng.integers(1, 6))).round(2) + 1
    y = np.arange(len(X)) % 2
    unused_variables = {"weights": rng.random(len(X)), "Xtest": X[:2]}
    if file_format == "libsvm":
        dump_svmlight_file(X, y, str(path), zero_based=bool(seed % 2))
    elif file_format == "fann":
        pairs = (" ".join(map(str, row)) + f"\n{label}\n" for row, label in zip(X, y, strict=True))
        path.write_text(f"{len(X)} {X.shape[1]} 1\n" + "".join(pairs))
    elif file_format == "mat":
        savemat(path, {"X": X, "y": y, **unused_variables})
    else:
        np.savez(path, X=X, y=y, **unused_variables)
    data = bpfast.read(path)
    np.testing.assert_allclose(data.X.toarray() if file_format == "libsvm" else data.X, X)
    assert np.array_equal(data.y, y)
    expected_names = list(unused_variables) if file_format in ("mat", "npz") else []
    assert re.findall(r"'(\w+)'", " ".join(data.notes)) == expected_names


@settings(max_examples=10)
@given(
    st.lists(st.sampled_from(["png", "jfif", "avif", "tga", "txt", "broken.png", ""]), max_size=9)
)
def test_every_file_in_an_image_directory_is_used_or_reported(tmp_path_factory, suffixes):
    directory = tmp_path_factory.mktemp("images")
    unreadable_paths = []
    # The first two files give each class one readable image.
    for index, suffix in enumerate(["png", "png", *suffixes]):
        class_directory = directory / ("b" if index % 2 else "a")
        class_directory.mkdir(exist_ok=True)
        path = class_directory / f"{index}.{suffix}".rstrip(".")
        if suffix in ("txt", "broken.png"):
            path.write_text("not an image")
            unreadable_paths.append(path)
        else:
            Image.new("L", (16, 16), index).save(path, None if suffix else "PNG")
    data = bpfast.read(directory)
    assert len(data.X) + len(unreadable_paths) == 2 + len(suffixes)
    assert all(str(path) in data.notes[0] for path in unreadable_paths)


def test_hidden_sheet_is_skipped_and_reported(tmp_path):
    workbook = openpyxl.Workbook()
    hidden_sheet = workbook.create_sheet("lookup")
    hidden_sheet.sheet_state = "hidden"
    for sheet, row_count in (workbook.active, 6), (hidden_sheet, 60):
        for row in [["a", "label"], *([n / 2, "xy"[n % 2]] for n in range(row_count))]:
            sheet.append(row)
    workbook.save(tmp_path / "t.xlsx")
    data = bpfast.read(tmp_path / "t.xlsx")
    assert len(data.X) == 6
    assert "'lookup'" in data.notes[0]


def test_repeated_notes_are_aggregated_without_hiding_other_notes(run):
    categorical_columns = {f"c{n}": ["a", "b", ""] * 10 for n in range(20)}
    pd.DataFrame(categorical_columns | {"id": range(30), "label": [0, 1] * 15}).to_csv(
        "t.csv", index=False
    )
    report = run("train", "t.csv", "--lambda", 1, "--json").json
    assert (report["label"], report["examples"], len(report["notes"])) == ("label", 30, 2)
    assert "Left out column 'id': an ID." in report["notes"]


def test_list_and_bytes_columns_are_dropped_and_reported_unless_ignored(tmp_path):
    columns = {"a": [0.5, 1.5], "list": [[1], [2]], "raw": [b"\xff", b"\xfe"], "label": [0, 1]}
    path = tmp_path / "t.parquet"
    pd.DataFrame(columns).to_parquet(path)
    assert bpfast.read(path).notes == ["Left out columns 'list', 'raw': lists or bytes."]
    assert bpfast.read(path, ignore="list,raw").notes == []


def test_keep_option_retains_columns_that_would_be_dropped(tmp_path):
    frame = pd.DataFrame(
        {name: COLUMN_GENERATORS[name](None, 20) for name in ("full_name", "date")}
    )
    path = tmp_path / "t.csv"
    frame.assign(shop_id=range(20), label_copy=[0, 1] * 10, label=[0, 1] * 10).to_csv(
        path, index=False
    )
    X, _ = bpfast.read(path, keep=["full_name,date", "shop_id", "label_copy"])
    assert X.shape == (20, 23)
    assert X[1, 20:].tolist() == [18263, 1, 1]


def test_ambiguous_header_raises_unless_the_header_option_is_set(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("0,1\n" + "".join(f"{n / 3:.2f},{n * n / 7:.2f}\n" for n in (1, 2, 4, 5)))
    with pytest.raises(AmbiguousInputError, match="header=True, header=False"):
        bpfast.read(path)
    assert [len(bpfast.read(path, header=header).X) for header in (True, False)] == [4, 5]


def test_missing_value_sentinels_are_imputed_in_files_frames_and_arrays(tmp_path):
    frame = pd.DataFrame(
        {"a": [1, 2, 6, -999] * 5, "b": ["u", "v", "n.d.", "u"] * 5, "label": [0, 1] * 10}
    )
    path = tmp_path / "t.csv"
    frame.to_csv(path, index=False)
    data = bpfast.read(path, missing=[-999, "n.d."])
    assert data.X[2:4] == pytest.approx(np.array([[6, 0, 0], [3, 1, 0]]), abs=0.01)
    bpfast.train(data, lam=1, iters=1).save(tmp_path / "m.npz")
    model = bpfast.load(tmp_path / "m.npz")
    for equivalent_input in frame[3:4], [[-999, 1, 0]], bpfast.read(path, model=model).X[3:4]:
        np.testing.assert_allclose(model.outputs(equivalent_input), model.outputs(data.X[3:4]))


def test_numeric_categories_match_across_number_formats():
    frame = pd.DataFrame({"zone": pd.Categorical([1.0, 2.0, 30.0] * 5)})
    model = bpfast.train(frame, [0, 1, 1] * 5, lam=1, iters=3)
    for zones in [1, 2, 30], ["1", "2.00", "030"]:
        assert np.array_equal(
            model.outputs(pd.DataFrame({"zone": zones})), model.outputs(frame[:3])
        )


def test_imputed_mean_excludes_outliers(tmp_path):
    values = np.random.default_rng(0).normal(size=100)
    values[:2] = np.nan, -9999
    pd.DataFrame({"a": values, "label": [0, 1] * 50}).to_csv(tmp_path / "t.csv", index=False)
    assert bpfast.read(tmp_path / "t.csv").X[0, 0] == pytest.approx(values[2:].mean())
