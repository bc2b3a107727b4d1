"""Hands llama.cpp the keys that llmtop repaired in a file of Ollama's, as its flag `--override-kv` would.

Without them, llama.cpp would load some of these files and then run them with the wrong rope or tokenizer.
"""

from typing import Any

from llmtop.engine.model.file import ModelFile

MAX_TEXT_BYTES = 127  # of a key or a value in `llama_model_kv_override`


def key_overrides(api: Any, file: ModelFile) -> Any:
    """Build the array for `llama_model_params.kv_overrides`, which ends with an entry that has an empty key."""
    entries = []
    for key, value in file.repaired_keys.items():
        if max(len(key.encode()), len(str(value).encode())) > MAX_TEXT_BYTES:
            continue  # a chat template, which llmtop renders itself
        entry = api.llama_model_kv_override(key=key.encode())
        if isinstance(value, str):
            entry.tag = api.LLAMA_KV_OVERRIDE_TYPE_STR
            entry.value.val_str = value.encode()
        elif isinstance(value, float):
            entry.tag = api.LLAMA_KV_OVERRIDE_TYPE_FLOAT
            entry.value.val_f64 = value
        else:
            entry.tag = api.LLAMA_KV_OVERRIDE_TYPE_INT
            entry.value.val_i64 = value
        entries.append(entry)
    return (api.llama_model_kv_override * (len(entries) + 1))(*entries)
