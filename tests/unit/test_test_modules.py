"""Shared helpers live in plain modules: importing a test module would run or collect it twice."""

import ast
import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
_TEST_MODULE = re.compile(r"(tests(\.\w+)*\.|\.+(\w+\.)*|)(test_\w+|conftest)(\.\w+)*")


def named_modules(source):
    """What it imports, and dotted names in strings, which `monkeypatch` would import."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = "." * node.level + (f"{node.module}." if node.module else "")
            yield from (package + alias.name for alias in node.names)
        elif isinstance(node, ast.Constant) and str(node.value).startswith("tests."):
            yield node.value


def imported_tests(source):
    return [name for name in named_modules(source) if _TEST_MODULE.fullmatch(name)]


@pytest.mark.parametrize(
    "source",
    [
        "from tests.condor.test_annex import Annex",
        "from tests.condor import conftest",
        "from . import test_annex",
        "import test_annex",
        "patch('tests.condor.test_annex.CHECK')",
    ],
)
def test_each_way_to_import_one_is_found(source):
    assert imported_tests(source)


def test_nothing_imports_a_test_module():
    files = [file for top in ("tests", "scripts") for file in (CHECKOUT / top).rglob("*.py")]
    found = {file: imported_tests(file.read_text()) for file in files}
    assert {file: names for file, names in found.items() if names} == {}
