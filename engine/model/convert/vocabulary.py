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


def first_of(ids: Any) -> Any:
    """A config gives one id or a list of them."""
    return ids[0] if isinstance(ids, list) else ids


def special_keys(checkpoint: Checkpoint, tokenizer: dict[str, Any], tokens: list[str]) -> dict[str, Any]:
    config = checkpoint.optional_json("tokenizer_config.json")
    keys = dict[str, Any]()
    for role in ("bos", "eos"):
        text = config.get(f"{role}_token")
        listed = checkpoint.config.get(f"{role}_token_id")
        text = text.get("content") if isinstance(text, dict) else text
        token = tokens.index(text) if text in tokens else first_of(listed)
        keys |= {} if token is None else {f"tokenizer.ggml.{role}_token_id": token}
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
