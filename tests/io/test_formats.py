"""A file is read as its own format or gets that format's error, whatever its cells resemble."""

import gzip

import numpy as np
import pandas as pd
import pytest

import bpfast
from bpfast.errors import AmbiguousInputError, InputError

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore::UserWarning")]

FRAME = pd.DataFrame(
    {"a": np.arange(40) % 7 + 0.5, "b": np.arange(40) % 5, "label": ["u", "v"] * 20}
)


@pytest.fixture
def read_content(tmp_path):
    def read(content, name="t.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return bpfast.read(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("row_count", [10, 50_000, 200_000])
@pytest.mark.parametrize("ending", ["", "\n", '\n\n1.0, 2.0, "yes"\n'])
def test_padded_quotes_give_the_same_classes_in_every_chunk(read_content, row_count, ending):
    rows = "".join(f'{n % 9}.5, {n % 7}.0, "{("yes", "no")[n % 2]}"\n' for n in range(row_count))
    assert np.unique(read_content(rows + ending).y).tolist() == ["no", "yes"]


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [
        (("✓", "✗"), "utf-8"),
        (("✓", "✗"), "utf-16"),
        (("é", "e"), "utf-8"),
        (("é", "e"), "cp1252"),
        (("grün", "weiß"), "cp1252"),
        (("Größe", "Maße"), "cp1252"),
        (("não", "ação"), "cp1252"),
        (("€€", "£"), "cp1252"),
        (("élève", "été"), "cp1252"),
        (("Åre", "päällä"), "cp1252"),
        (("°C", "m²"), "cp1252"),
    ],
)
def test_labels_survive_their_encoding(read_content, labels, encoding):
    content = FRAME.assign(label=list(labels) * 20).to_csv(index=False).encode(encoding)
    assert read_content(content).y[:2].tolist() == list(labels)


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [
        (["да", "нет"], "cp1251"),
        (["合格", "不合格"], "cp932"),
        (["是", "否"], "gbk"),
        (["합격", "불합격"], "cp949"),
    ],
)
def test_non_latin_code_page_is_asked_about(read_content, labels, encoding):
    content = FRAME.assign(label=labels * 20).to_csv(index=False).encode(encoding)
    with pytest.raises(InputError, match="encoding"):
        read_content(content)
    assert read_content(content, encoding=encoding).y[:2].tolist() == labels
    with pytest.raises(InputError, match="klingon"):
        read_content(content, encoding="klingon")


@pytest.mark.parametrize(
    "name", ["shelftype", "BMI", "P1", "GIF8", "PAR1", "BZh", "ORC", "Obj", "RIFF", "II*"]
)
def test_header_that_resembles_a_magic_number_is_text(read_content, name):
    data = read_content(FRAME.rename(columns={"a": name}).to_csv(index=False))
    assert data.schema.input_names == [name, "b"]


@pytest.mark.parametrize("row", [0, 30])
@pytest.mark.parametrize("phrase", ["long text ", "long, text\n"])
def test_huge_quoted_cell_is_read(read_content, row, phrase):
    notes = [f"note {n} of many" for n in range(40)]
    notes[row] = phrase * (200_000 // len(phrase) if "\n" not in phrase else 800)
    data = read_content(FRAME.assign(notes=notes).to_csv(index=False), target="label")
    assert np.array_equal(data.X, FRAME[["a", "b"]])


@pytest.mark.parametrize("first_row", ["1 1:nan 2:3", "1 1:inf 2:3", "1 1:x 2:3"])
def test_invalid_libsvm_value_gets_a_libsvm_error(read_content, first_row):
    with pytest.raises(InputError, match=r"row 1\b.*LIBSVM"):
        read_content(first_row + "\n" + "0 1:1 2:2\n1 2:5\n" * 10, "t.txt")


@pytest.mark.parametrize(
    ("head", "format_name"),
    [
        (b"<stata_dta><header>", "Stata"),
        (b"$FL2@(#) SPSS DATA FILE", "SPSS"),
        (bytes(12) + b"\xc2\xea\x81\x60", "SAS"),
        (gzip.compress(b"RDX3\nX\n\0\0\0\3" + bytes(99)), "R data"),
        (gzip.compress(b"X\n\0\0\0\3" + bytes(99)), "R data"),
        (b"ARROW1\0\0", "Feather"),
        (b"\x80\x04\x95", "pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_format_is_named(read_content, head, format_name):
    with pytest.raises(InputError, match=f"{format_name}.*as CSV"):
        read_content(head + bytes(64))


@pytest.mark.parametrize("hidden", ["_temporary/0", "_delta_log", ".ipynb_checkpoints"])
def test_parquet_directory_skips_what_arrow_skips(tmp_path, hidden):
    (tmp_path / hidden).mkdir(parents=True)
    for directory in tmp_path, tmp_path / hidden:
        FRAME.to_parquet(directory / "part-0.parquet")
    (tmp_path / hidden / "0.json").write_text('{"commitInfo": {}}')
    assert len(bpfast.read(tmp_path).y) == len(pd.read_parquet(tmp_path)) == 40


def test_float32_sentinel_matches_in_parquet(tmp_path):
    values = np.where(FRAME.b == 0, -999.9, FRAME.a).astype(np.float32)
    FRAME.assign(a=values).to_parquet(tmp_path / "t.parquet")
    assert bpfast.read(tmp_path / "t.parquet", missing=-999.9).X.min() >= 0


def test_dates_in_an_unknown_field_order_are_not_guessed(read_content):
    dates = pd.date_range("2024-01-15", periods=40)
    with pytest.raises(InputError, match="15-01-24"):
        read_content(
            FRAME.assign(when=dates.strftime("%d-%m-%y")).to_csv(index=False),
            keep="when",
            target="label",
        )
    data = read_content(FRAME.assign(when=dates).to_csv(index=False), keep="when", target="label")
    assert np.diff(data.X[:, -1]).tolist() == [1] * 39


def test_arff_declaration_overrides_type_inference(read_content):
    values = ["may-1", "may-2", "jun-1", "jun-2"]
    header = (
        f"@relation r\n@attribute day {{{','.join(values)}}}\n@attribute class {{u,v}}\n@data\n"
    )
    data = read_content(
        header + "".join(f"{values[n % 4]},{'uv'[n % 2]}\n" for n in range(40)), "t.arff"
    )
    assert data.X.shape == (40, 4)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int16, float])
def test_outlying_target_code_is_asked_about_in_any_dtype(tmp_path, dtype):
    y = np.where(np.arange(200) % 20, np.arange(200) % 31 + 1, 255 if dtype is np.uint8 else 9999)
    frame = pd.DataFrame({"a": np.arange(200) % 13 + 0.5, "y": y})
    outcomes = []
    for name, target in ("typed", y.astype(dtype)), ("float", y.astype(float)):
        frame.assign(y=target).to_parquet(tmp_path / f"{name}.parquet")
        try:
            outcomes.append(bpfast.read(tmp_path / f"{name}.parquet").y.tolist())
        except AmbiguousInputError as error:
            outcomes.append(list(error.choices))
    assert outcomes[0] == outcomes[1] == [str(y[0]), ""]


@pytest.mark.parametrize("template", ["{:.2f} kg", "${:.2f}"])
def test_sentinel_matches_a_formatted_number(read_content, template):
    values = np.where(np.arange(40) == 7, 999, np.arange(40) + 0.5)
    content = FRAME.assign(a=list(map(template.format, values))).to_csv(index=False)
    assert read_content(content, missing=999).X[7, 0] == pytest.approx(
        np.delete(values, 7).mean(), abs=0.1
    )
