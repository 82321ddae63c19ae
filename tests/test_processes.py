"""Signals, concurrency, compilation caches and CPU targets, tested in subprocesses."""

import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import termios
import time
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest
from conftest import ROOT, require_available, run_python

import bpfast
from bpfast.model import archive as model_archive

TRAIN_ARGUMENTS = "-m", "bpfast", "train", "--lambda", "1", "--iters", "5", "--json", "--out"
COMPILING_MESSAGE = "Compiling for this processor"
requires_x86 = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="requires an x86-64 processor"
)


@contextmanager
def start_python(directory, *arguments, **environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=directory, env=os.environ | environment, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_file(path, process):
    while not path.exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)


def test_help_and_vectorised_kernel_avoid_slow_imports():
    script = """
import sys, bpfast.cli
bpfast.cli.cli(["train", "--help"], standalone_mode=False)
print(*sys.modules)
"""
    modules = set(run_python("-c", script).stdout.split())
    assert "bpfast.cli" in modules
    assert not {"numba", "scipy", "matplotlib", "numpy"} & modules
    script = """
import sys, bpfast
objective = bpfast.Objective(bpfast.Network((1, 2)), [[0], [1]], [0, 1], 0, "vectorised")
objective([0] * 4)
print(*sys.modules)
"""
    assert "numba" not in run_python("-c", script).stdout.split()


@pytest.mark.parametrize(
    ("optimizer", "stop_signal"),
    [
        ("lbfgs", signal.SIGKILL),
        ("cg", signal.SIGKILL),
        ("adam", signal.SIGKILL),
        ("sgd", signal.SIGKILL),
        ("lbfgs", signal.SIGINT),
        ("adam", signal.SIGTERM),
    ],
)
def test_signalled_run_resumes_to_identical_weights(tmp_path, digits, optimizer, stop_signal):
    options = {
        "hidden": 150,
        "optimizer": optimizer,
        "validation": 0.1,
        "dropout": 0.1 * (optimizer == "adam"),
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    existing_model_path = ROOT / "tests/released/format-1/table.npz"
    checkpoint_path = tmp_path / "m.checkpoint.npz"
    shutil.copy(existing_model_path, tmp_path / "m.npz")
    with start_python(
        tmp_path, "-m", "bpfast", "train", "--lambda=0.01", "--iters=999999", "--out=m.npz", *flags
    ) as process:
        wait_for_file(checkpoint_path, process)
        process.send_signal(stop_signal)
        _, stderr = process.communicate(timeout=60)
    if stop_signal != signal.SIGKILL:
        assert (
            process.returncode == 128 + stop_signal
            and "bpfast train --resume --out m.npz" in stderr
        )
        assert bpfast.load(tmp_path / "m.npz").evaluate(*digits).accuracy > 0.5
        assert (tmp_path / "m.1.npz").read_bytes() == existing_model_path.read_bytes()
    iters = len(bpfast.load(checkpoint_path).history) + 10
    mismatched_run = run_python(
        "-m", "bpfast", "train", "--resume", "--out=m.npz", "--seed=1", cwd=tmp_path, check=False
    )
    assert "other data or options" in mismatched_run.stderr
    run_python("-m", "bpfast", "train", "--resume", "--out=m.npz", f"--iters={iters}", cwd=tmp_path)
    resumed = bpfast.load(tmp_path / "m.npz")
    uninterrupted = bpfast.train(*digits, lam=0.01, iters=iters, **options)
    assert np.array_equal(resumed.history, uninterrupted.history)
    assert np.array_equal(resumed.theta, uninterrupted.theta)
    assert not checkpoint_path.exists()


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_run_signalled_during_lambda_search_resumes_to_identical_weights(tmp_path, stop_signal):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(5000, 60)), rng.integers(3, size=5000)  # Noise needs a large λ.
    np.savez(tmp_path / "d.npz", X=X, y=y)
    arguments = "-m", "bpfast", "train", "--out=m.npz"
    checkpoint_path = tmp_path / "m.checkpoint.npz"
    with start_python(tmp_path, *arguments, "d.npz", "--hidden=100", "--iters=150") as process:
        wait_for_file(checkpoint_path, process)
        while process.poll() is None and not model_archive.read_archive(checkpoint_path)["members"]:
            time.sleep(0.01)
        process.send_signal(stop_signal)
        _, stderr = process.communicate(timeout=60)
    if stop_signal == signal.SIGINT:
        assert "while choosing λ" in stderr and "bpfast train --resume --out m.npz" in stderr
        assert bpfast.load(tmp_path / "m.npz").evaluate(X, y).accuracy > 0.4
    assert len(model_archive.read_archive(checkpoint_path)["members"]) >= 2
    run_python(*arguments, "--resume", cwd=tmp_path)
    resumed, uninterrupted = (
        bpfast.load(tmp_path / "m.npz"),
        bpfast.train(X, y, hidden=100, iters=150),
    )
    assert resumed.lam == uninterrupted.lam and np.array_equal(resumed.theta, uninterrupted.theta)


def test_sigkill_during_save_preserves_existing_file(tmp_path, digits_model):
    digits_model.save(tmp_path / "m.npz")
    script = """
import os, signal, bpfast
model = bpfast.load("m.npz")
model.theta *= 2
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
model.save("m.npz")
"""
    assert run_python("-c", script, cwd=tmp_path, check=False).returncode == -signal.SIGKILL
    assert np.array_equal(bpfast.load(tmp_path / "m.npz").theta, digits_model.theta)


CONCURRENCY_SCRIPT = """
import multiprocessing, os, sys, concurrent.futures, joblib, numpy as np, bpfast
X, y = bpfast.load_digits()
def train_weights(index):
    settings = [{}, {"kernel": "loop"}, {"optimizer": "adam"}][index % 3]
    return bpfast.train(X, y, lam=1, iters=3, threads=2, **settings).theta
expected = [train_weights(index) for index in range(3)] * 3
assert multiprocessing.get_start_method(allow_none=True) is None
network = bpfast.Network((400, 25, 10))
objective = bpfast.Objective(network, X, y)
with concurrent.futures.ThreadPoolExecutor(4) as pool:
    assert np.array_equal(list(pool.map(train_weights, range(9))), expected)
    assert list(pool.map(lambda t: objective(t)[0], expected * 9)) == [objective(t)[0] for t in expected] * 9
if os.fork() == 0:
    os._exit(not np.array_equal([train_weights(index) for index in range(9)], expected))
assert os.wait()[1] == 0
np.testing.assert_array_equal(joblib.Parallel(2)(map(joblib.delayed(train_weights), range(9))), expected)
"""


@pytest.mark.parametrize("threading_layer", ["default", "workqueue"])
def test_threads_fork_and_joblib_give_identical_weights(threading_layer):
    assert (
        run_python("-c", CONCURRENCY_SCRIPT, NUMBA_THREADING_LAYER=threading_layer).returncode == 0
    )


def test_cache_survives_concurrent_compilation_and_corruption(tmp_path):
    cache_environment = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    with (
        start_python(tmp_path, *TRAIN_ARGUMENTS, "a.npz", **cache_environment) as first,
        start_python(tmp_path, *TRAIN_ARGUMENTS, "b.npz", **cache_environment) as second,
    ):
        assert all(COMPILING_MESSAGE in process.communicate()[1] for process in (first, second))
    other_shape = "--hidden", "9,8,7", "--activation", "relu", "--output-activation", "softmax"
    assert (
        COMPILING_MESSAGE
        not in run_python(
            *TRAIN_ARGUMENTS, "other.npz", *other_shape, cwd=tmp_path, **cache_environment
        ).stderr
    )
    for index, path in enumerate(sorted((tmp_path / "cache").rglob("*.nb?"))):
        data = bytearray(path.read_bytes())
        data[len(data) // 3 : len(data) // 3 + 40] = b"\xcc" * 40
        if path.suffix == ".nbc" or index % 3 == 0:
            path.write_bytes(data[: len(data) // 2] if index % 4 == 0 else data)
    assert (
        COMPILING_MESSAGE
        in run_python(*TRAIN_ARGUMENTS, "c.npz", cwd=tmp_path, **cache_environment).stderr
    )
    assert (
        COMPILING_MESSAGE
        not in run_python(*TRAIN_ARGUMENTS, "c.npz", cwd=tmp_path, **cache_environment).stderr
    )
    a, b, c = (bpfast.load(tmp_path / f"{name}.npz").theta for name in "abc")
    assert np.array_equal(a, b) and np.array_equal(a, c)


CHECKSUM_SCRIPT = """
import zlib, bpfast
X, y = bpfast.load_digits()
for solver_options in {}, {"kernel": "loop"}, {"optimizer": "adam"}:
    for network_options in {}, {"activation": "tanh", "output_activation": "softmax", "hidden": (40, 9)}:
        model = bpfast.train(X, y, lam=1, iters=3, **solver_options, **network_options)
        print(zlib.crc32(model.theta), zlib.crc32(model.history))
"""


def test_cached_and_freshly_compiled_code_give_identical_results(tmp_path):
    fresh, cached = (
        run_python("-c", CHECKSUM_SCRIPT, NUMBA_CACHE_DIR=tmp_path).stdout for _ in range(2)
    )
    assert fresh == cached and len(set(fresh.split())) == 12


def test_wheel_is_complete_and_runs_without_a_writable_cache(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info")
    )
    run_python("-c", "from setuptools import build_meta; build_meta.build_wheel('..')", cwd=source)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall(site)
        modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("bpfast/**/*.py")}
        assert modules | {
            "bpfast/py.typed",
            "bpfast/data/digits.npz",
            "bpfast/data/README.md",
        } <= set(wheel.namelist())
    no_cache_environment = {
        "PYTHONPATH": site,
        "HOME": os.devnull,
        "XDG_CACHE_HOME": None,
        "NUMBA_CACHE_DIR": None,
    }
    assert (
        COMPILING_MESSAGE
        in run_python(*TRAIN_ARGUMENTS, "m.npz", cwd=tmp_path, **no_cache_environment).stderr
    )
    assert len(bpfast.load(tmp_path / "m.npz").history) == 5 and not list(site.rglob("*.nb?"))

    script = "from bpfast.kernels.compiling import _compute_source_checksum; print(_compute_source_checksum())"
    original_checksum = run_python("-c", script, cwd=tmp_path, **no_cache_environment).stdout
    with (site / "bpfast/kernels/tiled/activations.py").open("a") as source_file:
        source_file.write("\n")
    assert (
        run_python("-c", script, cwd=tmp_path, **no_cache_environment).stdout != original_checksum
    )


def test_loop_kernel_runs_with_jit_disabled():
    script = """
import bpfast
from bpfast.inspection.gradient_check import create_check_problem
network, theta, X, y = create_check_problem()
print(bpfast.Objective(network, X, y, 3, "loop")(theta)[0])
"""
    cost = float(run_python("-c", script, NUMBA_DISABLE_JIT=1).stdout)
    assert cost == pytest.approx(2.146359815024359)


@requires_x86
@pytest.mark.parametrize(
    ("cpu_name", "features", "vector_bytes"),
    [("haswell", "+avx,+avx2,+fma", 32), ("x86-64", "+sse2", 16)],
)
def test_kernel_tests_pass_with_narrower_simd_vectors(cpu_name, features, vector_bytes):
    target = {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": features}
    script = "from bpfast.kernels.tiled.simd import VECTOR_BYTES; print(VECTOR_BYTES)"
    assert int(run_python("-c", script, **target).stdout) == vector_bytes
    kernel_tests = ROOT / "tests/kernels/test_kernels.py"
    run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", kernel_tests, **target)


ARM_ASSEMBLY_SCRIPT = """
import numpy as np, llvmlite.binding as llvm
from bpfast.kernels import compiling
compiling.get_compilation_target = lambda: ("aarch64-unknown-linux-gnu", "generic", "+neon")
from bpfast.kernels.tiled.gemm import compile_gemm
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(compiling.get_compilation_target()[0]).create_target_machine(features="+neon")
for dtype in "float64", "float32":
    text = compile_gemm(np.dtype(dtype)).inspect_llvm()
    # Numba's reference counting was compiled for the host, so rename its x86 intrinsics.
    module = llvm.parse_assembly(text.replace("@llvm.x86.", "@host."))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    print(machine.emit_assembly(module))
"""


def test_arm_gemm_compiles_to_neon_fma_instructions(tmp_path):
    assembly = run_python(
        "-c", ARM_ASSEMBLY_SCRIPT, NUMBA_CACHE_DIR=tmp_path, NUMBA_CPU_NAME="generic"
    ).stdout
    for lanes in "2d", "4s":
        assert len(re.findall(rf"fmla\s+v\d+\.{lanes}", assembly)) > 200


def capture_terminal_stderr(script, window_size=(24, 80)):
    """Run `script` with a pseudo-terminal as its standard error, and return what it wrote."""
    require_available(hasattr(os, "openpty"), "os.openpty is unavailable")
    controller_fd, terminal_fd = os.openpty()
    try:
        termios.tcsetwinsize(terminal_fd, window_size)
        subprocess.run([sys.executable, "-c", script], stderr=terminal_fd, check=True, timeout=600)
        os.write(terminal_fd, b"\0")  # Without this sentinel, reading empty output would block.
        output = b""
        while not output.endswith(b"\0"):
            output += os.read(controller_fd, 2**16)
        return output[:-1].decode()
    finally:
        os.close(controller_fd)
        os.close(terminal_fd)


@pytest.mark.parametrize("window_size", [(24, 80), (0, 0)], ids=["80 columns", "unknown size"])
def test_progress_is_shown_and_cleared_only_in_a_terminal(window_size):
    script = """
import time, bpfast
bpfast.train([[0], [1]], [0, 1], lam=1, iters=1, callback=lambda _: time.sleep(2.5))
"""
    output = capture_terminal_stderr(script, window_size)
    assert "Training: iteration 1 of 1, cost" in output and output.endswith(" \r")
    assert run_python("-c", script).stderr == ""


def test_forked_child_trains_after_parent_runs_parallel_numba_code():
    script = """
import os, bpfast, numba, numpy as np
numba.njit(lambda a: (a * 2).sum(), parallel=True)(np.ones(10**5))
if os.fork() == 0:
    bpfast.train(*bpfast.load_digits(), lam=1, iters=2)
    os._exit(0)
print(os.wait()[1])
"""
    assert run_python("-c", script).stdout == "0\n"


def test_progress_shown_overrides_terminal_detection():
    script = """
import time, bpfast
bpfast.progress.shown = {shown}
bpfast.progress.delay_seconds = 0
bpfast.train([[0], [1]], [0, 1], lam=1, iters=1, callback=lambda _: time.sleep(2.5))
"""
    assert "Training" in capture_terminal_stderr(script.format(shown=None))
    assert capture_terminal_stderr(script.format(shown=False)) == ""
    assert "Training" in run_python("-c", script.format(shown=True)).stderr


def test_cli_reads_stdin_and_appends_utf8_to_stdout(tmp_path):
    table = "u,label\n" + "".join(f"{n % 2}.{n},{'猫犬'[n % 2]}\n" for n in range(20))
    log = tmp_path / "log"
    log.write_text("earlier\n")
    for command in (
        "train - --lambda 0.01",
        "predict model.npz - --out /dev/stdout",
        "predict model.npz /dev/stdin",
    ):
        with log.open("ab") as appended:
            subprocess.run(
                [sys.executable, "-m", "bpfast", *command.split()],
                input=table.encode(),
                stdout=appended,
                cwd=tmp_path,
                check=True,
                env=os.environ | {"PYTHONIOENCODING": "cp1252"},
            )
    text = log.read_text("utf-8")
    assert text.startswith("earlier\n") and "standard input" in text and text.count("\n犬,") == 20


def test_ambiguous_target_prompts_with_numbered_choices_in_a_terminal(tmp_path):
    require_available(hasattr(os, "openpty"), "os.openpty is unavailable")
    (tmp_path / "t.csv").write_text(
        "a,growth,train\n" + "".join(f"{n}.5,{n}.25,{n % 2}\n" for n in range(20))
    )
    controller_fd, terminal_fd = os.openpty()
    os.write(controller_fd, b"2\n")
    arguments = sys.executable, "-m", "bpfast", "train", "t.csv", "--lambda=1", "--json"
    process = subprocess.run(
        arguments, stdin=terminal_fd, stderr=terminal_fd, stdout=subprocess.PIPE, cwd=tmp_path
    )
    assert "2  column 'growth'" in os.read(controller_fd, 2**16).decode()
    assert json.loads(process.stdout)["label"] == "growth"


def test_suppressed_interrupt_still_stops_training(tmp_path):
    script = """
import contextlib, signal, bpfast.cli, bpfast.cli.summary as summary
def swallow_signal(*_):
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGTERM)
summary.print_training_data = swallow_signal
bpfast.cli.main()
"""
    arguments = "train", "--lambda=1", "--optimizer=adam", "--iters=9999999"
    assert (
        run_python("-c", script, *arguments, cwd=tmp_path, check=False).returncode
        == 128 + signal.SIGTERM
    )


def test_progress_says_compiling_while_numba_compiles(tmp_path):
    script = """
import bpfast
bpfast.progress.shown, bpfast.progress.delay_seconds, bpfast.progress.LOG_SECONDS = True, 0, 0.05
bpfast.train([[0], [1]], [0, 1], lam=1, iters=1)
"""
    stderr = run_python("-c", script, NUMBA_CACHE_DIR=tmp_path).stderr
    assert "Compiling (" in stderr and "cost nan" not in stderr
