"""Every program and command in the manual runs, and prints what the manual shows."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from distributed import LocalCluster

import bpfast

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCHEDULER_ADDRESS = "tcp://127.0.0.1:8786"
NUMBER_PATTERN = r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?"


def create_input_files(text, shared):
    """Create the files that the page `text` expects its reader to have."""
    shutil.copytree(ROOT / "docs", "docs")
    for path in [*ROOT.glob("docs/*.csv"), *shared.glob("ex4/ex4*.mat")]:
        shutil.copy(path, ".")
    if "photo.jpg" in text:
        shutil.copy(min(shared.glob("photos/**/*.jpg")), "photo.jpg")
    if "grad.txt" in text:
        model = bpfast.load("ex4weights.mat")
        objective = bpfast.Objective(model.network, *bpfast.read("ex4data1.mat"), 1)
        np.savetxt("grad.txt", objective(model.theta)[1])
    if "X.npy" in text:
        X = np.random.default_rng(0).normal(size=(100, 3))
        np.save("X.npy", X)
        np.save("y.npy", X[:, 0] > 0)
        Path("parts").mkdir()
        pd.DataFrame(X).add_prefix("x").assign(label=X[:, 0] > 0).to_parquet("parts/a.parquet")


def parse_line(line):
    """Return the line's words, and its numbers."""
    numbers = [float(number) for number in re.findall(NUMBER_PATTERN, line)]
    return re.sub(NUMBER_PATTERN, " ", line).split(), numbers


def is_same_line(shown_line, printed_line):
    """The words must be equal. The numbers vary a little with the processor, and times vary."""
    shown_words, shown_numbers = parse_line(shown_line)
    words, numbers = parse_line(printed_line)
    if shown_words != words:
        return False
    return words[:1] == ["time"] or numbers == pytest.approx(shown_numbers, rel=0.15, abs=0.02)


def assert_lines_are_printed(shown, printed):
    for line in shown.splitlines():
        if line.strip() not in ("", "..."):
            assert any(is_same_line(line, other) for other in printed.splitlines()), (line, printed)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs_and_prints_what_it_shows(run, shared, page, request):
    text, namespace = page.read_text(), {}
    create_input_files(text, shared)
    if SCHEDULER_ADDRESS in text:
        cluster = LocalCluster(
            n_workers=1, host="127.0.0.1", dashboard_address=None, worker_dashboard_address=None
        )
        request.addfinalizer(cluster.close)
        text = text.replace(SCHEDULER_ADDRESS, cluster.scheduler_address)
    for language, block in re.findall(r"```(python|console)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, namespace)
        for command, shown in re.findall(r"^\$ bpfast (.*)\n((?:[^$].*\n|\n)*)", block, re.M):
            assert_lines_are_printed(shown, run(*shlex.split(command, comments=True)).output)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_point_to_existing_files_and_headings(page):
    broken_links = []
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / name if name else page
        if not path.exists() or (anchor and anchor not in list_anchors(path)):
            broken_links.append(f"{name}#{anchor}")
    assert broken_links == []


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_only_installation_and_benchmarks_are_shell_blocks():
    """No test runs a shell block. CI runs the README's itself."""
    pages = {page.name for page in PAGES if "```sh" in page.read_text()}
    assert pages == {"README.md", "benchmarks.md"}
