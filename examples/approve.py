"""A coding agent whose commands wait for your word: python examples/approve.py FOLDER TASK

It needs a capable model: set ANABRANCH_MODEL, for instance to anthropic:claude-sonnet-5-5.
Stop it at any question, and `anabranch resume ID` carries on later.
"""

import sys

import anabranch as ab
from anabranch.tools import edit_file, list_files, read_file, search_files, shell, write_file


class Coder(ab.Workflow):
    """Change the code, asking before each command."""

    def __init__(self) -> None:
        files = [list_files, search_files, read_file, edit_file, write_file]
        self.agent = ab.Agent(
            "Do the task, and run the tests to check your work.",
            tools=[*files, ab.tool(shell, approve=True)],
            view=ab.View(max_tokens=32_000),
        )

    def forward(self, session: ab.Session) -> ab.Session:
        return self.agent(session)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    task = ab.Session(sys.argv[2], files=sys.argv[1])
    run = ab.run(Coder(), task)
    while run.status == "paused":
        for item in run.pending:
            word = input(f"[{run.id}] Run {item.args!r}? Say y, or why not: ")
            if word == "y":
                run.approve(item.id)
            else:
                run.reject(item.id, word)
        run = ab.run(Coder(), id=run.id)
    print(run.result.text, run.result.files.diff(task.files), run.usage, sep="\n")
    print(f"To keep the changes: anabranch export {run.id} {sys.argv[1]}")
