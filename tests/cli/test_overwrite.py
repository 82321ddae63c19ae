"""Commands overwrite only files that bpfast wrote and that are unmodified."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from scipy.io import savemat
from sklearn import datasets

from bpfast.cli.overwrite_check import open_output


@pytest.fixture
def user_files(run):
    """Fill the working directory with data files, an image, a symlink and the model `m.npz`."""
    frame = datasets.load_iris(as_frame=True).frame
    X = frame.iloc[:, :4].to_numpy()
    y = frame.target.to_numpy()
    Path("parts").mkdir()
    for name in "iris.csv", "other.csv", "parts/a.csv", "parts/b.csv":
        frame.to_csv(name, index=False)
    frame.iloc[:, :4].to_csv("x.csv", index=False)
    frame.target.rename("label").to_csv("y.csv", index=False)
    savemat("data.mat", {"X": X, "y": y})
    np.savez("raw.npz", X=X, y=y)
    Image.new("L", (9, 9)).save("photo.png")
    Path("notes.txt").write_text("my notes")
    Path("link.csv").symlink_to("iris.csv")
    run("train", "iris.csv", "--lambda", 1, "--iters", 2, "--out", "m.npz")


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "export m.npz data.mat",
        "train iris.csv --out raw.npz",
        "tune iris.csv --out raw.npz",
        "tune iris.csv --plot photo.png",
        "predict m.npz parts/*.csv --out parts/a.csv",
        "predict m.npz iris.csv --out link.csv",
        "predict m.npz iris.csv --out other.csv",
        "predict m.npz iris.csv --out notes.txt",
        "predict m.npz iris.csv --out raw.npz",
        "predict m.npz iris.csv --out m.npz",
        "predict m.npz x.csv --target-file y.csv --out y.csv",
        "audit iris.csv --out other.csv",
        "audit iris.csv --plot photo.png",
        "show hidden m.npz --out photo.png",
        "explain m.npz iris.csv --example 0 --train iris.csv --out photo.png",
    ],
)
def test_command_refuses_to_overwrite_a_user_file_and_modifies_nothing(run, user_files, command):
    original_files = read_all_files()
    assert "would be lost" in run(*command.split(), status=1).stderr
    assert read_all_files() == original_files


@pytest.mark.parametrize(
    "command",
    [
        "train iris.csv --init m.npz --iters 2 --out m.npz",
        "predict m.npz iris.csv --out p.csv",
        "audit iris.csv --out a.csv",
        "export m.npz m.mat",
        "export m.npz m.onnx",
        *(f"show curve m.npz --out c.{suffix}" for suffix in ("png", "svg", "pdf", "jpg")),
    ],
)
def test_command_replaces_its_own_output(run, user_files, command):
    run(*command.split())
    output_path = Path(command.split()[-1])
    original_inode = output_path.stat().st_ino
    run(*command.split())
    assert output_path.stat().st_ino != original_inode


@pytest.mark.parametrize("name", ["p.jpg", "p.png", "p.pdf", "p.svg"])
def test_show_replaces_only_plots_written_by_bpfast(run, digits_model, name):
    digits_model.save("m.npz")
    Figure().savefig(name)
    assert "would be lost" in run("show", "curve", "m.npz", "--out", name, status=1).stderr
    Path(name).unlink()
    for _ in range(2):  # The second run replaces the output of the first.
        run("show", "curve", "m.npz", "--out", name)


@pytest.mark.parametrize("task", ["classify", "regress"])
def test_predict_does_not_overwrite_a_label_file_that_resembles_its_output(run, task):
    Path("t.csv").write_text("id,x,label\n" + "".join(f"{n},{n % 7},{n % 2}\n" for n in range(30)))
    Path("labels.csv").write_text("id,label\n1,0\n2,1.25\n")
    run("train", "t.csv", "--task", task, "--lambda", 1)
    run("predict", "model.npz", "t.csv", "--out", "labels.csv", status=1)
    assert Path("labels.csv").read_text() == "id,label\n1,0\n2,1.25\n"
    for _ in range(2):  # The second run replaces the output of the first.
        run("predict", "model.npz", "t.csv", "--out", "p.csv")


@pytest.mark.parametrize(
    "command",
    [
        "predict m.npz iris.csv --out p.csv",
        "export m.npz p.onnx",
        "export m.npz p.c",
        "show curve m.npz --out p.svg",
    ],
)
def test_edited_output_is_not_overwritten(run, user_files, command):
    run(*command.split())
    path = Path(command.split()[-1])
    edited = path.read_bytes().replace(b"1", b"2", 1)
    path.write_bytes(edited)
    assert "edited" in run(*command.split(), status=1).stderr
    assert path.read_bytes() == edited


def test_model_saved_from_python_is_backed_up(run, user_files, digits_model):
    digits_model.save("saved.npz")
    content = Path("saved.npz").read_bytes()
    run("train", "iris.csv", "--lambda", 1, "--iters", 2, "--out", "saved.npz")
    assert Path("saved.1.npz").read_bytes() == content != Path("saved.npz").read_bytes()


def test_file_created_during_a_write_is_backed_up(tmp_path):
    with open_output(tmp_path / "p.csv") as file:
        file.write(b"command output")
        (tmp_path / "p.csv").write_bytes(b"concurrent write")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "p.csv": b"command output",
        "p.1.csv": b"concurrent write",
    }


def test_concurrent_writers_preserve_every_version(tmp_path):
    barrier = threading.Barrier(8)

    def write_files(writer_index):
        for trial in range(25):
            with open_output(tmp_path / "model.npz", always_backs_up=True) as file:
                file.write(f"{writer_index} {trial}".encode())
                barrier.wait(timeout=60)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_files, range(8)))
    file_contents = [path.read_bytes() for path in tmp_path.iterdir()]
    assert len(set(file_contents)) == len(file_contents) == 8 * 25
