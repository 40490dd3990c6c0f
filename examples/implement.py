"""Write a folder's missing functions: python examples/implement.py [FOLDER]

A function is missing if it ends in `raise NotImplementedError`. The folder's tests, run by pytest,
judge every attempt. The folder itself is never changed.
"""

import ast
import re
import sys
from contextlib import suppress
from pathlib import Path
from textwrap import dedent, indent

import anabranch as ab
from anabranch.progress import Progress
from anabranch.tools import shell, write_file

ATTEMPTS, ROUNDS = 3, 4
TEST = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -vv --tb=no --no-header"


class Implement(ab.Workflow):
    """Try each missing function several times at once, and merge the attempts that pass."""

    def forward(self, session: ab.Session) -> ab.Session:
        tested = test(session)
        for _ in range(ROUNDS):
            if "NotImplementedError" not in tested.output.stdout:
                break
            attempts = [Attempt(path, stub) for path, stub in stubs(session)] * ATTEMPTS
            results = zip(attempts, ab.parallel(session, attempts), strict=True)
            winners = {attempt: new for attempt, new in results if score(new) > score(tested)}
            session = session.merge(*winners.values())  # three-way: they edit the same file
            tested = test(session)
        if tested.output.exit_code != 0:
            raise ab.Error(f"The tests do not pass.\n{tested.text}", session=tested)
        return tested


class Attempt(ab.Workflow):
    """Write one function, and test it in this branch's own copy of the files."""

    coder = ab.Agent("You write Python. Reply with only the code, no explanation.")

    def __init__(self, path: str, stub: ast.FunctionDef) -> None:
        self.name, self.path, self.stub = stub.name, path, stub

    def forward(self, session: ab.Session) -> ab.Session:
        source = session.files[self.path].decode("utf-8-sig")
        # Earlier rounds would distract a small model, so a later one asks in a chat of its own.
        chat = ab.Session().fork(session.branch) if session.chunks else session
        with suppress(ab.Truncated, SyntaxError):  # an unusable reply just loses
            chat = self.coder(chat.say(request(source, self.stub)))
            filled = fill(source, self.stub, chat.text)
            session = session.merge(chat) if session.chunks else chat
            session = write_file.call(session, path=self.path, content=filled)
        return test(session)


def test(session: ab.Session) -> ab.Session:
    return shell.call(session, command=TEST, timeout=30)


def score(tested: ab.Session) -> int:
    """How many tests pass, or 0 if one fails for any reason but another missing function."""
    report = tested.output.stdout
    broken = re.search(r"^(FAILED|ERROR) (?!.* - NotImplementedError)", report, re.MULTILINE)
    return 0 if broken else report.count(" PASSED")


def is_stub(node: ast.AST) -> bool:
    last = ast.unparse(node.body[-1]) if isinstance(node, ast.FunctionDef) else ""
    return last.startswith("raise NotImplementedError")


def stubs(session: ab.Session) -> list[tuple[str, ast.FunctionDef]]:
    paths = [p for p in session.files if p.endswith(".py") and b"NotImpl" in session.files[p]]
    return [(p, n) for p in paths for n in ast.walk(ast.parse(session.files[p], p)) if is_stub(n)]


def request(source: str, stub: ast.FunctionDef) -> str:
    # Shown other stubs, a small model sets about all of them.
    rest = "\n".join(ast.unparse(node) for node in ast.parse(source).body if not is_stub(node))
    return (
        f"The module so far:\n```python\n{rest}\n```\n\nWrite the Python function "
        f"`{stub.name}({ast.unparse(stub.args)})`. {ast.get_docstring(stub) or ''}"
    )


def fill(source: str, stub: ast.FunctionDef, reply: str) -> str:
    """The source, with the reply's imports and function body in place of the stub's `raise`."""
    code = dedent(re.split(r"```\w*", reply)[1] if "```" in reply else reply)
    tree, lines, old = ast.parse(code), source.split("\n"), stub.body[-1]
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    for new in ast.walk(tree):
        if isinstance(new, ast.FunctionDef) and new.name == stub.name:
            body = imports + new.body[bool(ast.get_docstring(new)) :]
            text = "\n".join(dedent(ast.get_source_segment(code, n, padded=True)) for n in body)
            text = indent(text, lines[old.lineno - 1][: old.col_offset])
            return "\n".join([*lines[: old.lineno - 1], text, *lines[old.end_lineno :]])
    return source


if __name__ == "__main__":
    try:
        task = ab.Session(files=sys.argv[1] if sys.argv[1:] else Path(__file__).parent / "sample")
        with Progress() as progress:
            run = ab.run(Implement(), task, on_event=progress)
    except ab.Error as error:
        sys.exit("\n".join([str(error), *getattr(error, "__notes__", [])]))
    print(run.result.files.diff(task.files))
    for path in sorted({path for path, _ in stubs(task)}):
        for line in run.result.blame(path):
            print(f"{line.branch:>20} | {line.text}")
    print(f"\nThe tests pass. {run.usage}\nRun {run.id} gave Session {run.result.id}")
    print(f"To keep the code: anabranch export {run.id} FOLDER")
