"""Runs a release's manual and examples on today's code: python scripts/check_release.py [COMMIT]

The commit's own tests run them, from a copy of its tree that has no `src`, so `anabranch` is the
one in this environment. Arguments after COMMIT go to pytest.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LAST_RELEASE = "bfaf82b"
TESTS = [
    "tests/test_docs.py::test_the_code_runs",
    "tests/examples",
    "tests/cluster/test_example.py",
]
PRIVATE_PATCH = re.compile(r'^ *monkeypatch\.setattr\("anabranch[\w.]*\._.*\n', re.MULTILINE)


def copy_without_source(commit: str, folder: str) -> None:
    command = ["git", "archive", commit, "--", ".", ":(exclude)src"]
    archived = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE)
    if archived.returncode:
        sys.exit(f"Git cannot read {commit}. In a shallow clone, run `git fetch --unshallow`.")
    subprocess.run(["tar", "-xf", "-", "-C", folder], input=archived.stdout, check=True)


def drop_private_patches(mock: Path) -> None:
    """The mock provider shortens back-off through private names, which were never promised."""
    mock.write_text(PRIVATE_PATCH.sub("", mock.read_text()))


def main(commit: str = LAST_RELEASE, *options: str) -> int:
    with tempfile.TemporaryDirectory(prefix="anabranch-release-") as folder:
        copy_without_source(commit, folder)
        drop_private_patches(Path(folder, "tests/support/provider.py"))
        command = [sys.executable, "-m", "pytest", "-ra", *TESTS, *options]
        return subprocess.run(command, cwd=folder).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
