import subprocess
import sys
from pathlib import Path

PROGRAM = Path(__file__).with_name("typed_workflow.py")
MISTAKES = """
import anabranch as ab
from typed_workflow import Rating, critic, price, task, writer

critic(task).output.starz  # [attr-defined]
critic("a text")  # [arg-type]
price(None, "tea")  # [arg-type]
rated: ab.Session[Rating] = writer(task)  # [assignment]
ab.run(critic, task, budget=5)  # [arg-type]
ab.run(critic, task, moddel="x")  # [call-arg]
ab.parallel(task, [critic], errors="collect")[0].output  # [union-attr]
ab.load_session("id").output.stars  # [attr-defined]


class Wrong(ab.Workflow[Rating]):
    def forward(self, session: ab.Session) -> ab.Session[str]:  # [override]
        return writer(session)
"""


def test_a_users_program_has_exact_types_and_its_mistakes_are_found(tmp_path):
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = True\nfollow_imports = silent\n"
        "[mypy-typed_workflow]\ndisallow_any_expr = True\ndisallow_any_decorated = True\n"
    )
    command = [sys.executable, "-m", "mypy", "mistakes.py", PROGRAM]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = [line for line in said.splitlines() if ": error: " in line]
    assert [(*error.split(":")[:2], error.split()[-1]) for error in errors] == [
        ("mistakes.py", str(number), line.split()[-1])
        for number, line in enumerate(MISTAKES.splitlines(), 1)
        if "  # [" in line
    ], said


def test_the_types_are_true_when_it_runs(tmp_path):
    done = subprocess.run([sys.executable, PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("Refunded 5.\n")
