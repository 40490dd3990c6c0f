"""Draws the CPU time of the last whole run: python plot.py RESULTS.json PICTURE.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

results = json.loads(Path(sys.argv[1]).read_text())["results"]
results = [result for result in results if result["run"] == results[-1]["run"]]
shown = ["cold", "loop", "loop-durable", "loop-stream", "fanout", "fork", "fork-durable", "chat"]
figure = Figure(figsize=(16, 5.5), layout="constrained")
for axes, workload in zip(figure.subplots(2, 4).flat, shown, strict=True):
    forks = workload.startswith("fork")
    rows = [r for r in results if r["workload"] == workload and "cpu_s" in r]
    bars = sorted(
        (r["cpu_s"] * (1e3 / r["prompts"] if forks else 1), r["driver"], r["status"])
        for r in rows
        if r["status"] == "ok" or (forks and r["status"] == "timeout")
    )[::-1]
    colours = {"anabranch": "#0b7a75", "floor": "#d5d9de"}
    drawn = axes.barh(
        [name for _, name, _ in bars],
        [value for value, _, _ in bars],
        color=[colours.get(name.split("-")[0], "#8993a0") for _, name, _ in bars],
    )
    axes.bar_label(drawn, fmt="{:.3g}", padding=3)
    axes.set_title(f"{workload}: CPU {'ms a fork' if forks else 'seconds'}", loc="left")
    axes.margins(x=0.15)
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
figure.savefig(sys.argv[2], dpi=100)
