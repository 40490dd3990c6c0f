"""Writes SmolLM2-135M-Instruct as a GGUF file, at the path given."""

import json
import os
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download


def download(name):
    return Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name))


def weights(path):
    """The tensors of a safetensors file, widened from bfloat16."""
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    for name, entry in json.loads(raw[8:start]).items():
        if name != "__metadata__":
            assert entry["dtype"] == "BF16"
            low, high = entry["data_offsets"]
            halves = np.frombuffer(raw[start + low : start + high], np.uint16)
            yield name, (halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])


def convert(target):
    config = json.loads(download("config.json").read_text())
    tokenizer = json.loads(download("tokenizer.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    out = gguf.GGUFWriter(target + ".part", "llama")
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_head_count(heads["q_proj"])
    out.add_head_count_kv(heads["k_proj"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])

    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types([kinds.CONTROL if token in special else kinds.NORMAL for token in tokens])
    merges = tokenizer["model"]["merges"]
    out.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    eight_bits = gguf.GGMLQuantizationType.Q8_0
    for name, tensor in weights(download("model.safetensors")):
        if count := heads.get(name.split(".")[-2]):
            # ggml rotates neighbouring pairs, where the checkpoint rotates halves.
            halves = tensor.reshape(count, 2, -1, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        name = names.get_name(name, try_suffixes=(".weight",))
        if tensor.ndim == 2:
            out.add_tensor(name, gguf.quantize(tensor, eight_bits), raw_dtype=eight_bits)
        else:
            out.add_tensor(name, tensor)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    os.replace(target + ".part", target)


if __name__ == "__main__":
    convert(sys.argv[1])
