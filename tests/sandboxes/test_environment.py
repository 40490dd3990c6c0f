"""A project's own packages, in every branch."""

import json
import shutil
import subprocess
import sys
import venv

import msgspec
import pytest
from support.confinement import require
from support.folders import contents

import anabranch as ab
from anabranch.tools import shell


@pytest.fixture(params=["bubblewrap", "landlock", "unconfined"])
def sandbox(request):
    require(request.param)
    return f"local:{request.param}"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def out(session, command):
    result = shell.call(session, command=command).output
    assert result.exit_code == 0, result
    return result.stdout


@pytest.fixture
def project(tmp_path):
    venv.create(tmp_path / "my project/.venv", symlinks=True)
    return tmp_path / "my project"


def site(project):
    return next(project.glob(".venv/lib/*/site-packages"))


def test_without_an_environment_python_is_the_running_one(sandbox, project):
    session = ab.Session("Go.", files=project, sandbox=sandbox)
    shutil.rmtree(project)
    look = "python -c 'import sys, msgspec; print(sys.version, msgspec.__file__)'"
    assert out(session, look) == f"{sys.version} {msgspec.__file__}\n"
    prefix = out(session, "python -c 'import sys; print(sys.prefix)'")
    assert (prefix == f"{sys.prefix}\n") == (sandbox != "local:unconfined")


def test_the_virtual_environment_is_used_and_not_tracked(sandbox, project):
    write(site(project), {"dependency.py": "print('installed')"})
    session = ab.Session("Go.", files=project, sandbox=sandbox)
    for branch in (session, session.fork("other")):
        done = shell.call(branch, command="python -m dependency; .venv/bin/python -m dependency")
        assert done.output.stdout == "installed\ninstalled\n"
        assert not done.files
    if sandbox != "local:unconfined":
        shell.call(session, command="rm -r .venv/lib; touch .venv/new")
        assert (site(project) / "dependency.py").exists()
        assert not (project / ".venv/new").exists()


@pytest.mark.parametrize("installer", ["pth", "finder", "renamed", "copy"])
def test_imports_find_the_code_of_the_branch(sandbox, project, installer):
    source = "lib" if installer == "renamed" else "src/app"
    write(project, {f"{source}/__init__.py": "print('the folder')"})
    mapping = f"MAPPING: dict[str, str] = { ({'app': str(project / source)})!r}\n"
    records = {
        "pth": {"_app.pth": f"{project}/src\n"},
        "copy": {
            "app/__init__.py": "print('the installed copy')",
            "app-1.dist-info/direct_url.json": json.dumps({"url": project.as_uri()}),
        },
    }
    write(site(project), records.get(installer, {"__editable___app_1_finder.py": mapping}))
    session = ab.Session("Go.", files=project, sandbox=sandbox)
    branch = session.write(f"{source}/__init__.py", "print('the branch')")
    assert out(branch, "cd ~; python -c 'import app'") == "the branch\n"


BACKEND = """
import os, zipfile

def build_editable(folder, config_settings=None, metadata_directory=None):
    name, info = "app-1-py3-none-any.whl", "app-1.dist-info"
    with zipfile.ZipFile(f"{folder}/{name}", "w") as wheel:
        wheel.writestr("app.pth", os.getcwd())
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\\nName: app\\nVersion: 1\\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr(f"{info}/entry_points.txt", "[console_scripts]\\napp = app:main\\n")
        wheel.writestr(f"{info}/RECORD", "")
    return name
"""


def test_an_unconfined_install_leaves_the_users_environment_alone(tmp_path):
    project = tmp_path / "my project"
    venv.create(project / ".venv", symlinks=True, with_pip=True)
    build = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    code = "def main(): print('the folder')"
    write(project, {"pyproject.toml": build, "backend.py": BACKEND, "app.py": code})
    install = "pip install -q --no-index --no-build-isolation --disable-pip-version-check -e ."
    subprocess.run(f".venv/bin/{install}", shell=True, cwd=project, check=True)
    before = contents(project)

    session = ab.Session("Go.", files=project, sandbox="local:unconfined")
    session = session.write("app.py", code.replace("folder", "branch"))
    done = shell.call(session, command=f"app && {install} && . .venv/bin/activate && {install}")
    assert (done.output.exit_code, done.output.stdout) == (0, "the branch\n"), done.output
    assert out(done, "cd ~; env -u PYTHONPATH app") == "the branch\n"
    assert contents(project) == before


def test_damaged_install_records_are_passed_over(project):
    junk = ["", "\0", "[1]", '{"url": 3}', '{"url": "file://[/\\u0000"}', "MAPPING = {1: 2}", "/\0"]
    junk += ["MAPPING = {1, 2}", "MAPPING = {'a': (}", '{"url": "file:///a%00"}']
    for number, text in enumerate(junk):
        names = f"{number}.pth", f"__editable__{number}_finder.py"
        write(site(project), dict.fromkeys([*names, f"{number}.dist-info/direct_url.json"], text))
    assert out(ab.Session("Go.", files=project), "echo $VIRTUAL_ENV") == f"{project}/.venv\n"


def test_an_environment_made_of_links_shows_nothing_else(project, tmp_path):
    write(tmp_path, {"private/canary": "tweet"})
    for link in (project / "node_modules", project / ".venv/share"):
        link.symlink_to(tmp_path / "private")
    look = f"cat node_modules/canary .venv/share/canary '{tmp_path}/private/canary' || true"
    assert out(ab.Session("Go.", files=project), look) == ""


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed.")
def test_node_modules_are_used_and_own_packages_are_the_branch(sandbox, tmp_path):
    files = {
        "node_modules/dependency/index.js": "module.exports = 'installed'",
        "node_modules/dependency/cli": "#!/bin/sh\necho tool\n",
        "packages/own/index.js": "module.exports = 'the folder'",
    }
    write(tmp_path, files)
    (tmp_path / "node_modules/dependency/cli").chmod(0o755)
    for link, target in {".bin/tool": "../dependency/cli", "@us/own": "../../packages/own"}.items():
        (tmp_path / "node_modules" / link).parent.mkdir()
        (tmp_path / "node_modules" / link).symlink_to(target)
    session = ab.Session("Go.", files=tmp_path, sandbox=sandbox)
    branch = session.write("packages/own/index.js", "module.exports = 'the branch'")
    script = (
        """mkdir node_modules/.cache; tool; node -p 'require("dependency")+require("@us/own")'"""
    )
    done = shell.call(branch, command=script)
    assert done.output.stdout == "tool\ninstalledthe branch\n"
    assert list(done.files) == ["packages/own/index.js"]
    assert not (tmp_path / "node_modules/.cache").exists()
