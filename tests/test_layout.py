"""The import graph follows the layers in docs/architecture.md, and has no cycle."""

import ast
import graphlib
import re

from conftest import ROOT, run_python

MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("bpfast/**/*.py")
}


def read_layers():
    """Return each package's layer number, from the rows `| 3 | `kernels/` | ...` of the manual."""
    rows = re.findall(r"^\| (\d+) \|(.*?)\|", (ROOT / "docs/architecture.md").read_text(), re.M)
    return {name: int(layer) for layer, cell in rows for name in re.findall(r"`(\w+)", cell)}


def list_imports(module):
    """Return the modules of bpfast that `module` imports, in functions and for annotations too."""
    imported = set()
    for node in ast.walk(ast.parse(MODULE_PATHS[module].read_text())):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                imported.add(submodule if submodule in MODULE_PATHS else node.module)
    return (imported & MODULE_PATHS.keys()) - {module}


def get_package(module):
    return module.split(".")[1] if "." in module else "__init__"


def test_manual_lists_every_package():
    assert read_layers().keys() == set(map(get_package, MODULE_PATHS))


def test_imports_point_to_lower_layers():
    layers = read_layers()
    upward_imports = [
        f"{module} imports {imported}"
        for module in MODULE_PATHS
        for imported in list_imports(module)
        if layers[get_package(imported)] > layers[get_package(module)]
    ]
    assert upward_imports == []


def test_packages_and_modules_have_no_import_cycle():
    module_graph = {module: list_imports(module) for module in MODULE_PATHS}
    package_graph = {}
    for module, imports in module_graph.items():
        package = get_package(module)
        package_graph.setdefault(package, set()).update(set(map(get_package, imports)) - {package})
    for graph in module_graph, package_graph:
        order = list(graphlib.TopologicalSorter(graph).static_order())  # Raises CycleError.
        assert len(order) == len(graph)


def test_loading_a_model_does_not_import_numba():
    script = (
        "import sys, bpfast; m = bpfast.load(sys.argv[1]); print('numba' in sys.modules, m.classes)"
    )
    result = run_python("-c", script, ROOT / "tests/released/format-1/table.npz")
    assert result.stdout == "False ['big' 'small']\n"
