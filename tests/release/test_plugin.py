"""A third party's package, built and installed on its own, adds a back end of each kind."""

import ast
import os
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

PACKAGE = Path(__file__).with_name("plugin")


def run(*command, **options):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_it_passes_the_four_suites(tmp_path):
    source, site = shutil.copytree(PACKAGE, tmp_path / "source"), tmp_path / "site"
    run("-m", "hatchling", "build", "--target", "wheel", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    run("-m", "installer", "--prefix", site, "--no-compile-bytecode", wheel)
    shutil.move(source / "conformance.py", tmp_path)
    shutil.rmtree(source)
    (installed,) = site.rglob("toybox")
    settings = {"PYTHONPATH": str(installed.parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    said = run("-m", "pytest", "-v", "conformance.py", cwd=tmp_path, env=os.environ | settings)
    assert all(f"Test{kind}::" in said for kind in ("Model", "Sandbox", "Memory", "Store"))
    assert "skipped" not in said


def test_it_uses_only_public_names_and_none_of_our_back_ends():
    for file in PACKAGE.glob("toybox/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("anabranch"):
                assert {name.name for name in node.names} <= {*import_module(node.module).__all__}
                assert "._" not in node.module
            elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
                assert ast.unparse(node.value) == "self"
            elif isinstance(node, ast.ClassDef):
                assert {ast.unparse(base) for base in node.bases} <= {"msgspec.Struct"}
