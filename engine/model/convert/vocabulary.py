"""From tokenizer.json to GGUF's tokenizer keys."""

import json
from typing import Any

from gguf import TokenType

from engine.model.convert.checkpoint import Checkpoint
from engine.model.tokenizer import BYTE_TOKENS

# A pre-tokenizer's name, by what its description in tokenizer.json holds. The first match counts.
MARKS = {
    "smollm": ('"individual_digits": true',),
    "gpt-4o": (r"\\p{Lu}", r"\\p{N}{1,3}"),
    "tekken": (r"\\p{Lu}",),
    "llama-bpe": (r"\\p{L}+|\\p{N}{1,3}|",),
    "qwen2": (r"\\p{L}+|\\p{N}|",),
}


def pretokenizer_name(description: Any) -> str:
    """An unknown one leaves a model that takes --ids."""
    text = json.dumps(description)
    plain = "gpt-2" if (description or {}).get("type") == "ByteLevel" else "unknown"
    return next((name for name, marks in MARKS.items() if all(mark in text for mark in marks)), plain)


def listed_ids(config: dict[str, Any], role: str) -> list[int]:
    """Return the ids that a config gives for a role. It may give none, one or a list."""
    ids = config.get(f"{role}_token_id")
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def ids_for(role: str, checkpoint: Checkpoint, tokens: list[str]) -> list[int]:
    """Return every token that the checkpoint names as "bos" or "eos", with the tokenizer's own first."""
    text = checkpoint.optional_json("tokenizer_config.json").get(f"{role}_token")
    if isinstance(text, dict):
        text = text.get("content")
    ids = [tokens.index(text)] if text in tokens else []
    ids += listed_ids(checkpoint.config, role)
    ids += listed_ids(checkpoint.optional_json("generation_config.json"), role)
    return [token for token in dict.fromkeys(ids) if 0 <= token < len(tokens)]


def end_token_keys(ids: list[int]) -> dict[str, Any]:
    """Return the keys that end generation. llama.cpp reads three single ids; llmtop and Ollama also read a list."""
    keys: dict[str, Any] = {}
    for role, token in zip(("eos", "eot", "eom"), ids, strict=False):
        keys[f"tokenizer.ggml.{role}_token_id"] = token
    if len(ids) > 1:
        keys["tokenizer.ggml.eos_token_ids"] = ids
    return keys


def special_keys(checkpoint: Checkpoint, tokenizer: dict[str, Any], tokens: list[str]) -> dict[str, Any]:
    config = checkpoint.optional_json("tokenizer_config.json")
    keys = end_token_keys(ids_for("eos", checkpoint, tokens))
    if bos_ids := ids_for("bos", checkpoint, tokens):
        keys["tokenizer.ggml.bos_token_id"] = bos_ids[0]
    begins_with_special = '"single": [{"SpecialToken"' in json.dumps(tokenizer.get("post_processor"))
    keys["tokenizer.ggml.add_bos_token"] = bool(begins_with_special or config.get("add_bos_token"))
    template = config.get("chat_template")
    beside = checkpoint.folder / "chat_template.jinja"
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    template = beside.read_text(encoding="utf-8-sig") if beside.exists() else template
    return keys | ({"tokenizer.chat_template": template} if template else {})


def vocabulary_keys(checkpoint: Checkpoint, size: int) -> dict[str, Any]:
    if not (tokenizer := checkpoint.optional_json("tokenizer.json")):
        return {"tokenizer.ggml.model": "none", ".vocab_size": size}
    model = tokenizer["model"]
    tokens = [f"[PAD{index}]" for index in range(size)]
    types = [TokenType.UNUSED] * size
    for text, index in model["vocab"].items():
        is_byte = model.get("byte_fallback") and text.encode() in BYTE_TOKENS
        tokens[index] = text
        types[index] = TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in (added for added in tokenizer.get("added_tokens", ()) if added["id"] < size):
        tokens[added["id"]] = added["content"]
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
    keys: dict[str, Any] = {"tokens": tokens, "token_type": [int(kind) for kind in types]}
    if model.get("byte_fallback"):  # SentencePiece: a token scores by the first merge that makes it
        ranks = {pair.replace(" ", ""): rank for rank, pair in reversed(list(enumerate(merges)))}
        keys |= {"model": "llama", "scores": [-float(ranks.get(token, len(merges))) for token in tokens]}
    else:
        keys |= {"model": "gpt2", "pre": pretokenizer_name(tokenizer.get("pre_tokenizer"))} | (
            {"merges": merges} if merges else {}
        )
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | special_keys(checkpoint, tokenizer, tokens)
