import runpy
import subprocess
import sys

import pytest
from support import ROOT

import anabranch as ab

EXAMPLE = ROOT / "examples/remember.py"


def test_the_embedded_model_remembers_in_the_next_process():
    pytest.importorskip("onnxruntime")
    subprocess.run([sys.executable, EXAMPLE, "My dog is called Biscuit."], check=True)
    assert [fact.text for fact in ab.Memory(scope="user/me").facts()] == [
        "My dog is called Biscuit."
    ]
    flow = runpy.run_path(str(EXAMPLE))["Remember"]()
    steady = ab.Model("local", temperature=0)
    run = ab.run(flow, ab.Session("What is the name of my pet?"), model=steady)
    assert "Biscuit" in run.result.text
    assert ab.replay(flow, run.id).result == run.result
