"""The converted model and its attention cache, which has one row for each reply in progress."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

ROWS = 8
"""Writing a token is bound by reading the weights, so a batch costs little more than one."""


class Network:
    """Not thread-safe: the engine calls it under its lock."""

    def __init__(self, folder: Path, threads: int | None) -> None:
        shape = json.loads((folder / "shape.json").read_bytes())
        self.context: int = shape["context"]
        self.vocabulary: int = shape["vocabulary"]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or _cores()
        options.log_severity_level = 4  # failures are raised, so they need not be printed too
        # Spinning threads would take the cores from tools, which run beside the model.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(
            str(folder / "model.onnx"), options, providers=["CPUExecutionProvider"]
        )
        self.cache = np.zeros((2 * shape["layers"], 1, shape["heads"], 0, shape["width"]), "f4")
        """Keys and values by layer, row, head, position and component."""

    def reserve(self, rows: int, positions: int) -> None:
        """Grows the cache. A full one would take gigabytes that short requests never use."""
        layers, old_rows, heads, old_positions, width = self.cache.shape
        if rows > old_rows or positions > old_positions:
            positions = max(old_positions, -(-positions // 256) * 256)
            grown = np.zeros((layers, max(rows, old_rows), heads, positions, width), "f4")
            grown[:, :old_rows, :, :old_positions] = self.cache
            self.cache = grown

    def release(self) -> None:
        """Frees the cache, when no reply is in progress."""
        self.cache = self.cache[:, :1, :, :0].copy()

    def feed(
        self, row: int, tokens: Sequence[Sequence[int]], starts: Sequence[int]
    ) -> NDArray[np.float32]:
        """Appends tokens at `starts` in the rows from `row` on. Gives each row's next logits."""
        last = np.array(starts, np.int32) + np.int32(len(tokens[0]) - 1)
        length = np.array(last.max() + 1, np.int32)
        self.reserve(row + len(tokens), int(length))
        binding = self._session.io_binding()
        inputs = {"tokens": np.array(tokens, np.int64), "last": last, "length": length}
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        logits = np.empty((len(tokens), self.vocabulary), np.float32)
        binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        for index, layer in enumerate(self.cache[:, row : row + len(tokens)]):
            # One buffer as both input and output, so that attention appends in place.
            buffer = "cpu", 0, np.float32, layer.shape, layer.ctypes.data
            binding.bind_input(f"past.{index}", *buffer)
            binding.bind_output(f"present.{index}", *buffer)
        self._session.run_with_iobinding(binding)
        return logits


def _cores() -> int:
    """At most eight of the cores that this process may use: more only wait for memory."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, 8)
