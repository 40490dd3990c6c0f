"""The `local` back end. Nothing heavy is imported or loaded before the first call."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from anabranch._bridge import in_thread
from anabranch._plugins import extra
from anabranch._session.usage import Usage
from anabranch.errors import ContextOverflow, ModelError
from anabranch.models._local import _chat, _choice, _files, _settings
from anabranch.models._protocol import Emit, Reply, Request

if TYPE_CHECKING:
    from anabranch.models._local._engine import LocalEngine
    from anabranch.models._model import Model

_LONGEST_TOKEN = 100  # characters: text longer than the context times this is not even tokenized

_engines: dict[tuple[Path | str, int | None], LocalEngine] = {}
_loading = threading.Lock()


def _engine(name: str, threads: int | None) -> LocalEngine:
    """The process's one copy of a model, whatever the sampling settings of its users."""
    source = _files.locate(name)
    with _loading, extra("local", "The embedded model"):
        if (source, threads) not in _engines:
            os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
            from anabranch.models._local._engine import LocalEngine

            folder = _files.prepare(source)
            try:
                _engines[source, threads] = LocalEngine(folder, threads)
            except Exception as error:  # onnxruntime's errors have no common base
                raise ModelError(
                    f"Cannot load the embedded model: {error}. Delete {folder} to convert it again."
                ) from None
        return _engines[source, threads]


class LocalBackend:
    """Answers with a small model that runs in this process."""

    def __init__(self, model: Model) -> None:
        self._name = model.spec.partition(":")[2]
        self._settings = _settings.parse(model.settings)
        # Chance adds variety to a text, but only mistakes to a choice.
        self._choice_settings = _settings.parse({"temperature": 0, **model.settings})

    async def complete(self, request: Request, emit: Emit | None) -> Reply:
        """Answers the request, in a batch with whichever others are under way."""
        loop = asyncio.get_running_loop()
        left = threading.Event()

        def deliver(text: str) -> None:
            if emit and not left.is_set():
                emit("text", text)

        def on_text(text: str) -> None:
            if emit:
                with suppress(RuntimeError):  # the loop has closed, so nobody listens
                    loop.call_soon_threadsafe(deliver, text)

        try:
            return await in_thread(lambda: self._answer(request, on_text, left.is_set))
        finally:
            left.set()

    def _answer(
        self, request: Request, on_text: Callable[[str], None], cancelled: Callable[[], bool]
    ) -> Reply:
        turns = _chat.turns(request)
        engine = _engine(self._name, self._settings.threads)
        from anabranch.models._local._draft import ReplyJob

        context = engine.network.context
        hopeless = sum(len(text) for _, text in turns) > context * _LONGEST_TOKEN
        if hopeless or len(prompt := engine.vocabulary.prompt(turns)) >= context:
            raise ContextOverflow(
                f"The request does not fit in the embedded model's {context:,} tokens. "
                "Shorten it with a Compressor or a View, or use a larger model."
            )
        settings = self._settings
        grammar = _chat.grammar(request)
        cached = len(prompt)
        if _choice.is_closed(request):
            settings = self._choice_settings
        if _choice.options(request):
            settings = self._choice_settings
            grammar, cached = _choice.grammar(request, prompt, engine, cancelled)
        draft = ReplyJob(
            prompt,
            min(self._settings.max_tokens, context - len(prompt)),
            engine.vocabulary,
            settings,
            grammar=grammar,
            typed=request.output is not None,
            on_text=on_text,
            cancelled=cancelled,
        )
        engine.run(draft)
        usage = Usage(1, len(prompt), min(cached, draft.cached), draft.written, 0.0)
        if draft.error:
            draft.error.usage = usage  # type: ignore[attr-defined]
            raise draft.error
        if request.tools and (call := _chat.parse_call(draft.text)):
            return Reply(calls=(call,), usage=usage)
        return Reply(draft.text, usage=usage)
