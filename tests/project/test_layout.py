"""The import rule that import-linter has no contract for: a folder is entered only through its interface."""

import ast
import importlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "calib_lightning"
FOLDERS = sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))


def interface(folder):
    return {
        name.name for line in ast.parse((PACKAGE / folder / "__init__.pyi").read_text()).body for name in line.names
    }


def imports_from_other_folders(source, own_folder):
    """Yields each as its module's parts after the package's name, and the name that is taken."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in node.names:
                package, *parts = (node.module if isinstance(node, ast.ImportFrom) else name.name).split(".")
                if package == PACKAGE.name and parts and parts[0] in FOLDERS and parts[0] != own_folder:
                    yield parts, name.name


def trespasses(source, own_folder):
    imports = imports_from_other_folders(source, own_folder)
    return [".".join([*parts, name]) for parts, name in imports if parts[1:] or name not in interface(parts[0])]


def test_other_folders_import_only_the_interface():
    for path in PACKAGE.rglob("*.py"):
        assert trespasses(path.read_text(), path.relative_to(PACKAGE).parts[0]) == [], path


@pytest.mark.parametrize(
    "line",
    [
        "from calib_lightning.data.splits import Splits",
        "from calib_lightning.data import splits",
        "import calib_lightning.data.splits",
    ],
)
def test_the_rule_sees_each_way_around_it(line):
    assert trespasses(line, "methods") and not trespasses(line, "data")


@pytest.mark.parametrize("folder", FOLDERS)
def test_each_name_of_an_interface_exists_and_no_module_hides_it(folder):
    stub = ast.parse((PACKAGE / folder / "__init__.pyi").read_text())
    objects = {name.name for line in stub.body if line.module for name in line.names}
    assert not objects & {path.stem for path in (PACKAGE / folder).iterdir()}
    package = importlib.import_module(f"{PACKAGE.name}.{folder}")
    assert [name for name in interface(folder) if not hasattr(package, name)] == []
