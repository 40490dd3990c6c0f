"""Finding the workflow that `file.py:Name` or `module:Name` names.

A run remembers that name, to be resumed from any folder. And a file must get the module name that
`import` would give it, or its neighbours would import a second copy of its tools and types.
"""

from __future__ import annotations

import argparse
import inspect
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from anabranch import _text_input
from anabranch._bridge import wait
from anabranch._flow.workflow import Workflow, remember_source, workflow
from anabranch._run import events
from anabranch._run.run import Run, stored_of
from anabranch._run.stored import load_parameters
from anabranch.errors import NotFound, UsageError


def add_parameters_flag(parser: argparse.ArgumentParser) -> None:
    meaning = "tuned instructions and examples, as JSON by dotted name"
    parser.add_argument("--parameters", metavar="FILE", help=meaning)


def load_flow(spec: str, parameters: str | None = None) -> Workflow[Any]:
    """The workflow, with the parameters in a file if one is named."""
    flow = _find_flow(spec)
    if parameters is None:
        return flow
    text = _text_input.read_file(parameters)
    try:
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{parameters} is not JSON: {error}.") from None
    return Workflow.with_parameters(flow, given)


def _find_flow(spec: str) -> Workflow[Any]:
    """The workflow, marked with a name that finds it again from any folder."""
    place, module, name = _locate(spec, "FLOW")
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            problem = f"{place} has no {name!r}" if name else f"FLOW needs a name: {place}:NAME"
            raise NotFound(f"{problem}. Its workflows are: {_candidates(module)}.")
        found = getattr(found, part)
    flow = _as_flow(found, name, module)
    remember_source(flow, f"{place}:{name}")
    return flow


def load_value(spec: str, what: str) -> object:
    """Whatever `file.py:name` or `module:name` names. `what` is the flag that gave it."""
    place, module, name = _locate(spec, what)
    if not name:
        raise NotFound(f"{what} needs a name: {place}:NAME.")
    try:
        return attrgetter(name)(module)
    except AttributeError:
        raise NotFound(f"{place} has no {name!r}, which {what} names.") from None


def add_deps_flag(parser: argparse.ArgumentParser) -> None:
    meaning = "what tools get as deps: a value, or a function of nothing that makes it"
    parser.add_argument("--deps", metavar="FILE.py:NAME", help=meaning)


def load_deps(spec: str | None) -> object:
    """The deps that `--deps` names. A function, plain or async, is called to make them."""
    if spec is None:
        return None
    deps = load_value(spec, "--deps")
    if inspect.isfunction(deps) or inspect.ismethod(deps):
        try:
            inspect.signature(deps).bind()
        except TypeError as error:
            raise UsageError(f"A function that --deps names takes nothing: {error}.") from None
        deps = deps()
    if inspect.iscoroutine(deps):
        deps = wait(deps)
    if deps is None:
        raise UsageError(f"--deps {spec} gives None. Name a value, or a function that returns one.")
    return deps


def _locate(spec: str, what: str) -> tuple[str, ModuleType, str]:
    """The place as it is found from any folder, its module, and the name in it."""
    place, _, name = spec.rpartition(":")
    colon_is_in_a_path = "/" in name or "\\" in name
    if not place or colon_is_in_a_path:
        place = spec
        name = ""
    with _no_script(place):
        if place.endswith(".py") or os.sep in place or "/" in place:
            place = os.path.abspath(os.path.expanduser(place))
            module = _import_file(Path(place), what)
        else:
            module = _import_module(place, what)
            file = getattr(module, "__file__", None)
            if file and _home(Path(file)) == (Path.cwd(), place):  # found only from this folder
                place = file
    return place, module, name


@contextmanager
def _no_script(place: str) -> Iterator[None]:
    """Stops a file that does its work on import, before any model or tool is called for it."""
    way = 'when it is imported. Put its script under `if __name__ == "__main__":`.'
    veto = events.Veto(f"{place} runs a workflow {way}")
    events.everywhere.append(veto)
    try:
        yield
    except SystemExit:
        raise UsageError(f"{place} exits {way}") from None
    finally:
        events.everywhere.remove(veto)


def flow_of(run: Run[Any], given: str | None, parameters: str | None = None) -> Workflow[Any]:
    """The workflow of a stored run. Its code and its parameters are as given, or as remembered."""
    stored = stored_of(run)
    if stored.state.tags.get("anabranch") == "evaluation":
        raise UsageError(
            f"{run.id} is an evaluation. Give the `anabranch eval` command that began it, with "
            f"--id {run.id} to go on, or --reuse {run.id} to compute only what changed."
        )
    if stored.state.tags.get("anabranch") == "optimisation":
        raise UsageError(
            f"{run.id} is an optimisation. To go on, give the `anabranch optimize` command that "
            f"began it, with --id {run.id}."
        )
    flow = _code_of(run, given, parameters)
    if parameters is not None or stored.state.spec is None:
        return flow
    try:
        return Workflow.with_parameters(flow, load_parameters(stored.store, stored.state))
    except UsageError as error:
        error.add_note(f"Run {run.id} was begun with it. Give others with --parameters FILE.")
        raise


def _code_of(run: Run[Any], given: str | None, parameters: str | None) -> Workflow[Any]:
    if given is not None:
        return load_flow(given, parameters)
    way = "Name the workflow with --flow file.py:Name."
    if (source := stored_of(run).refresh().state.source) is None:
        raise UsageError(f"Run {run.id} does not know where its code is. {way}")
    try:
        return load_flow(source, parameters)
    except UsageError as error:
        error.add_note(f"Run {run.id} was made by {source}. {way}")
        raise


def _as_flow(found: Any, name: str, module: ModuleType) -> Workflow[Any]:
    if isinstance(found, Workflow):
        return found
    is_class = isinstance(found, type) and issubclass(found, Workflow)
    if not (is_class or inspect.isroutine(found)):
        raise UsageError(
            f"{name} is not a Workflow, an Agent or a function of a Session. "
            f"The workflows there are: {_candidates(module)}."
        )
    arguments = [] if is_class else [None]
    try:
        inspect.signature(found).bind(*arguments)
    except (TypeError, ValueError) as error:
        way = (
            f"Make an instance in its module, `flow = {name}(...)`, and name that."
            if is_class
            else "A workflow's function takes one Session."
        )
        raise UsageError(f"{name} cannot be used as it is: {error}. {way}") from None
    return found() if is_class else workflow(found)


def _candidates(module: ModuleType) -> str:
    names = [name for name, value in vars(module).items() if _is_candidate(value)]
    return ", ".join(names) or "none"


def _is_candidate(value: object) -> bool:
    if isinstance(value, type) and issubclass(value, Workflow):
        return not value.__module__.startswith("anabranch.")
    return isinstance(value, Workflow)


def _home(file: Path) -> tuple[Path, str]:
    """The folder from which a file is imported, and its module's name there."""
    folder = file.parent
    parts = [] if file.stem == "__init__" else [file.stem]
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():
        parts.insert(0, folder.name)
        folder = folder.parent
    return folder, ".".join(parts)


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _import_module(name: str, what: str) -> ModuleType:
    _search(Path.cwd())
    missing = NotFound(f"There is no module {name!r}. {what} is file.py:Name or module:Name.")
    if not name or name.startswith("."):
        raise missing
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise missing from None
        raise


def _import_file(file: Path, what: str) -> ModuleType:
    if not file.is_file():
        raise NotFound(f"There is no file {file}. {what} is file.py:Name or module:Name.")
    folder, name = _home(file)
    if folder != file.parent and str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # last, since a package's modules may shadow others
    _search(folder)
    top = name.partition(".")[0]
    known = find_spec(top) if top.isidentifier() and top != "__main__" else None
    origin = known.origin if known else None
    import_finds_it = origin is not None and _home(Path(origin))[0] == folder
    if import_finds_it and "." not in file.stem:
        return import_module(name)
    # Its name is taken, or is not one that `import` accepts.
    name = f"_flow_{file.stem.replace('.', '_')}"
    loader = SourceFileLoader(name, str(file))
    found = spec_from_file_location(name, file, loader=loader)
    assert found is not None
    module = module_from_spec(found)
    # Dataclasses and Pydantic look a class's module up while it is still being executed.
    sys.modules[name] = module
    loader.exec_module(module)
    return module
