"""Evaluating, optimising and comparing."""

import json
import runpy

from support import ROOT

from anabranch.testing import ScriptedModel


def test_it_gains_from_examples_and_saves_them(tmp_path, monkeypatch, capsys):
    example = runpy.run_path(str(ROOT / "examples/tune.py"))
    model = ScriptedModel(lambda r: r.messages[-2].text if len(r.messages) > 1 else "Ortiz")
    wrapped = example["dispatcher"].wrap(lambda call, proceed: proceed(call.replace(model=model)))
    monkeypatch.setitem(example["main"].__globals__, "dispatcher", wrapped)
    monkeypatch.chdir(tmp_path)
    example["main"]()
    printed = capsys.readouterr().out
    assert "Before: 33%" in printed
    assert int(printed.partition("After: ")[2].partition("%")[0]) > 60
    assert json.loads((tmp_path / "dispatcher.json").read_text())["examples"]["k"] == 4
