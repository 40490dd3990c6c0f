"""Three coding agents on each repository: python examples/repositories.py FOLDER [FOLDER ...]

A folder is a git checkout of a Python or JavaScript project. Its dependencies are installed once.
Each agent works in a branch of its own, with no network, and the project's tests judge it. What
passes is merged, tested again, and committed on a new git branch. The checkout stays as it is.

It needs a model that can use tools well: set ANABRANCH_MODEL. Give --task once for each agent.
"""

import argparse
import sys
from pathlib import Path

import anabranch as ab
from anabranch.progress import Progress
from anabranch.tools import coding, shell

TASKS = [
    "Find a public function with an edge case that no test covers, and add one test for it.",
    "Look at the latest commits. Add or correct one comment that would help to read that code.",
    "Find one mistake or unclear sentence in the documentation, and mend it.",
]


def commands(folder: Path) -> tuple[str, str]:
    """How to install the project, and how to test it."""
    if (folder / "package.json").exists():
        return "npm ci" if (folder / "package-lock.json").exists() else "npm install", "npm test"
    return "pip install -e . pytest", "python -m pytest -q"


class Attempt(ab.Workflow):
    """One task, and then the project's tests on the files that it led to."""

    coder = ab.Agent(
        "You maintain this repository. Make the smallest change that does the task, run the "
        "tests, and answer with one line for the commit message.",
        tools=coding,
        max_steps=40,
    )

    def __init__(self, task: str, test: str) -> None:
        self.task = task
        self.test = test

    def forward(self, session: ab.Session) -> ab.Session:
        done = self.coder(session.say(f"{self.task} The tests are run by `{self.test}`."))
        return shell.call(done, command=self.test)


class Improve(ab.Workflow):
    """Makes every attempt at once, and merges those that pass and fit together."""

    def __init__(self, tasks: list[str], test: str) -> None:
        self.attempts = [Attempt(task, test) for task in tasks]
        self.test = test

    def forward(self, session: ab.Session) -> ab.Session:
        before = shell.call(session.fork("before"), command=self.test)
        if before.output.exit_code != 0:
            raise ab.Error(f"The tests fail before any change.\n{before.text[-3000:]}")
        merged = session
        for attempt in ab.parallel(session, self.attempts, errors="collect"):
            if isinstance(attempt, ab.Session) and attempt.output.exit_code == 0:
                candidate = merged.merge(attempt)
                merged = merged if candidate.conflicts else candidate
        if merged.files == session.files:
            raise ab.Error("No attempt made a change that passes the tests.")
        tested = shell.call(merged, command=self.test)
        if tested.output.exit_code != 0:
            raise ab.Error(f"The changes fail together.\n{tested.text[-3000:]}", session=tested)
        return tested


def improve(folder: Path, tasks: list[str], model: ab.Model | None = None) -> str:
    """Returns the name of the new git branch."""
    setup, test = commands(folder)
    start = ab.Session(files=folder, sandbox=ab.Sandbox(setup=setup))
    with Progress() as progress:
        run = ab.run(Improve(tasks, test), start, model=model, on_event=progress)
    answers = [c.text for c in run.result.chunks if c.kind == "answer"]
    message = "Make small improvements\n\n" + "\n".join(f"- {answer}" for answer in answers)
    branch = f"anabranch/{run.id}"
    run.result.commit(folder, branch=branch, message=message)
    print(run.result.files.diff(start.files))
    return branch


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", metavar="FOLDER", type=Path, nargs="+")
    parser.add_argument("--task", action="append")
    args = parser.parse_args()
    for folder in args.folders:
        try:
            print(f"{folder}: committed on {improve(folder, args.task or TASKS)}")
        except ab.Error as error:
            sys.exit("\n".join([f"{folder}: {error}", *getattr(error, "__notes__", [])]))
