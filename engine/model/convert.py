"""Converts a Hugging Face checkpoint of the Llama family to GGUF, one tensor at a time and without torch."""

import json
import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, TokenType

from engine.errors import InputError
from engine.model.header import Tensor
from engine.progress import Progress


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The format: the length of a JSON index as 8 bytes, the index, then the data. Its own library lacks BF16."""
    data = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    index = json.loads(data[8:start].tobytes())
    index.pop("__metadata__", None)
    tensors = {}
    for name, entry in index.items():
        (first, last), shape = entry["data_offsets"], tuple(entry["shape"])
        rows = np.asarray(data[start + first : start + last]).reshape(math.prod(shape[:-1]), -1)
        tensors[name] = Tensor(name, shape, entry["dtype"], rows)
    return tensors


def write_shape(writer: GGUFWriter, config: dict[str, Any]) -> None:
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def write_tokenizer(writer: GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = read_json(folder / "tokenizer.json")
    tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index], types[index] = text, TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    gguf.SpecialVocab(folder, load_merges=True, n_vocab=size).add_to_gguf(writer, quiet=True)


def interleave_heads(rows: np.ndarray, heads: int) -> np.ndarray:
    """Hugging Face rotates the two halves of a head against each other; GGUF's llama rotates neighbours."""
    return rows.reshape(heads, 2, -1, rows.shape[-1]).swapaxes(1, 2).reshape(rows.shape)


def stored_type(tensor: Tensor, quant: str | None) -> GGMLQuantizationType:
    if len(tensor.shape) == 1:
        return GGMLQuantizationType.F32
    return GGMLQuantizationType[quant if quant and tensor.shape[-1] % 32 == 0 else tensor.type]


def convert(folder: Path, target: Path, name: str, quant: str | None, progress: Progress) -> None:
    config = read_json(folder / "config.json")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = {}
    for source, tensor in read_safetensors(folder / "model.safetensors").items():
        if (mapped := names.get_name(source, try_suffixes=(".weight", ".bias"))) is None:
            raise InputError(f"{folder} has the unknown tensor {source}. Convert it with llama.cpp's converter.")
        tensors[mapped] = tensor
    rotated = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}

    writer = GGUFWriter(target, "llama")
    try:
        writer.add_name(name)
        write_shape(writer, config)
        write_tokenizer(writer, folder, config["vocab_size"])
        for mapped, tensor in tensors.items():
            kind = stored_type(tensor, quant)
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
            writer.add_tensor_info(mapped, shape, np.dtype(np.uint8), math.prod(shape), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for done, (mapped, tensor) in enumerate(tensors.items()):
            progress("Converting", done, len(tensors))
            values = gguf.dequantize(tensor.data, GGMLQuantizationType[tensor.type])
            if heads := rotated.get(mapped.split(".")[-2]):
                values = interleave_heads(values, heads)
            writer.write_tensor_data(gguf.quantize(values, stored_type(tensor, quant)))
    finally:
        writer.close()
