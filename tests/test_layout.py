"""The import contract: modules import only from lower layers, and form no cycle."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name

import pytest
from support import REPOSITORY_ROOT

# From the lowest layer to the highest. docs/development.md describes them.
LAYERS = (
    "errors",
    "arrays",
    "validation",
    "logger",
    "parallel",
    "activations",
    "network",
    "training",
    "evaluation",
    "formats",
    "classifier",
    "geometry",
    "trajectories",
    "molecules",
    "descriptors",
    "structures",
    "learning",
    "atoms",
    "sampling",
    "spins",
    "plots",
    "report",
    "workflows",
    "__init__",
    "cli",
    "__main__",
)
ALLOWED_IMPORTERS = {
    "nn_class.atoms": {"workflows", "cli"},
    "argparse": {"cli"},
    "matplotlib": {"plots", "report"},
}
DYNAMIC_IMPORTS = {"importlib.import_module", "pkgutil.resolve_name", "__import__"}


def read_sources():
    """Return the source text of each module of the package, by relative path."""
    return {
        path.relative_to(REPOSITORY_ROOT).as_posix(): path.read_text()
        for path in (REPOSITORY_ROOT / "nn_class").rglob("*.py")
    }


def get_module_name(path):
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def get_layer(module):
    return (*module.split("."), "__init__")[1]


def iter_imported_names(path, source):
    """Yield the dotted name of each import, including local, lazy and type-checking imports."""
    package = path.rpartition("/")[0].replace("/", ".")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{parent}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute | ast.Name) and ast.unparse(node) in DYNAMIC_IMPORTS:
            yield ast.unparse(node)


def find_violations(sources):
    """Return a message for each violation of the contract in `sources`, a text for each path."""
    graph = {get_module_name(path): set() for path in sources}
    violations = []
    for path, source in sources.items():
        module = get_module_name(path)
        layer = get_layer(module)
        for name in iter_imported_names(path, source):
            if name in DYNAMIC_IMPORTS:
                violations.append(f"{module} imports dynamically, which the contract cannot check")
            for prefix, layers in ALLOWED_IMPORTERS.items():
                if f"{name}.".startswith(f"{prefix}.") and layer not in layers:
                    violations.append(f"{module} may not import {prefix}")
            if name.partition(".")[0] != "nn_class" or name == "nn_class.__version__":
                continue
            target = name if name in graph else name.rpartition(".")[0]
            graph[module].add(target)
            if LAYERS.index(get_layer(target)) > LAYERS.index(layer):
                violations.append(f"{module} imports {target} from a higher layer")
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        violations.append(f"import cycle: {' <- '.join(error.args[1])}")
    return violations


def test_package_satisfies_import_contract():
    sources = read_sources()
    assert {get_layer(get_module_name(path)) for path in sources} == set(LAYERS)
    assert find_violations(sources) == []


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("from nn_class.geometry.pairs import pairs_within", "import cycle"),
        ("lazy from nn_class.geometry import pairs", "import cycle"),
        ("from . import pairs", "import cycle"),
        ("def load():\n    import nn_class.geometry.pairs", "import cycle"),
        ("if TYPE_CHECKING:\n    from nn_class.geometry.pairs import Pairs", "import cycle"),
        ("def load():\n    from nn_class.spins.model import Model", "higher layer"),
        ("from nn_class import Classifier", "higher layer"),
        ("from pkgutil import resolve_name", "imports dynamically"),
        ("importlib.import_module('nn_class.cli')", "imports dynamically"),
        ("import matplotlib.figure", "may not import matplotlib"),
        ("from nn_class.atoms import Frame", "may not import nn_class.atoms"),
    ],
)
def test_contract_rejects_planted_import(statement, expected):
    sources = read_sources()
    sources["nn_class/geometry/frame.py"] += f"\n{statement}\n"
    assert any(
        expected in message and "nn_class.geometry.frame" in message
        for message in find_violations(sources)
    )
