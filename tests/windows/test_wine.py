"""Runs other tests with Windows' Python, under Wine."""

import os
import shutil
import subprocess
import sys
from pathlib import PureWindowsPath

import pytest
from support import ROOT, TOOLS, need

HOME = TOOLS / "wine"
PYTHON = HOME / "python"
SECONDS = 1500

PARTS = {
    "differences": ["windows/test_differences.py"],
    "the service": ["web/test_service_life.py"],
    "sessions and files": ["session", "files"],
    "runs": ["run"],
    "the store": ["stores"],
    "the command line": ["cli"],
}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Wine is installed on Linux only.")


def there(path):
    return str(PureWindowsPath("Z:", path))


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    """Runs a command with a prefix of this module's own, so that all in it can be ended."""
    need((HOME / "prefix/ready").exists(), "wine")
    folder = tmp_path_factory.mktemp("wine")
    prefix = folder / "prefix"
    # Its system folder is 700 MB, and is only read.
    (prefix / "drive_c").mkdir(parents=True)
    (prefix / "drive_c/windows").symlink_to(HOME / "prefix/drive_c/windows")
    rest = [path for path in (HOME / "prefix").iterdir() if path.name != "drive_c"]
    subprocess.run(["cp", "-a", *rest, prefix], check=True)
    packages = prefix / "drive_c/python/Python311/site-packages"
    packages.mkdir(parents=True)
    (packages / "anabranch.pth").write_text(there(ROOT / "src"))
    shutil.copy(ROOT / "tests/windows/usercustomize.py", packages)
    env = {name: os.environ[name] for name in ("PATH", "HOME", "USER", "CI") if name in os.environ}
    env |= {
        "LC_ALL": "C.UTF-8",
        "PYTHONUSERBASE": r"C:\python",
        "UNDER_WINE": "1",
        "WINEDEBUG": "-all",
        "WINEPATH": f"{there(PYTHON)};{there(PYTHON / 'Library/bin')}",
        "WINEPREFIX": str(prefix),
    }

    def run(*command, output=subprocess.PIPE):
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        return subprocess.run(command, cwd=ROOT, env=env, timeout=SECONDS, **streams)

    try:
        # With no pipes: the server and its services would keep them open.
        run("wineserver", "--persistent", output=subprocess.DEVNULL)
        for name in ("TEMP", "TMP"):  # on the drive whose paths Linux's git can be given
            setting = [r"HKCU\Environment", "/f", "/v", name, "/d", there(folder)]
            run("wine", "reg", "add", *setting, output=subprocess.DEVNULL)
        yield run
    finally:
        subprocess.run(["wineserver", "-k"], env=env)


@pytest.mark.timeout(SECONDS + 100)
@pytest.mark.parametrize("part", PARTS)
def test_under_wine(wine, part):
    paths = [f"tests/{path}" for path in PARTS[part]]
    options = ["-q", "--tb=short", "-p", "no:cacheprovider"]
    done = wine("wine", PYTHON / "python.exe", "-m", "pytest", *options, *paths)
    print(done.stdout.decode(errors="replace"))
    assert done.returncode == 0
