"""From tokenizer.json to GGUF's tokenizer keys."""

import json
from typing import Any

from gguf import TokenType

from llmtop.engine.model.convert.checkpoint import Checkpoint
from llmtop.engine.model.tokenizer import BYTE_TOKENS, SPACE

# A pre-tokenizer's name, by what its description in tokenizer.json holds. The first match counts.
MARKS = {
    "smollm": ('"individual_digits": true',),
    "gpt-4o": (r"\\p{Lu}", r"\\p{N}{1,3}"),
    "tekken": (r"\\p{Lu}",),
    "llama-bpe": (r"\\p{L}+|\\p{N}{1,3}|",),
    "qwen2": (r"\\p{L}+|\\p{N}|",),
}
ROLES = {"bos": "bos", "unk": "unknown", "pad": "padding"}  # Hugging Face's names for special tokens, and GGUF's


def pretokenizer_name(tokenizer: dict[str, Any]) -> str:
    """Give GGUF's name for the pre-tokenizer. If it is "unknown", the model still runs with --ids."""
    description = tokenizer.get("pre_tokenizer") or {}
    text = json.dumps(description)
    plain = "gpt-2" if description.get("type") == "ByteLevel" else "unknown"
    name = next((name for name, marks in MARKS.items() if all(mark in text for mark in marks)), plain)
    if name == "llama-bpe" and not tokenizer["model"].get("ignore_merges"):
        return "dbrx"  # the same words, but each is merged from its bytes even if it is a token, as in Granite 4
    return name


def adds_space_prefix(tokenizer: dict[str, Any]) -> bool:
    """Tell whether a SentencePiece tokenizer puts a space before the text. Llama's does, and Gemma's does not."""
    steps = json.dumps([tokenizer.get("normalizer"), tokenizer.get("pre_tokenizer")])
    if '"Metaspace"' in steps:
        return '"prepend_scheme": "never"' not in steps and '"add_prefix_space": false' not in steps
    return '"Prepend"' in steps


def listed_ids(config: dict[str, Any], role: str) -> list[int]:
    """Return the ids that a config gives for a role. It may give none, one or a list."""
    ids = config.get(f"{role}_token_id")
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def ids_for(role: str, checkpoint: Checkpoint, tokens: list[str]) -> list[int]:
    """Return every token that the checkpoint names as "bos", "eos" or the like, with the tokenizer's own first."""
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


def chat_template(checkpoint: Checkpoint) -> str | None:
    """Return the template from its own file, or else from the tokenizer's config, which may list several."""
    path = checkpoint.folder / "chat_template.jinja"
    if path.exists():
        return path.read_text(encoding="utf-8-sig")
    template = checkpoint.optional_json("tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template


def special_keys(checkpoint: Checkpoint, tokenizer: dict[str, Any], tokens: list[str]) -> dict[str, Any]:
    """Return the keys of the special tokens and the chat template."""
    config = checkpoint.optional_json("tokenizer_config.json")
    keys = end_token_keys(ids_for("eos", checkpoint, tokens))
    for role, gguf_role in ROLES.items():
        if ids := ids_for(role, checkpoint, tokens):
            keys[f"tokenizer.ggml.{gguf_role}_token_id"] = ids[0]
    begins_with_special = '"single": [{"SpecialToken"' in json.dumps(tokenizer.get("post_processor"))
    keys["tokenizer.ggml.add_bos_token"] = bool(begins_with_special or config.get("add_bos_token"))
    if template := chat_template(checkpoint):
        keys["tokenizer.chat_template"] = template
    return keys


def tokens_and_types(tokenizer: dict[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    """Return the text and the type of each id below `size`. Ids that the tokenizer lacks are padding."""
    model = tokenizer["model"]
    tokens = [f"[PAD{index}]" for index in range(size)]
    types = [TokenType.UNUSED] * size
    for text, index in model["vocab"].items():
        is_byte = model.get("byte_fallback") and text.encode() in BYTE_TOKENS
        tokens[index] = text
        types[index] = TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in tokenizer.get("added_tokens", ()):
        if added["id"] >= size:
            continue
        if not added["special"] and not added["content"].strip(SPACE) and added["content"] in model["vocab"]:
            continue  # Gemma lists its runs of spaces here too, but merges make them and they must show as spaces
        tokens[added["id"]] = added["content"]
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    return tokens, types


def vocabulary_keys(checkpoint: Checkpoint, size: int) -> dict[str, Any]:
    """Return all keys of the tokenizer, for an embedding of `size` rows."""
    if not (tokenizer := checkpoint.optional_json("tokenizer.json")):
        return {"tokenizer.ggml.model": "none", ".vocab_size": size}
    model = tokenizer["model"]
    tokens, types = tokens_and_types(tokenizer, size)
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
    keys: dict[str, Any] = {"tokens": tokens, "token_type": [int(kind) for kind in types]}
    if model.get("byte_fallback"):  # SentencePiece: a token scores by the first merge that makes it
        ranks = {pair.replace(" ", ""): rank for rank, pair in reversed(list(enumerate(merges)))}
        keys |= {"model": "llama", "scores": [-float(ranks.get(token, len(merges))) for token in tokens]}
        keys["add_space_prefix"] = adds_space_prefix(tokenizer)
    else:
        keys |= {"model": "gpt2", "pre": pretokenizer_name(tokenizer)}
        if merges:
            keys["merges"] = merges
        if '"NFC"' in json.dumps(tokenizer.get("normalizer")):
            keys["normalizer.nfc"] = True
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | special_keys(checkpoint, tokenizer, tokens)
