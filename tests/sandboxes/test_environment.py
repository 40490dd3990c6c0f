"""A project's own packages, in every branch."""

import json
import shutil
import subprocess
import sys
import venv

import msgspec
import pytest
from support.confinement import require
from support.folders import Script, contents, make
from support.packages import EDITABLE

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


def test_an_install_leaves_the_users_environment_alone(sandbox, tmp_path):
    project = tmp_path / "my project"
    venv.create(project / ".venv", symlinks=True)
    write(project, EDITABLE)
    install = "pip install -q --no-index --no-build-isolation --disable-pip-version-check -e ."
    from_outside = install.replace("pip", f"{sys.executable} -m pip --python .venv/bin/python", 1)
    subprocess.run(from_outside, shell=True, cwd=project, check=True)
    before = contents(project)

    session = ab.Session("Go.", files=project, sandbox=ab.Sandbox(sandbox, network=True))
    session = session.write("app.py", EDITABLE["app.py"].replace("folder", "branch"))
    done = shell.call(session, command=f"app && . .venv/bin/activate && {install}")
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


@pytest.mark.skipif(not shutil.which("npm"), reason="Node.js is not installed.")
def test_npm_installs_beside_the_users_packages_and_grep_finds_them(sandbox, tmp_path):
    def package(name, **more):
        return json.dumps({"name": name, "version": "1.0.0", **more})

    files = {
        "package.json": package("app", dependencies={"old": "1.0.0"}),
        "node_modules/old/package.json": package("old"),
        "node_modules/old/index.js": "// needle",
        "extra/package.json": package("extra"),
        "extra/index.js": "module.exports = 'added'",
    }
    before = contents(make(tmp_path, files))
    session = ab.Session("Go.", files=tmp_path, sandbox=sandbox)
    assert out(session, "grep -rl needle node_modules") == "node_modules/old/index.js\n"
    install = "npm install --silent --offline --no-audit --install-links ./extra"
    online = session.to(ab.Sandbox(sandbox, network=True))
    done = shell.call(online, command=f"{install} && echo >node_modules/old/index.js")
    assert out(done, """node -p 'require("extra")'""") == "added\n"
    assert out(done.fork("other"), "ls node_modules; cat node_modules/old/*.js") == "old\n// needle"
    assert contents(tmp_path) == before


def test_a_toolchain_in_the_home_folder(sandbox, tmp_path, monkeypatch):
    home = make(
        tmp_path / "home",
        {
            ".cargo/bin/rustup": Script(b"#!/bin/sh\ncat $RUSTUP_HOME/*; echo $A $B $A_TOKEN"),
            ".cargo/credentials.toml": "canary",
            ".rustup/toolchain": "stable\n",
        },
    )
    for name, value in {"HOME": home, "A": "a", "B": "b", "A_TOKEN": "t0ken-of-theirs"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("RUSTUP_HOME", raising=False)
    placed = ab.Sandbox(sandbox, path=["~/.cargo/bin"], inherit=["A", "A_TOKEN", "UNSET"])
    session = ab.Session("Go.", sandbox=placed)
    assert out(session, "rustup") == "stable\na [secret]\n"
    if sandbox != "local:unconfined":
        assert out(session, f"cat {home}/.cargo/credentials.toml || :") == ""
    with pytest.raises(ab.SandboxError, match="path list"):
        out(session.to(ab.Sandbox(sandbox, path=["~/missing"])), "true")


def test_a_path_variable_does_not_lose_python(sandbox):
    session = ab.Session("Go.", sandbox=ab.Sandbox(sandbox, env={"PATH": "/opt/mine:/usr/bin"}))
    assert out(session, "python3 -c 'import msgspec'; echo ${PATH%%:*}") == "/opt/mine\n"


def test_proxies_and_certificates_reach_commands_with_the_network(tmp_path, monkeypatch):
    files = {
        "ca.pem": "certificate\n",
        ".npmrc": "registry=https://npm.example/\n//npm.example/:_authToken=canary\n",
        ".config/pip/pip.conf": "[global]\ncert = ~/ca.pem\nindex-url = https://u:canary@pip.example",
    }
    monkeypatch.setenv("HOME", str(make(tmp_path, files)))
    monkeypatch.setenv("https_proxy", "http://me:pr0xy-password@proxy.example:3128")
    for name in ("PIP_CERT", "PIP_CONFIG_FILE", "NPM_CONFIG_REGISTRY", "npm_config_registry"):
        monkeypatch.delenv(name, raising=False)
    look = "cat $PIP_CERT; echo $https_proxy $NPM_CONFIG_REGISTRY; env | grep -c canary; :"
    assert out(ab.Session("Go."), look) == "\n0\n"
    seen = out(ab.Session("Go.", sandbox=ab.Sandbox(network=True)), look)
    assert seen == "certificate\nhttp://me:[secret]@proxy.example:3128 https://npm.example/\n0\n"
