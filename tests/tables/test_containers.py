"""A column, a label and a missing value mean the same from every container."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bpfast

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore::UserWarning")]

ROW_COUNT = 60
WORDS = np.array(["oak", "elm", "ash", "fir"])
# Each maps integer codes from 0 to 11 to a column. Quarters are exact in every float type and file.
COLUMN_TYPES = {
    "float64": lambda codes: pd.Series(codes / 4 - 1),
    "float32": lambda codes: pd.Series(codes / 4 - 1, dtype="float32"),
    "nullable float": lambda codes: pd.Series(codes / 4, dtype="Float64"),
    "int64": lambda codes: pd.Series(codes * 1000 - 3000),
    "uint8": lambda codes: pd.Series(codes * 20, dtype="uint8"),
    "nullable int": lambda codes: pd.Series(codes, dtype="Int32"),
    "bool": lambda codes: pd.Series(codes > 5),
    "nullable bool": lambda codes: pd.Series(codes > 5, dtype="boolean"),
    "object": lambda codes: pd.Series(WORDS[codes % 4], dtype=object),
    "string": lambda codes: pd.Series(WORDS[codes % 4], dtype="string"),
    "category": lambda codes: pd.Series(WORDS[codes % 4], dtype="category"),
}
LABEL_TYPES = {
    "bool": lambda codes: codes > 5,
    "int": lambda codes: codes % 3,
    "string": lambda codes: WORDS[codes % 3],
    "float": lambda codes: codes / 4 + 0.125,
}


@st.composite
def generate_frames(draw, column_types=tuple(COLUMN_TYPES)):
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    frame = pd.DataFrame({"x": random.integers(400, size=ROW_COUNT) / 4})
    for index, name in enumerate(
        draw(st.lists(st.sampled_from(column_types), min_size=1, max_size=4))
    ):
        column = COLUMN_TYPES[name](random.integers(12, size=ROW_COUNT))
        if draw(st.booleans()):
            column = column.mask(random.random(ROW_COUNT) < 0.15)
        frame[f"feature_{'pqrs'[index]}"] = column
    create_labels = LABEL_TYPES[draw(st.sampled_from(list(LABEL_TYPES)))]
    return frame.assign(label=create_labels(random.integers(12, size=ROW_COUNT)))


def convert_to_records(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def write_files(frame, directory):
    frame.to_csv(directory / "t.csv", index=False)
    frame.to_excel(directory / "t.xlsx", index=False)
    frame.to_parquet(directory / "t.parquet")
    frame.to_json(directory / "t.json", orient="records")
    return [directory / f"t.{suffix}" for suffix in ("csv", "xlsx", "parquet", "json")]


def train_briefly(data, **options):
    return bpfast.train(data, lam=1, iters=3, hidden=4, dtype="float64", **options)


def assert_same_model(model, expected, frame):
    assert model.schema.input_names == expected.schema.input_names
    # A text file's labels keep their spelling, so its booleans are strings.
    assert np.array_equal(np.asarray(model.classes, str), np.asarray(expected.classes, str))
    np.testing.assert_allclose(model.outputs(frame), expected.outputs(frame), atol=1e-7)


@settings(max_examples=60)
@given(generate_frames())
def test_every_container_trains_and_scores_the_same_model(tmp_path_factory, frame):
    paths = write_files(frame, tmp_path_factory.mktemp("containers"))
    frames = [
        pl.from_pandas(frame),
        pl.scan_parquet(paths[2]),
        pd.read_parquet(paths[2], dtype_backend="pyarrow"),
    ]
    model = train_briefly(frame, target="label")
    for path in paths:
        assert_same_model(train_briefly(bpfast.read(path)), model, frame)
    for other in frames:
        assert_same_model(train_briefly(other, target="label"), model, frame)
    for data in *frames, *(bpfast.read(path, model=model) for path in paths):
        assert model.evaluate(data).loss == pytest.approx(model.evaluate(frame).loss)
    records = convert_to_records(frame)
    np.testing.assert_allclose(model.outputs(records), model.outputs(frame), atol=1e-12)
    for index in range(0, ROW_COUNT, 6):
        assert model.outputs(records[index]).ravel() == pytest.approx(model.outputs(frame)[index])


@settings(max_examples=30)
@given(generate_frames([name for name in COLUMN_TYPES if "float" in name or "int" in name]))
def test_array_with_nan_predicts_as_its_frame(frame):
    model = train_briefly(frame, target="label")
    X = frame.drop(columns="label").to_numpy(float, na_value=np.nan)
    np.testing.assert_allclose(model.outputs(X), model.outputs(frame), atol=1e-12)


@pytest.fixture(scope="module")
def dask_client():
    distributed = pytest.importorskip("dask.distributed")
    addresses = {"dashboard_address": None, "worker_dashboard_address": None}
    with distributed.Client(processes=False, **addresses) as client:
        yield client


@settings(max_examples=15)
@given(generate_frames())
def test_dask_frame_trains_and_scores_the_same_model(dask_client, frame):
    import dask.dataframe as dd

    partitioned, model = dd.from_pandas(frame, npartitions=3), train_briefly(frame, target="label")
    assert_same_model(train_briefly(partitioned, target="label"), model, frame)
    assert model.evaluate(partitioned).loss == pytest.approx(model.evaluate(frame).loss)


CODES = np.random.default_rng(0).integers(4, size=ROW_COUNT)
BASE = pd.DataFrame(
    {"x": np.random.default_rng(1).normal(size=ROW_COUNT), "label": ["u", "v"] * 30}
)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (WORDS[CODES], pl.Categorical),
        (WORDS[CODES], pl.Enum(WORDS.tolist())),
        (CODES, pl.Int128),
        (CODES, pl.Decimal(9, 2)),
    ],
)
def test_polars_dtype_means_what_its_values_do(values, dtype):
    frame = BASE.assign(v=values)
    converted = pl.from_pandas(frame).with_columns(pl.col("v").cast(dtype))
    assert_same_model(
        train_briefly(converted, target="label"), train_briefly(frame, target="label"), frame
    )


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_duration_does_not_depend_on_its_unit(unit):
    frame = BASE.assign(v=CODES.astype("timedelta64[s]"))
    model, later = train_briefly(frame, target="label"), frame.astype({"v": f"timedelta64[{unit}]"})
    for data in later, pl.from_pandas(later), convert_to_records(later):
        np.testing.assert_allclose(model.outputs(data), model.outputs(frame))


@pytest.mark.parametrize(
    "column",
    [
        pd.period_range("2020-01", periods=4, freq="M")[CODES],
        pd.cut(CODES, 4),
        pd.IntervalIndex.from_breaks(range(5))[CODES],
    ],
)
def test_extension_column_from_parquet_matches_its_frame(tmp_path, column):
    frame = BASE.assign(v=np.asarray(column) if isinstance(column, pd.Categorical) else column)
    frame.to_parquet(tmp_path / "t.parquet")
    data = bpfast.read(tmp_path / "t.parquet", target="label", keep="v")
    model = train_briefly(data)
    assert data.X.shape[1] > 1
    np.testing.assert_allclose(model.outputs(frame), model.outputs(data))


@pytest.mark.parametrize("spelling", [("TRUE", "FALSE"), ("true", "false"), ("True", "False")])
def test_boolean_labels_from_a_csv_match_a_frame(tmp_path, spelling):
    BASE.assign(label=np.where(BASE.x > 0, *spelling)).to_csv(tmp_path / "t.csv", index=False)
    model = bpfast.train(bpfast.read(tmp_path / "t.csv"), lam=0.01)
    assert model.evaluate(BASE.assign(label=BASE.x > 0)).accuracy > 0.9


def test_names_that_differ_only_in_spaces_are_matched_exactly():
    frame = BASE.assign(**{"x ": CODES})
    model = train_briefly(frame, target="label")
    assert np.array_equal(model.outputs(frame.iloc[:, ::-1]), model.outputs(frame))


@pytest.mark.parametrize(("names", "target"), [([1, 0, 2], 0), (["a", "label", "a"], "label")])
def test_model_accepts_its_own_training_frame(names, target):
    frame = BASE.assign(v=CODES).set_axis(names, axis=1)
    model = train_briefly(frame, target=target)
    assert model.evaluate(frame).loss == pytest.approx(
        model.evaluate(frame.iloc[:, [0, 2]].to_numpy(), BASE.label).loss
    )


def test_rows_of_zero_weight_have_no_effect():
    frame = BASE.assign(v=np.where(CODES, CODES, np.nan), word=WORDS[CODES])
    ignored = frame[:20].assign(v=-9999.0, word="yew", label="w")
    weights = np.repeat([1.0, 0.0], [ROW_COUNT, 20])
    model = train_briefly(pd.concat([frame, ignored]), target="label", sample_weight=weights)
    assert_same_model(model, train_briefly(frame, target="label"), frame)


@pytest.mark.parametrize("present", [1.0, 0.0, True, "x"])
def test_missing_value_differs_from_the_only_observed_value(present):
    frame = pd.DataFrame({"x": BASE.x, "flag": [present if code > 1 else None for code in CODES]})
    assert (
        bpfast.train(frame, BASE.x + 5 * (CODES > 1), lam=0.01)
        .evaluate(frame, BASE.x + 5 * (CODES > 1))
        .r2
        > 0.99
    )


def test_empty_input_is_named_as_such():
    with pytest.raises(bpfast.InputError, match="no examples") as raised:
        train_briefly(BASE, target="label").predict([])
    assert "reshape" not in str(raised.value)


def test_range_warning_escapes_control_characters():
    frame = BASE.rename(columns={"x": "\x1b[2Jx"})
    model = train_briefly(frame, target="label")
    with pytest.warns(UserWarning, match=r"\\x1b") as warnings:
        model.predict(frame.assign(**{"\x1b[2Jx": 1e6}))
    assert not any("\x1b" in str(warning.message) for warning in warnings)
