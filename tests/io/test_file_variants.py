"""Reading tables and arrays in the formats and dialects that other programs export."""

import gzip
import struct

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.io import savemat

import bpfast
from bpfast import InputError
from bpfast.io.arrays import octave_text

pytestmark = pytest.mark.quick

RNG = np.random.default_rng(0)
CUSTOMERS = pd.DataFrame(
    {
        "id": [f"{n:04}" for n in range(60)],
        "name": [f"Customer {n}" for n in range(60)],
        "joined": pd.date_range("2024-01-01", periods=60).strftime("%Y-%m-%d"),
        "city": RNG.choice(["Köln", "New York", "Paris, TX"], 60),
        "income": RNG.uniform(500, 90_000, 60).round(2),
        "rate": RNG.normal(size=60).round(2),
        "label": RNG.choice(["gold", "basic"], 60),
    }
)
EXPECTED_FEATURES = np.column_stack(
    [pd.get_dummies(CUSTOMERS.city), CUSTOMERS.income, CUSTOMERS.rate]
).astype(float)
CUSTOMERS_CSV = CUSTOMERS.to_csv(index=False)
HEADER_LINE = CUSTOMERS_CSV.split("\n")[0]
CUSTOMERS_WITHOUT_SPACES = CUSTOMERS.assign(
    name=CUSTOMERS.name.str.replace(" ", "_"), city=CUSTOMERS.city.str.replace(" ", "_")
)


def format_csv_with_columns(**columns):
    return CUSTOMERS.assign(**columns).to_csv(index=False)


def format_csv_with_cell(row, column, value):
    modified = CUSTOMERS.astype(str)
    modified.loc[row, column] = value
    return modified.to_csv(index=False)


def format_accounting_percentage(value):
    """Format -1.5 as "(1.5%)" and 1.5 as "1.5%"."""
    return f"({-value}%)" if value < 0 else f"{value}%"


def format_euros(value):
    """Format 1234.5 as "1.234,50 €"."""
    return f"{value:_.2f} €".replace(".", ",").replace("_", ".")


def write_file(directory, content, name="t.csv"):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / name


TABLE_VARIANTS = {
    "clean": CUSTOMERS_CSV,
    "tabs": CUSTOMERS.to_csv(index=False, sep="\t"),
    "decimal commas": "\ufeff"
    + CUSTOMERS.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n"),
    "CR line endings": CUSTOMERS_CSV.replace("\n", "\r"),
    "aligned with spaces": CUSTOMERS_WITHOUT_SPACES.to_string(index=False),
    "R's row names": CUSTOMERS_WITHOUT_SPACES.to_csv(sep=" ", index_label=False, quoting=2),
    "pandas' index": CUSTOMERS.to_csv(),
    "title": "Customers,,,,,,\nExported,2024-05-01\n\n" + CUSTOMERS_CSV,
    "sep= line": "sep=;\n" + CUSTOMERS.to_csv(index=False, sep=";"),
    "units": CUSTOMERS_CSV.replace("\n", "\n,,,,EUR,%,\n", 1),
    "empty rows": CUSTOMERS_CSV.replace("\n0007", "\n\n   \n,,,,,,\n0007") + ",,,,,,\n\n",
    "empty column": CUSTOMERS_CSV.replace("\n", ",\n"),
    "totals": CUSTOMERS_CSV + "Total,,,,1,2,\n",
    "totals and a footnote": CUSTOMERS_CSV + "Total,,,,1,2,\n,,,,,,\nSource: the shop,,,,,,\n",
    "statistics": CUSTOMERS_CSV + "Average,,,,1,2,\nStd dev,,,,1,2,\nMax,,,,1,2,\n",
    "subtotals": CUSTOMERS_CSV.replace(
        "\n0007",
        f"\nWeek 1 total,,,,{CUSTOMERS.income[:7].sum()},{CUSTOMERS.rate[:7].sum()},\n0007",
    ),
    "repeated header": CUSTOMERS_CSV.replace("\n0007", "\n" + HEADER_LINE + "\n0007"),
    "upper case": CUSTOMERS_CSV.replace(HEADER_LINE, HEADER_LINE.upper()),
    "currency and percent signs": format_csv_with_columns(
        income=CUSTOMERS.income.map("${:,.2f}".format),
        rate=CUSTOMERS.rate.map(format_accounting_percentage),
    ),
    "euros": CUSTOMERS.assign(income=CUSTOMERS.income.map(format_euros)).to_csv(
        index=False, sep=";", decimal=","
    ),
    "typographic minus": format_csv_with_columns(
        rate=CUSTOMERS.rate.astype(str).str.replace("-", "−")
    ),
    "label with different case and punctuation": format_csv_with_cell(
        3, "label", CUSTOMERS.label[3].upper() + "."
    ),
    "a line break in a cell": format_csv_with_cell(3, "name", "Two\nlines"),
    "UTF-16": CUSTOMERS.to_csv(index=False, sep="\t").encode("utf-16"),
    "Windows-1252": CUSTOMERS_CSV.encode("cp1252"),
    "gzip": gzip.compress(CUSTOMERS_CSV.encode()),
    "Parquet": CUSTOMERS.assign(
        joined=pd.to_datetime(CUSTOMERS.joined), city=CUSTOMERS.city.astype("category")
    ).to_parquet(),
}


@pytest.mark.parametrize("chunk_bytes", [2**20, 100])
@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_every_table_variant_gives_the_same_features_and_labels(
    variant, chunk_bytes, tmp_path, monkeypatch
):
    monkeypatch.setattr("bpfast.io.tabular.delimited.MIN_CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr("bpfast.io.tabular.delimited.CHUNK_BYTES_PER_COLUMN", 1)
    data = bpfast.read(write_file(tmp_path, TABLE_VARIANTS[variant]))
    assert np.array_equal(data.X, EXPECTED_FEATURES)
    assert data.y.tolist() == CUSTOMERS.label.tolist()
    notes = " ".join(data.notes).lower()
    assert "'joined': dates" in notes
    assert "'name': mostly unique text" in notes


def test_excel_title_and_notes_sheet_are_skipped(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me"])
    sheet = workbook.create_sheet("data")
    for row in ["Customers"], [], list(CUSTOMERS), *CUSTOMERS.to_numpy().tolist():
        sheet.append([None, *row])
    workbook.save(tmp_path / "t.xlsx")
    data = bpfast.read(tmp_path / "t.xlsx")
    assert np.array_equal(data.X, EXPECTED_FEATURES)
    assert data.rows[0] == 4
    assert data.ids["id"]()[7] == "0007"


def test_vertically_merged_cell_applies_to_each_row(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["kind", "size", "label"], *([None, n, None] for n in range(8))]:
        workbook.active.append([None, *row])
    for cells, value in {"B2:B3": "a", "B4:B9": "b", "D2:D6": "cat", "D7:D9": "dog"}.items():
        workbook.active[cells[:2]] = value
        workbook.active.merge_cells(cells)
    workbook.save(tmp_path / "t.xlsx")
    X, y = bpfast.read(tmp_path / "t.xlsx")
    assert X[:, 1].tolist() == [0] * 2 + [1] * 6
    assert y.tolist() == ["cat"] * 5 + ["dog"] * 3


def test_percentages_and_fractions_give_the_same_features(tmp_path):
    percentages = RNG.integers(100, size=len(CUSTOMERS))
    fraction_path = write_file(
        tmp_path, format_csv_with_columns(rate=percentages / 100), "fraction.csv"
    )
    percent_path = write_file(
        tmp_path,
        format_csv_with_columns(rate=[f"{value}%" for value in percentages]),
        "percent.csv",
    )
    for training_path, prediction_path in [
        (fraction_path, percent_path),
        (percent_path, fraction_path),
    ]:
        data = bpfast.read(training_path)
        model = bpfast.train(data, lam=1, iters=1)
        np.testing.assert_allclose(bpfast.read(prediction_path, model=model).X, data.X)


def test_target_file_is_joined_by_id(tmp_path):
    features_path = write_file(tmp_path, CUSTOMERS.drop(columns="label").to_csv(index=False))
    labels = CUSTOMERS[["id", "label"]].sample(frac=1, random_state=0)
    data = bpfast.read(
        features_path, target_file=write_file(tmp_path, labels.to_csv(index=False), "y.csv")
    )
    assert data.y.tolist() == CUSTOMERS.label.tolist()
    with pytest.raises(InputError, match="no label for id 0007"):
        bpfast.read(
            features_path,
            target_file=write_file(tmp_path, labels.drop(7).to_csv(index=False), "y.csv"),
        )


def test_declared_categories_and_index_are_respected(tmp_path):
    codes = 100 + 10 * (np.arange(60) % 12)
    zones = np.arange(60) % 3
    frame = pd.DataFrame({"rate": CUSTOMERS.rate, "zone": zones, "code": codes})
    frame = frame.astype({"zone": "category", "code": "category"})
    frame.set_axis(pd.Index(RNG.permutation(60), name="customer")).to_parquet(
        tmp_path / "parquet_data"
    )
    arff_header = f"@relation r\n@attribute rate real\n@attribute zone {{0,1,2}}\n@attribute code {set(codes.tolist())}"
    write_file(
        tmp_path, f"{arff_header}\n@data\n{frame.to_csv(index=False, header=False)}", "arff_data"
    )
    for name in "parquet_data", "arff_data":
        data = bpfast.read(tmp_path / name)
        assert data.schema.input_names == ["rate", "zone=0", "zone=1", "zone=2"]
        assert len(bpfast.train(data, lam=1, iters=1).classes) == 12


def test_table_above_the_memory_limit_is_memory_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr("bpfast.system.limits.MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr("bpfast.system.limits.get_memory_limit", lambda: 100)
    data = bpfast.read(write_file(tmp_path, CUSTOMERS_CSV))
    assert isinstance(data.X, np.memmap)
    assert np.array_equal(data.X, EXPECTED_FEATURES)


def test_multiple_files_share_one_category_encoding(tmp_path):
    sorted_customers = CUSTOMERS.sort_values("city")
    for n, rows in enumerate([slice(0, 0), slice(0, 15), slice(15, 60)]):
        sorted_customers[rows].to_parquet(tmp_path / f"{n}.parquet")
    assert np.array_equal(
        bpfast.read(tmp_path / "*.parquet").X, EXPECTED_FEATURES[sorted_customers.index]
    )


@pytest.mark.parametrize("missing_marker", ["", "NA", "?", "-", " n/a "])
def test_missing_features_are_imputed_and_rows_without_a_target_are_skipped(
    missing_marker, tmp_path
):
    table = CUSTOMERS.astype(str)
    table.loc[5, "rate"] = missing_marker
    table.loc[9, "label"] = ""
    data = bpfast.read(write_file(tmp_path, table.to_csv(index=False)))
    assert data.X[5, -1] == pytest.approx(CUSTOMERS.rate.drop([5, 9]).mean())
    assert data.rows[9] == 12
    assert "Skipped 1 row" in str(data.notes)
    assert "Filled 1 missing value" in str(data.notes)


def test_irregular_values_in_the_last_row_of_a_long_file_are_detected(tmp_path):
    lines = [f"{n % 7}.5,{n % 11},{'ab'[n % 2]}" for n in range(90_000)]
    lines[-1] = '"$1,000.50",3,é'
    data = bpfast.read(write_file(tmp_path, "\n".join(["u,v,label", *lines]).encode("cp1252")))
    assert (data.X[-1, 0], data.y[-1]) == (1000.5, "é")
    lines[-1] = "1,oops,a"
    data = bpfast.read(write_file(tmp_path, "\n".join(["u,v,label", *lines])))
    assert "'oops'" in str(data.notes)
    assert data.X[-1, 1] == pytest.approx(5, abs=0.01)
    lines[-1] = "1,1O,a"
    with pytest.raises(InputError, match="row 90001, column 'v': '1O'"):
        bpfast.read(write_file(tmp_path, "\n".join(["u,v,label", *lines])))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            format_csv_with_cell(4, "rate", "about 3"),
            "row 6, column 'rate': 'about 3' is not a number",
        ),
        (format_csv_with_cell(0, "rate", "inf"), "row 2, column 'rate'"),
        (CUSTOMERS_CSV.replace("\n0007,", "\n"), "row 9, column 6: the row has 6 cells"),
        (CUSTOMERS_CSV[:-20], "row 61"),
        (HEADER_LINE, "no examples"),
        ("", "is empty"),
        (
            format_csv_with_columns(target=CUSTOMERS.rate),
            "'label' or column 'target'.*target='label'",
        ),
        (CUSTOMERS[["city", "rate", "income"]].to_csv(index=False), "'city' or column 'income'"),
        ("a\tlabel\n1,234\tx\n2,500\ty\n", "thousands or decimals"),
        (gzip.compress(CUSTOMERS_CSV.encode())[:300], "truncated"),
        (TABLE_VARIANTS["Parquet"][:900], "truncated"),
        (RNG.bytes(5000), "not in a format"),
        ("<!DOCTYPE html>\n<html></html>", "HTML"),
        (b"\0\0\x08\x03" + struct.pack(">3I", 2**31, 999, 999), "GB of memory"),
        (b"\0\0\x08\x03" + struct.pack(">3I", 9, 28, 28), "truncated"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_invalid_file_raises_a_one_line_error_with_its_name_and_the_cause(
    content, message, tmp_path
):
    with pytest.raises(InputError, match=message) as exception_info:
        bpfast.read(write_file(tmp_path, content, "bad.data"))
    assert "bad.data" in str(exception_info.value)
    assert "\n" not in str(exception_info.value)


def test_pickled_arrays_are_rejected(tmp_path):
    np.savez(tmp_path / "p.npz", X=np.eye(2), y=np.array([print, print]))
    with pytest.raises(InputError, match="pickled"):
        bpfast.read(tmp_path / "p.npz")


def test_predict_matches_columns_by_name_and_keeps_every_row(run, tmp_path):
    run(
        "train", write_file(tmp_path, format_csv_with_cell(0, "label", "=cmd()")), "--lambda", 0.001
    )
    model = bpfast.load("model.npz")
    prediction_frame = CUSTOMERS.drop(columns="label").iloc[:, ::-1].rename(columns=str.upper)
    prediction_frame.loc[1, "CITY"] = "Oslo"
    prediction_frame.loc[2, "RATE"] = np.nan
    expected = EXPECTED_FEATURES.copy()
    expected[1, :3] = 0  # An unseen category sets no one-hot feature.
    expected[2, -1] = CUSTOMERS.rate.mean()
    path = write_file(tmp_path, prediction_frame.to_csv(index=False), "later.csv")
    np.testing.assert_allclose(bpfast.read(path, model=model, labels=False).X, expected)
    result = run("predict", "model.npz", path)
    rows = [line.split(",") for line in result.stdout.splitlines()]
    assert [row[0] for row in rows] == ["ID", *CUSTOMERS.id]
    assert rows[1][1] == "'=cmd()"
    assert "not seen in training, such as 'Oslo'" in result.stderr
    single_row_path = write_file(tmp_path, CUSTOMERS_CSV.split("\n")[4], "one.csv")
    assert run("predict", "model.npz", single_row_path, "--json").json["labels"] == [rows[4][1]]


def test_every_array_layout_gives_the_same_features_and_labels(tmp_path, digits):
    X, y = (array[::50] for array in digits)
    images = X.reshape(-1, 20, 20)
    savemat(tmp_path / "transposed.mat", {"samples": X.T, "answers": y})
    savemat(tmp_path / "stacked.mat", {"set": {"images": images.transpose(1, 2, 0), "labels": y}})
    np.savez(tmp_path / "keras.npz", x_train=images, y_train=y, x_test=images[:9], y_test=y[:9])
    np.save(tmp_path / "joined.npy", np.column_stack([y, X]))
    # IDX header: two zero bytes, the type code (14 is float64, 8 is uint8), ndim and the shape.
    header = struct.pack(">4B3I", 0, 0, 14, 3, *images.shape)
    write_file(
        tmp_path,
        gzip.compress(header + images.astype(">f8").tobytes()),
        "train-images-idx3-ubyte.gz",
    )
    write_file(
        tmp_path,
        struct.pack(">4BI", 0, 0, 8, 1, 100) + bytes(y.tolist()),
        "train-labels-idx1-ubyte",
    )
    for name in (
        "transposed.mat",
        "stacked.mat",
        "keras.npz",
        "joined.npy",
        "train-images-idx3-ubyte.gz",
        ".",
    ):
        data = bpfast.read(tmp_path / name)
        assert np.array_equal(data.X, X), name
        assert np.array_equal(data.y, y), name


def format_octave_matrix(name, matrix):
    if matrix.ndim == 2:
        rows = "\n".join(" ".join(map(repr, row)) for row in matrix.tolist())
        return f"# name: {name}\n# type: matrix\n# rows: {len(matrix)}\n# columns: {matrix.shape[1]}\n{rows}\n\n"
    numbers = "\n".join(map(repr, matrix.ravel("F").tolist()))
    return f"# name: {name}\n# type: matrix\n# ndims: {matrix.ndim}\n {' '.join(map(str, matrix.shape))}\n{numbers}\n"


@settings(max_examples=400)
@given(arrays(float, array_shapes(min_dims=2, max_dims=3)), st.data())
def test_octave_text_round_trips_and_corruption_raises_only_input_error(matrix, data):
    text = format_octave_matrix("X", matrix) + format_octave_matrix("y", np.eye(2))
    np.testing.assert_array_equal(octave_text.parse_variables(text, "f")["X"], matrix)
    start = data.draw(st.integers(0, len(text)))
    length = data.draw(st.integers(0, 30))
    replacement = data.draw(
        st.one_of(
            st.text("#: \n-.09eNA", max_size=9), st.sampled_from(["9" * 30, "\n# ndims: -1\n"])
        )
    )
    try:
        result = octave_text.parse_variables(
            text[:start] + replacement + text[start + length :], "f"
        )
    except InputError as error:
        assert "corrupt" in str(error)
    else:
        assert all(value.ndim >= 2 and value.dtype == float for value in result.values())


@pytest.mark.parametrize(
    "variant", ["v4.mat", "v6.mat", "v7.3.mat", "octave-text.mat", "other-names.mat", "X.txt"]
)
def test_reference_digit_files_give_the_expected_metrics(variant, run, shared):
    target_options = ["--target-file", shared / "files/digits-y.txt"] if variant == "X.txt" else []
    result = run(
        "evaluate",
        shared / "ex4/ex4weights.mat",
        shared / f"files/digits-{variant}",
        *target_options,
        "--json",
    ).json
    assert (round(result["cost"], 6), result["accuracy"]) == (5.083811, 0.98)


@pytest.mark.parametrize(
    "variant", ["octave-text.txt", "other-names.txt", "ascii.txt", "unrolled.mat"]
)
def test_reference_weight_files_give_the_expected_metrics(variant, run, shared):
    result = run("evaluate", shared / f"files/weights-{variant}", "--json").json
    assert (round(result["cost"], 6), result["accuracy"]) == (0.383770, 0.9752)


def test_unusable_reference_files_raise_errors_that_name_the_fix(shared):
    for name, suggested_fix in ("digits-octave-binary.mat", "-v7"), ("digits-X.txt", "target_file"):
        with pytest.raises(InputError, match=suggested_fix):
            bpfast.read(shared / "files" / name)


@pytest.mark.parametrize(
    ("name", "shape", "class_count", "image_layout"),
    [
        ("kaggle-digits.csv", (300, 784), 10, (28, 28, "C")),
        ("optdigits.tra", (600, 64), 10, (8, 8, "C")),
        ("letter-recognition.data", (3000, 16), 26, None),
        ("zip.train", (300, 256), 10, (16, 16, "C")),
        ("vowel.arff", (990, 12), 11, None),
        ("wine.csv", (178, 13), 3, None),
    ],
)
def test_reference_tables_train_accurately_with_default_options(
    name, shape, class_count, image_layout, shared
):
    data = bpfast.read(shared / "files" / name)
    model = bpfast.train(data)
    assert data.X.shape == shape
    assert len(model.classes) == class_count
    assert (model.picture[:3] if model.picture else None) == image_layout
    assert model.evaluate(*data).accuracy > 0.9
    assert model.held_out.accuracy > 0.75


def test_wine_file_variants_give_the_same_data(shared):
    first, *others = (bpfast.read(path) for path in (shared / "files").glob("wine*.csv"))
    assert len(others) == 2
    assert all(
        np.array_equal(first.X, other.X) and np.array_equal(first.y, other.y) for other in others
    )
