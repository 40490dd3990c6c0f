"""A Run as a notebook shows it."""

from __future__ import annotations

from anabranch._audit.trace import Trace
from anabranch._audit.why import told, why
from anabranch._run.run import Run
from anabranch._session.notebook import box
from anabranch._text import brief, count


def run_html(run: Run) -> str:
    trace = Trace(run)
    answer = why(trace)
    rows = [[step.branch, step.kind, step.by, told(step)] for step in answer.path]
    html = box(f"Run {run.id}", f"of {trace.state.flow}, {answer.status}: {answer.usage}", rows)
    if answer.discarded:
        rows = [[b.branch, str(b.usage), brief(b.error or b.text)] for b in answer.discarded]
        title = f"Discarded {count(len(rows), 'branch', 'branches')}"
        html += box(title, str(answer.discarded_usage), rows)
    if pending := run.pending:
        rows = [[p.id, p.kind, p.agent, p.question or f"{p.tool}({p.args})"] for p in pending]
        html += box("Pending", "", rows)
    if (fault := trace.state.fault) is not None:
        html += box("Error", fault.message, [])
    return html
