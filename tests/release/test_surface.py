"""What is public is promised. `python scripts/api_reference.py --promise` adds to the promise."""

import re
import runpy
from importlib import import_module
from types import SimpleNamespace

import pytest
from support import ROOT


@pytest.fixture(scope="module")
def api():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/api_reference.py")))


def named(api):
    for module in api.modules():
        yield from ((module, e) for _, e in api.entries(module) if e.kind != "unnamed")


def test_modules_names_and_signatures_are_as_promised(api):
    assert api.surface().splitlines() == api.SURFACE.read_text().splitlines()


def test_the_reference_lists_every_public_module(api):
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.M)
    assert listed == [module for module in api.modules() if api.exported(module)]


def test_every_name_is_there_and_no_class_has_more(api):
    for module, entry in named(api):
        found = getattr(import_module(module), entry.name)
        if entry.kind == "class":
            own = {name for name in vars(found) if not name.startswith(("_", "test_"))}
            assert own <= {member.name for member in entry.members}, entry.name


def test_every_name_and_method_has_a_docstring(api):
    for _, entry in named(api):
        methods = [m for m in entry.members if m.kind == "function" and m.name[0] != "_"]
        assert [one.name for one in (entry, *methods) if not one.doc] == [], entry.name


def test_nothing_in_the_main_module_gives_an_any(api):
    for entry in (entry for module, entry in named(api) if module == "anabranch"):
        for one in (entry, *entry.members):
            given = [s if one.kind == "field" else s.partition(" -> ")[2] for s in one.signatures]
            assert not re.search(r"\bAny\b", " ".join(given)), one.signatures


def test_the_manual_and_examples_import_only_what_is_promised(api):
    for file in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]:
        for module, names in re.findall(r"from (anabranch\S*) import ([\w, ]+)", file.read_text()):
            for name in names.strip().split(", "):
                assert name in api.exported(module) or f"{module}.{name}" in api.modules(), file
