import json
import runpy
from statistics import mean

import pytest
from support import ROOT, public_data

import anabranch as ab

recalls = runpy.run_path(str(ROOT / "benchmarks/memory_recall.py"))["recalls"]


def test_the_default_search_finds_locomo_evidence(tmp_path):
    """On the first conversation. The benchmark does them all."""
    pytest.importorskip("onnxruntime")
    sample = json.loads(public_data("locomo-five.json").read_text())[0]
    assert mean(recalls(sample, ab.Memory(tmp_path, scope="locomo"))) >= 0.75
