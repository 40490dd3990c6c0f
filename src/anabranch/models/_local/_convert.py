"""Turns a Llama-style checkpoint into an ONNX graph with 8-bit weights."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

_BLOCK = 32
_PAGE = 1 << 16  # onnxruntime maps external data that is aligned to this, rather than copy it
_ORT = "com.microsoft"


class _Checkpoint:
    """The tensors of a folder's safetensors files, as float32. numpy has no bfloat16."""

    def __init__(self, folder: Path) -> None:
        self.entries: dict[str, tuple[dict[str, Any], NDArray[np.uint8]]] = {}
        for path in folder.glob("model*.safetensors"):
            data = np.memmap(path, np.uint8, "r")
            start = 8 + int.from_bytes(data[:8].tobytes(), "little")
            if start > len(data):
                raise ValueError(f"{path.name} is not a safetensors file")
            for name, entry in json.loads(data[8:start].tobytes()).items():
                self.entries[name] = entry, data[start:]

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        if f"{name}.weight" not in self.entries:
            raise ValueError(f"no model*.safetensors file holds {name}.weight")
        entry, data = self.entries[f"{name}.weight"]
        raw: NDArray[Any] = np.asarray(data[slice(*entry["data_offsets"])])
        if entry["dtype"] == "BF16":
            raw = (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)
        elif entry["dtype"] in ("F16", "F32"):
            raw = raw.view("<f2" if entry["dtype"] == "F16" else "<f4").astype(np.float32)
        else:
            raise ValueError(f"{name} is {entry['dtype']}, not BF16, F16 or F32")
        return raw.reshape(entry["shape"])


class _Graph:
    """Collects nodes, and writes each weight out at once so that memory stays small."""

    def __init__(self, data: BinaryIO) -> None:
        self.data = data
        self.nodes: list[Any] = []
        self.tensors: list[TensorProto] = []

    def weight(self, array: NDArray[Any]) -> str:
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=f"w{len(self.tensors)}", data_type=kind, dims=array.shape)
        offset = self.data.seek(-(-self.data.tell() // _PAGE) * _PAGE)
        self.data.write(array.tobytes())
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": Path(self.data.name).name, "offset": offset, "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self.tensors.append(tensor)
        return tensor.name

    def op(self, kind: str, *inputs: str, also: tuple[str, ...] = (), **attributes: Any) -> str:
        output = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output, *also], **attributes))
        return output

    def linear(self, x: str, matrix: NDArray[np.float32]) -> str:
        rows, columns = matrix.shape
        blocks = matrix.reshape(rows, columns // _BLOCK, _BLOCK)
        scales = np.maximum(np.abs(blocks).max(axis=2), 1e-12) / np.float32(127)
        levels = (np.rint(blocks / scales[..., None]) + 128).astype(np.uint8)
        shape: dict[str, Any] = {"K": columns, "N": rows, "bits": 8, "block_size": _BLOCK}
        weights = self.weight(levels), self.weight(scales)
        return self.op("MatMulNBits", x, *weights, domain=_ORT, accuracy_level=4, **shape)


def convert(source: Path, config: dict[str, Any], target: Path) -> None:
    """Writes model.onnx, model.data and shape.json into `target`.

    The graph takes `tokens` [batch, n], each row's `last` position, the longest row's `length`,
    and the caches `past.I`. It gives the `logits` after each row, and `present.I`.
    """
    weights = _Checkpoint(source)
    layers = config["num_hidden_layers"]
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads", heads)
    width = config.get("head_dim") or config["hidden_size"] // heads
    context = config["max_position_embeddings"]
    theta = config.get("rope_parameters", config).get("rope_theta", 10_000)
    angles = np.outer(np.arange(context), float(theta) ** (-np.arange(0, width, 2) / width))

    with (target / "model.data").open("wb") as data:
        graph = _Graph(data)

        def norm(x: str, name: str) -> str:
            scale = graph.weight(weights[name])
            epsilon = config["rms_norm_eps"]
            return graph.op("SimplifiedLayerNormalization", x, scale, axis=-1, epsilon=epsilon)

        rotary = [graph.weight(wave(angles).astype(np.float32)) for wave in (np.cos, np.sin)]
        table = graph.weight(weights["model.embed_tokens"].astype(np.float16))
        x = graph.op("Cast", graph.op("Gather", table, "tokens"), to=TensorProto.FLOAT)
        for index in range(layers):
            layer = f"model.layers.{index}"
            key = 2 * index
            value = 2 * index + 1
            qkv = np.concatenate([weights[f"{layer}.self_attn.{part}_proj"] for part in "qkv"])
            attended = graph.op(
                "GroupQueryAttention",
                graph.linear(norm(x, f"{layer}.input_layernorm"), qkv),
                *("", "", f"past.{key}", f"past.{value}", "last", "length", *rotary),
                also=(f"present.{key}", f"present.{value}"),
                domain=_ORT,
                num_heads=heads,
                kv_num_heads=kv_heads,
                do_rotary=1,
            )
            x = graph.op("Add", x, graph.linear(attended, weights[f"{layer}.self_attn.o_proj"]))
            normed = norm(x, f"{layer}.post_attention_layernorm")
            gate = graph.linear(normed, weights[f"{layer}.mlp.gate_proj"])
            gate = graph.op("Mul", gate, graph.op("Sigmoid", gate))
            up = graph.op("Mul", gate, graph.linear(normed, weights[f"{layer}.mlp.up_proj"]))
            x = graph.op("Add", x, graph.linear(up, weights[f"{layer}.mlp.down_proj"]))
        x = graph.op("Gather", x, graph.op("Constant", value_int=-1), axis=1)
        head = weights["model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head"]
        x = graph.linear(norm(x, "model.norm"), head)
        graph.nodes.append(helper.make_node("Identity", [x], ["logits"]))

    port = helper.make_tensor_value_info
    cache = ["batch", kv_heads, "capacity", width]
    inputs = [
        port("tokens", TensorProto.INT64, ["batch", "n"]),
        port("last", TensorProto.INT32, ["batch"]),
        port("length", TensorProto.INT32, []),
        *(port(f"past.{i}", TensorProto.FLOAT, cache) for i in range(2 * layers)),
    ]
    outputs = [
        port("logits", TensorProto.FLOAT, ["batch", len(head)]),
        *(port(f"present.{i}", TensorProto.FLOAT, cache) for i in range(2 * layers)),
    ]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "llama", inputs, outputs, graph.tensors),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(_ORT, 1)],
        ir_version=10,
    )
    (target / "model.onnx").write_bytes(model.SerializeToString())
    shape = {"layers": layers, "heads": kv_heads, "width": width, "context": context}
    (target / "shape.json").write_text(json.dumps({**shape, "vocabulary": len(head)}))
