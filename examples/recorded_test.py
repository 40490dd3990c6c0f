"""A recorded run as an offline test.

Record it once, on a real model:  python examples/recorded_test.py
Then test, with no model at all:  pytest examples/recorded_test.py
"""

from pathlib import Path

import anabranch as ab
from anabranch.stores.care import pack, unpack

RECORDING = Path(__file__).with_name("slogan.run")


class Slogan(ab.Workflow):
    """Draft three slogans, and keep the shortest."""

    def __init__(self) -> None:
        self.writer = ab.Agent("Write one slogan for the product. Reply with only the slogan.")

    def forward(self, session: ab.Session) -> ab.Session:
        return min(ab.parallel(session, [self.writer] * 3), key=lambda draft: len(draft.text))


def test_the_workflow_still_does_what_was_recorded(tmp_path: Path) -> None:
    run_id = unpack(RECORDING, store=tmp_path)
    run = ab.replay(Slogan(), run_id, store=tmp_path)  # raises ab.Diverged, with a diff, if not
    assert run.result.usage.requests == 1 and run.usage.requests == 3


if __name__ == "__main__":
    RECORDING.unlink(missing_ok=True)
    pack(ab.run(Slogan(), ab.Session("A bicycle bell.")).id, RECORDING)
