"""Each public function has a numpydoc docstring, and every example in a docstring runs."""

import doctest
import importlib
import inspect

import pytest
from conftest import ROOT

import bpfast

MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted(ROOT.glob("bpfast/**/*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", MODULES_WITH_EXAMPLES)
def test_examples_print_what_they_show(name):
    results = doctest.testmod(importlib.import_module(name))
    assert results.attempted > 0 and results.failed == 0


def test_public_functions_document_parameters_returns_and_an_example():
    missing_sections = [
        f"{name}: {section}"
        for name in bpfast.__all__
        if inspect.isfunction(getattr(bpfast, name))
        for section in ("Parameters", "Returns", "Examples")
        if f"{section}\n---" not in inspect.getdoc(getattr(bpfast, name))
    ]
    assert missing_sections == []
