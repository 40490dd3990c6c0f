"""The command that tunes a workflow on cases: optimize."""

from __future__ import annotations

import json
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from anabranch._cli import cluster, failures, inputs
from anabranch._cli.commands import DONE, Args, Commands
from anabranch._cli.evaluating import add_case_flags, cases_and_score
from anabranch._cli.loading import load_deps, load_flow
from anabranch._cli.output import note, say, say_json
from anabranch._cli.running import terminated_gently
from anabranch._flow.workflow import Workflow
from anabranch._run.order import run_id
from anabranch._run.stored import StoredRun
from anabranch.errors import UsageError
from anabranch.models._model import as_model, check_provider


def register(commands: Commands) -> None:
    summary = "tune a workflow's instructions, examples and descriptions on cases"
    parser = commands.add("optimize", optimize, summary, run=False)
    add = parser.add_argument
    add("flow", metavar="FLOW", help="file.py:Name or module:Name")
    add_case_flags(parser)
    add("--out", metavar="FILE", help="write the best parameters here, for --parameters")
    add("--only", metavar="NAME", action="append", help="a parameter, agent or pattern to tune")
    add("--teacher", metavar="MODEL", help="the model that rewrites texts (default: --model)")
    add("--seed", type=int, default=0, metavar="N", help="decides which cases are held out")


def optimize(args: Args) -> int:
    from anabranch import optim

    out = None if args.out is None else Path(args.out).expanduser()
    if out is not None and (out.is_dir() or not out.parent.is_dir()):
        raise UsageError(f"--out is a file in a folder that exists, which {args.out!r} is not.")
    if args.teacher is not None:
        check_provider(as_model(args.teacher))
    id = run_id(args.id)
    row = args.store.run(id)
    with redirect_stdout(sys.stderr) if args.json else nullcontext(), terminated_gently():
        flow = load_flow(args.flow, args.parameters)
        cases, score = cases_and_score(args)
        try:
            tuned = optim.optimize(
                flow,
                cases,
                score,
                budget=inputs.budget(args, row and StoredRun(args.store, row).state.budget),
                teacher=args.teacher,
                only=args.only,
                seed=args.seed,
                limit=args.limit,
                allow=args.allow,
                id=id,
                store=args.store,
                model=inputs.model(args),
                deps=load_deps(args.deps),
                engine=cluster.engine_at(args.temporal) if args.temporal else None,
                progress=True,
            )
        except (Exception, KeyboardInterrupt) as error:
            return _stopped(id, error)
    if args.json:
        say_json(json.loads(tuned.to_json()))
    else:
        say(str(tuned))
    if out is None:
        note(f"To save its parameters, give the same command with --id {id} --out FILE")
        return DONE
    parameters = json.dumps(Workflow.parameters(tuned.flow), indent=2, ensure_ascii=False)
    out.write_text(f"{parameters}\n", encoding="utf-8")
    note(f"Optimisation {id} wrote {args.out}. Use it with --parameters.")
    return DONE


def _stopped(id: str, error: BaseException) -> int:
    """The library's advice is in Python's words."""
    from anabranch.optim._optimize import way_on

    notes = getattr(error, "__notes__", [])
    can_go_on = way_on(id) in notes or isinstance(error, KeyboardInterrupt)
    notes[:] = [line for line in notes if line != way_on(id)]
    code = failures.report(error)
    if can_go_on:
        note(f"The work so far is kept. To go on, give the same command with --id {id}")
    return code
