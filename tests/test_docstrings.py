"""Docstrings describe every parameter, and their examples run as doctests."""

import ast
import doctest
import inspect
import re
from importlib import import_module

import pytest
from support import REPOSITORY_ROOT

WORKFLOWS = ("run", "label", "init", "report", "describe", "classify", "learn", "molvec")
PACKAGES = ("nn_class", "nn_class.atoms", "nn_class.sampling", "nn_class.spins")
SOURCE_PATHS = sorted((REPOSITORY_ROOT / "nn_class").rglob("*.py"))


def collect_user_api():
    """Return the classes and functions that the manual documents, by qualified name."""
    names = [(package, name) for package in PACKAGES for name in import_module(package).__all__]
    names += [(f"nn_class.workflows.{name}", name) for name in WORKFLOWS]
    names += [("nn_class.plots.colvar", "plot_log"), ("nn_class.errors", "UserError")]
    members = {f"{module}.{name}": getattr(import_module(module), name) for module, name in names}
    return {name: member for name, member in members.items() if callable(member)}


def collect_methods(classes):
    """Return the public methods that the package defines for `classes`, by qualified name."""
    return {
        method.__qualname__: method
        for cls in filter(inspect.isclass, classes)
        for name, method in inspect.getmembers(cls, inspect.isroutine)
        if not name.startswith("_") or name == "__call__"
        if (getattr(method, "__module__", None) or "").startswith("nn_class")
    }


USER_API = collect_user_api()
USER_CALLABLES = USER_API | collect_methods(USER_API.values())


@pytest.mark.parametrize("name", USER_CALLABLES)
def test_user_api_documents_arguments_result_and_errors(name):
    member = USER_CALLABLES[name]
    docstring = inspect.getdoc(member)
    assert docstring
    if inspect.isclass(member) and not inspect.isfunction(member.__init__):
        parameters = getattr(member, "_fields", ())
    else:
        parameters = inspect.signature(member).parameters
    entries = re.findall(r"^    \**(\w+(?:, \w+)*):", docstring, re.M)
    assert set(parameters) - {"self"} - set(", ".join(entries).split(", ")) == set()
    if inspect.isroutine(member):
        if member.__annotations__["return"] not in (None, "None"):
            assert re.search(r"^(Returns|Yields):", docstring, re.M)
        if re.search(r"^ +raise \w", inspect.getsource(member), re.M):
            assert "Raises:" in docstring


def iter_public_functions(body):
    for node in body:
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            yield from iter_public_functions(node.body)
        elif isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            yield node


def find_undocumented_parameters(path):
    """List the parameters of public functions in `path` that their docstrings do not name."""
    return [
        f"{path.relative_to(REPOSITORY_ROOT)}: {function.name}({parameter.arg})"
        for function in iter_public_functions(ast.parse(path.read_text()).body)
        if "override" not in map(ast.unparse, function.decorator_list)
        for parameter in ast.walk(function.args)
        if isinstance(parameter, ast.arg) and parameter.arg not in ("self", "cls")
        if not re.search(
            rf"`{parameter.arg}`|^    \**(\w+, )*{parameter.arg}(, \w+)*:",
            ast.get_docstring(function) or "",
            re.M,
        )
    ]


def test_public_functions_name_every_parameter():
    assert [name for path in SOURCE_PATHS for name in find_undocumented_parameters(path)] == []


@pytest.mark.parametrize("name", [name for name in USER_API if ">>>" in USER_API[name].__doc__])
def test_docstring_example_passes(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("examples", "testdata"):
        (tmp_path / directory).symlink_to(REPOSITORY_ROOT / directory)
    member = USER_API[name]
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for example in doctest.DocTestFinder().find(member, globs={member.__name__: member}):
        runner.run(example)
    failure_count, attempt_count = runner.summarize()
    assert failure_count == 0 < attempt_count
