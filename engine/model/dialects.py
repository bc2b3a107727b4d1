"""Translates the files of Ollama's converter into llama.cpp's spelling, which the rest of llmtop reads.

Ollama names some keys and tensors in its own way, and leaves out constants that its engine knows. It repairs such
files as it loads them, in `llama/compat/llama-ollama-compat.cpp`. The rules here have the same effect.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from llmtop.engine.model.header import Strings, Tensor

# Ollama keeps vision, audio and drafting tensors in the text model's file. They take no part in decoding text.
EMBEDDED_PREFIXES = ("v.", "mm.", "a.", "mtp.", "model.vision_tower.")

# Ollama's names for architectures that upstream llama.cpp knows by another name, or not at all.
OLLAMA_ARCHITECTURES = (
    "deepseekocr",
    "glm4moelite",
    "glmocr",
    "gptoss",
    "mllama",
    "nemotron_h_omni",
    "olmo3",
    "qwen25vl",
)
# How the names of tensors end that upstream llama.cpp does not know.
OLLAMA_TENSOR_ENDINGS = (
    ".attn_g.weight",
    ".ffn_gate_inp.per_expert_scale",
    ".ffn_latent_in.weight",
    ".ssm_dt",
)

PRETOKENIZER = "tokenizer.ggml.pre"
LLAMA3_END_OF_TURN = 128009  # the id of <|eot_id|>
SCALED_GEMMA3_CONTEXT = 131072  # the sizes from 4B up reach it by scaling rope
GEMMA3_MARKS = (
    "gemma3.mm.tokens_per_image",
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
)
# llmtop sends one message, from the user, so the template needs no other roles.
GEMMA3_TEMPLATE = (
    "{{ bos_token }}<start_of_turn>user\n{{ messages[0].content | trim }}<end_of_turn>\n"
    "<start_of_turn>model\n\n"  # Jinja drops a template's last newline
)


@dataclass
class Contents:
    """The keys and tensors of a file, which the rules below edit in place."""

    metadata: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    @property
    def has_embedded_tensors(self) -> bool:
        return any(name.startswith(EMBEDDED_PREFIXES) for name in self.tensors)

    @property
    def lacks_pretokenizer(self) -> bool:
        """Ollama's converter writes `default` for a pre-tokenizer that it does not recognize."""
        is_byte_level = self.text("tokenizer.ggml.model") == "gpt2"
        return is_byte_level and self.text(PRETOKENIZER) in ("", "default")

    def text(self, key: str) -> str:
        return str(self.metadata.get(key, ""))

    def copy_key(self, source: str, target: str) -> None:
        """Copy a value to llama.cpp's name for it, unless the file already has one there."""
        if source in self.metadata:
            self.metadata.setdefault(target, self.metadata[source])

    def rename_tensors(self, old_ending: str, new_ending: str) -> None:
        for name in [name for name in self.tensors if name.endswith(old_ending)]:
            new_name = name.removesuffix(old_ending) + new_ending
            if new_name not in self.tensors:
                self.tensors[new_name] = replace(self.tensors.pop(name), name=new_name)


def is_ollamas_lfm2(contents: Contents) -> bool:
    return contents.architecture == "lfm2" and "token_embd_norm.weight" not in contents.tensors


def is_ollamas_gemma3(contents: Contents) -> bool:
    has_mark = any(key in contents.metadata for key in GEMMA3_MARKS)
    lacks_epsilon = "gemma3.attention.layer_norm_rms_epsilon" not in contents.metadata
    return has_mark or lacks_epsilon or contents.has_embedded_tensors


def gemma3(contents: Contents) -> None:
    """Rename the keys of the two ropes, and add the constants that Ollama's engine has built in."""
    if not is_ollamas_gemma3(contents):
        return
    metadata = contents.metadata
    contents.copy_key("gemma3.rope.global.freq_base", "gemma3.rope.freq_base")
    contents.copy_key("gemma3.rope.local.freq_base", "gemma3.rope.freq_base_swa")
    metadata.setdefault("gemma3.rope.freq_base", 1e6)
    metadata.setdefault("gemma3.rope.freq_base_swa", 1e4)
    metadata.setdefault("gemma3.attention.layer_norm_rms_epsilon", 1e-6)
    metadata.setdefault("tokenizer.chat_template", GEMMA3_TEMPLATE)  # Ollama keeps its own outside the file
    context = metadata.get("gemma3.context_length")
    if isinstance(context, int) and context >= SCALED_GEMMA3_CONTEXT:
        metadata.setdefault("gemma3.rope.scaling.factor", 8.0)


def gemma4(contents: Contents) -> None:
    contents.rename_tensors(".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale")
    # The vocabulary is byte-pair encoded, although the file calls it SentencePiece.
    if contents.text("tokenizer.ggml.model") == "llama" and "tokenizer.ggml.merges" in contents.metadata:
        contents.metadata["tokenizer.ggml.model"] = "gemma4"


def gpt_oss(contents: Contents) -> None:
    """Respell the architecture's name in every key, and rename the tensors of attention and its norm."""
    metadata = {key.replace("gptoss.", "gpt-oss.", 1): value for key, value in contents.metadata.items()}
    metadata["general.architecture"] = "gpt-oss"
    metadata[PRETOKENIZER] = "gpt-4o"
    metadata.setdefault("gpt-oss.rope.scaling.type", "yarn")
    contents.metadata = metadata
    contents.rename_tensors(".attn_sinks", ".attn_sinks.weight")
    contents.rename_tensors(".attn_out.weight", ".attn_output.weight")
    contents.rename_tensors(".attn_out.bias", ".attn_output.bias")
    contents.rename_tensors(".ffn_norm.weight", ".post_attention_norm.weight")


def lfm2(contents: Contents) -> None:
    if is_ollamas_lfm2(contents):
        contents.rename_tensors("output_norm.weight", "token_embd_norm.weight")
        contents.metadata[PRETOKENIZER] = "lfm2"


def llama(contents: Contents) -> None:
    """Llama 3 shares its architecture's name with many other models, so its vocabulary identifies it."""
    tokens = contents.metadata.get("tokenizer.ggml.tokens")
    if not contents.lacks_pretokenizer or not isinstance(tokens, Strings) or len(tokens) <= LLAMA3_END_OF_TURN:
        return
    if tokens.read()[LLAMA3_END_OF_TURN] == b"<|eot_id|>":
        contents.metadata[PRETOKENIZER] = "llama-bpe"


def mistral3(contents: Contents) -> None:
    """Rename the keys of YaRN and of the attention's temperature, and name the pre-tokenizer."""
    scaling = "mistral3.rope.scaling"
    contents.copy_key(f"{scaling}.beta_fast", f"{scaling}.yarn_beta_fast")
    contents.copy_key(f"{scaling}.beta_slow", f"{scaling}.yarn_beta_slow")
    contents.copy_key(f"{scaling}.mscale_all_dim", f"{scaling}.yarn_log_multiplier")
    contents.copy_key("mistral3.rope.scaling_beta", "mistral3.attention.temperature_scale")
    # The converter copies the type from config.json, where these two mean that rope is not scaled.
    if f"{scaling}.type" in contents.metadata and contents.text(f"{scaling}.type") in ("", "default"):
        contents.metadata[f"{scaling}.type"] = "none"
    if contents.lacks_pretokenizer:
        contents.metadata[PRETOKENIZER] = "tekken"


def qwen35(contents: Contents) -> None:
    contents.rename_tensors(".ssm_dt", ".ssm_dt.bias")
    # Ollama gives a count for each layer, with 0 for the recurrent ones.
    key = f"{contents.architecture}.attention.head_count_kv"
    counts = contents.metadata.get(key)
    if isinstance(counts, np.ndarray) and counts.dtype.kind in "iu":
        contents.metadata[key] = int(counts.max(initial=0))


RULES: dict[str, Callable[[Contents], None]] = {
    "gemma3": gemma3,
    "gemma4": gemma4,
    "gptoss": gpt_oss,
    "lfm2": lfm2,
    "llama": llama,
    "mistral3": mistral3,
    "qwen35": qwen35,
    "qwen35moe": qwen35,
}


def translated(original: Contents) -> Contents:
    """Return a copy in llama.cpp's spelling. A file that already has that spelling comes back the same."""
    contents = Contents(dict(original.metadata), dict(original.tensors))
    if rule := RULES.get(contents.architecture):
        rule(contents)
    return contents


def repaired_keys(original: Contents, repaired: Contents) -> dict[str, float | str]:
    """Return the numbers and names that the translation added or changed."""
    changed: dict[str, float | str] = {}
    for key, value in repaired.metadata.items():
        if value is not original.metadata.get(key) and isinstance(value, int | float | str):
            changed[key] = value
    return changed


def upstream_refuses(original: Contents) -> bool:
    """Tell whether a file has a spelling of Ollama's that stops upstream llama.cpp from loading it."""
    architecture = original.architecture
    if architecture in OLLAMA_ARCHITECTURES or original.has_embedded_tensors:
        return True
    if any(name.endswith(OLLAMA_TENSOR_ENDINGS) for name in original.tensors):
        return True
    if architecture in ("qwen3vl", "qwen3vlmoe"):
        return f"{architecture}.rope.dimension_sections" not in original.metadata
    if architecture == "gemma3n":  # only one of its two embeddings has rows for the image and audio tokens
        tables = [tensor for name, tensor in original.tensors.items() if name.endswith("token_embd.weight")]
        return len({len(table.data) for table in tables}) > 1
    return is_ollamas_lfm2(original) and "output_norm.weight" in original.tensors
