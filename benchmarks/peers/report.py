"""Results as Markdown: a table for each workload, and the ratios over whole runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import median
from typing import Any

from workloads import Workload

Result = dict[str, Any]


def table(workload: Workload, results: Sequence[Result]) -> str:
    columns: dict[str, Callable[[Result], float]] = {
        "wall s": lambda r: r["wall_s"],
        "CPU s": lambda r: r["cpu_s"],
        "peak RSS MB": lambda r: round(r["rss_bytes"] / 1e6),
    }
    if workload.function == "fork":
        columns["CPU ms/fork"] = lambda r: r["cpu_s"] * 1e3 / r["prompts"]
        columns["RSS growth MB"] = lambda r: (r["rss_bytes"] - r["rss_before_bytes"]) / 1e6
    elif workload.size:
        columns["sent MB"] = lambda r: r["server"]["request_bytes"] / 1e6
    if workload.function == "fanout":
        columns["peak in flight"] = lambda r: r["server"]["peak_in_flight"]
    if workload.durable:
        columns["disk MB"] = lambda r: r["disk_bytes"] / 1e6
    if workload.durable and workload.function == "fork":
        columns["disk KB/fork"] = lambda r: r["disk_bytes_per_fork"] / 1e3

    def cell(result: Result, value_of: Callable[[Result], float]) -> str:
        if result["status"] in ("ok", "timeout"):
            with suppress(KeyError):
                value = value_of(result)
                return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
        return "-"

    rows = [["driver", *columns, "note"], ["---", *["--:"] * len(columns), "---"]]
    for result in results:
        note = "" if result["status"] == "ok" else f"{result['status']}: {result['note']}"
        cells = [cell(result, value_of) for value_of in columns.values()]
        rows.append([result["driver"], *cells, note.replace("|", r"\|")])
    title = workload.name + (f" (n = {workload.size})" if workload.size else "")
    return f"### {title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def is_ours(driver: str) -> bool:
    return driver.startswith("anabranch")


def is_peer(driver: str) -> bool:
    return driver != "floor" and not is_ours(driver)


def cost(workload: Workload, result: Result) -> float | None:
    """CPU seconds, or milliseconds a fork. None if the run did too little to be compared."""
    if workload.function == "fork" and result["status"] in ("ok", "timeout"):
        return result["cpu_s"] * 1e3 / result["prompts"] if result.get("prompts") else None
    return result["cpu_s"] if result["status"] == "ok" else None


def ratios(workloads: Sequence[Workload], results: Sequence[Result]) -> str:
    """Anabranch against the best peer. Each ratio is of two figures from the same whole run."""
    lines = [
        "| CPU time | Anabranch | Best peer | Its time | Peer ÷ Anabranch | Whole runs |",
        "|---|--:|---|--:|--:|--:|",
    ]
    notes = []
    for workload in workloads:
        runs: dict[int, dict[str, Result]] = {}
        for result in results:
            if result["workload"] == workload.name and cost(workload, result) is not None:
                runs.setdefault(result["run"], {})[result["driver"]] = result
        contested = [run for run in runs.values() if any(map(is_peer, run))]
        for name in sorted({name for run in contested for name in run if is_ours(name)}):
            lines.append(_ratio_row(workload, name, [run for run in contested if name in run]))
        with_ours = [run for run in runs.values() if "anabranch" in run]
        if workload.function == "fanout" and (both := [r for r in with_ours if "floor" in r]):
            walls = [run["anabranch"]["wall_s"] / run["floor"]["wall_s"] for run in both]
            notes.append(f"`{workload.name}` takes {_span(walls)} times the floor's wall time.")
    load = max(result["load_average"] for result in results)
    notes.append(f"Times are medians. The load average was at most {load:.1f}.")
    return "### Against the best peer\n\n" + "\n".join(lines) + "\n\n" + " ".join(notes)


def _ratio_row(workload: Workload, driver: str, runs: Sequence[dict[str, Result]]) -> str:
    variant = driver.removeprefix("anabranch").replace("-", ", ")
    ours = [cost(workload, run[driver]) for run in runs]
    best = [min((cost(workload, run[n]), n) for n in run if is_peer(n)) for run in runs]
    theirs = [value for value, _ in best]
    cells = [
        f"`{workload.name}`{variant}, {'ms each' if workload.function == 'fork' else 's'}",
        f"{median(ours):.3g}",
        ", ".join(sorted({name for _, name in best})),
        f"{median(theirs):.3g}",
        _span([peer / own for peer, own in zip(theirs, ours, strict=True)]),
        str(len(runs)),
    ]
    return f"| {' | '.join(cells)} |"


def _span(values: Sequence[float]) -> str:
    ends = (f"{value:.3g}" for value in (min(values), max(values)))
    return " to ".join(dict.fromkeys(ends))
