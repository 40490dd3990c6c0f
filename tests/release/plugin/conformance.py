"""The package's own tests. They find its back ends by name, so it must be installed."""

import pytest

import anabranch as ab
from anabranch.memory import open_memory
from anabranch.stores import open_store
from anabranch.testing.memory import MemorySuite
from anabranch.testing.models import ModelSuite
from anabranch.testing.sandboxes import SandboxSuite
from anabranch.testing.stores import StoreSuite
from anabranch.tools import shell


class TestModel(ModelSuite):
    @pytest.fixture
    def model(self):
        return ab.Model("toy:polly")


class TestSandbox(SandboxSuite):
    @pytest.fixture
    def sandbox(self):
        return ab.Sandbox("toy:unconfined")


class TestMemory(MemorySuite):
    @pytest.fixture
    def backend(self):
        return open_memory("toy://")


class TestStore(StoreSuite):
    @pytest.fixture
    def store(self, tmp_path):
        return open_store(f"toy://{tmp_path}/shelf")


def test_all_four_in_one_run(tmp_path):
    store, memory = f"toy://{tmp_path}/shelf", ab.Memory("toy://", scope="ada")
    memory.add("Ada drinks tea")

    @ab.workflow
    def flow(session):
        session = shell.call(memory.recall(session), command="echo brewed >pot")
        return ab.Agent("Repeat.")(ab.ask(session, "Milk?"))

    task = ab.Session("What tea?", sandbox="toy:unconfined")
    run = ab.run(flow, task, model="toy:polly", store=store)
    run.answer(run.pending[0].id, "No milk.")
    result = ab.run(flow, id=run.id, store=store).result
    assert result.text.startswith("polly heard: ") and result.text.endswith("No milk.")
    assert (result.files["pot"], result.chunks[1].text) == (b"brewed\n", "- Ada drinks tea")
    assert ab.replay(flow, run.id, store=store).result == result
