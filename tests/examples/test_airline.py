"""The desk in a terminal, and erasing a customer. `tests/web` has it behind each client."""

import os
import subprocess
import sys
from pathlib import Path

from support.desk import EXAMPLE, Customer, Desk, check_is_clean

from anabranch.stores import care


def test_it_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 120


def test_it_runs_by_chat_and_by_serve_and_a_customer_can_be_erased(tmp_path):
    with Desk(tmp_path) as desk:
        command = [sys.executable, "-m", "anabranch", "chat", f"{EXAMPLE}:desk"]
        command += ["--deps", f"{EXAMPLE}:ada", "--store", desk.store]
        typed = "Please card.\nPlease poem.\nPlease seat 12A.\n"
        done = subprocess.run(
            command,
            input=typed,
            cwd=tmp_path,
            env=os.environ | desk.env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        check_is_clean(done.stdout)
        for said in ("you said card", "only help with your flights", "Ada: The seat on AB123"):
            assert said in done.stdout

        bob = Customer(desk.open(), "bob")
        bob.say("t", "I like windows. Please MARKER.")
        bob.say("fork", "Please refund 5.", after=bob.rest("t")["id"])
        care.erase(tags={"user": "bob"}, store=desk.store)
        assert bob.get("/threads") == {"threads": []}
        for file in filter(Path.is_file, Path(desk.store).rglob("*")):
            assert b"marker" not in file.read_bytes().lower(), file
        assert bob.say("t", "Please hi.")["status"] == "done"
        assert "window" not in str(desk.clerks.seen[-1])
