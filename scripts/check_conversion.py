"""Holds llmtop's conversions of Hugging Face models against `transformers`. It needs torch and transformers.

`python -m scripts.check_conversion` checks a small random model of each variant. With `--store`, it also writes the
logits of `transformers` that the tests compare with. `python -m scripts.check_conversion MODEL` checks the logits, the
token ids and the chat template of a real model, given as a folder or a repository.
"""

import importlib
import json
import os
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import click
import numpy as np

from llmtop.engine.bench.text import SAMPLE_TEXT
from llmtop.engine.common.progress import silent
from llmtop.engine.common.settings import Settings
from llmtop.engine.inference.backends import open_backend
from llmtop.engine.model.chat import encode_chat
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.sources import resolve
from llmtop.engine.model.tokenizer import load_tokenizer
from scripts.random_checkpoints import IDS, VARIANTS, write_checkpoint

STORED = Path(__file__).parents[1] / "tests/data/transformers_logits.json"
STORED_LOGITS = 8  # of the last position, which depends on every earlier one
RANDOM_BOUND = 2e-4  # This and the next are the largest differences of a logit that pass.
REAL_BOUND = 5e-3
REAL_POSITIONS = 100
TEXTS = [
    SAMPLE_TEXT,
    "The keeper's lamp wasn't lit, and THEY'RE sure.  Twice!\n\nWhy?",
    "def getHTTPResponse(x):\n\tif x<=3 and x!=y[0]:\r\n        return {'a/b': x**2}  # ok\n",
    "1 12 123 1234567 3.14159 -0.5e10 $1,000.00 ½ ٣٤٥",
    "灯台の光は海を照らす。你好，世界！Привет, мир. नमस्ते café e\u0301 🙂🚀",
    "   leading, and trailing \t \n  ",
]
torch, transformers = map(importlib.import_module, ("torch", "transformers"))


def load_reference(source: str | Path) -> Any:
    """Load a model in `transformers`, which must find each of its text weights and no other."""
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    missing = [name for name in loading["missing_keys"] if "vision" not in name and "multi_modal" not in name]
    if strays := [*missing, *loading["unexpected_keys"]]:
        raise click.ClickException(f"transformers misses or does not know {strays} in {source}.")
    return model.eval()


def their_logits(model: Any, ids: list[int]) -> np.ndarray:
    with torch.no_grad():
        return np.asarray(model(torch.tensor([ids]), use_cache=False).logits[0])


def our_logits(file: ModelFile, ids: list[int]) -> np.ndarray:
    settings = Settings(threads=1, context=256, cache_type="f32", batch=len(ids))
    with closing(open_backend(file, settings)) as backend:
        return backend.all_logits(ids).copy()


def converted(source: str | Path) -> ModelFile:
    return ModelFile(resolve(str(source), silent))


def check_random_models(scratch: Path, store: bool) -> bool:
    """Check each variant as it is written, and as `transformers` saves it again in its newest spelling."""
    stored = {}
    gaps = []
    for name, variant in VARIANTS.items():
        written = write_checkpoint(scratch / name, variant)
        saved = scratch / f"{name} saved"
        model = load_reference(written)
        model.save_pretrained(saved)
        expected = their_logits(model, IDS)
        stored[name] = [round(float(logit), 5) for logit in expected[-1, :STORED_LOGITS]]
        gap = np.max([np.abs(our_logits(converted(folder), IDS) - expected) for folder in (written, saved)])
        print(f"{name}: largest difference {gap:.1e}, in logits that spread by {expected.std():.2f}")
        gaps.append(gap)
    if store:
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(logits)}" for name, logits in stored.items())
        STORED.write_text(f"{{\n{lines}\n}}\n")
    return all(gap < RANDOM_BOUND for gap in gaps)


def check_token_ids(source: str, file: ModelFile) -> bool:
    """Tell whether both tokenizers give the same ids for `TEXTS`, and for a chat if the model has a template."""
    theirs = transformers.AutoTokenizer.from_pretrained(source)
    ours = load_tokenizer(file)
    differing = [text for text in TEXTS if ours.encode(text) != theirs.encode(text)]
    tokens = sum(len(theirs.encode(text)) for text in TEXTS)
    print(f"token ids: {len(differing)} of {len(TEXTS)} texts differ ({tokens} tokens)")
    if not theirs.chat_template:
        return not differing
    messages = [{"role": "user", "content": TEXTS[1]}]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    is_same_chat = bool(encode_chat(ours, TEXTS[1]) == expected)
    print("chat template:", "the same ids" if is_same_chat else "DIFFERS")
    return is_same_chat and not differing


def check_real_model(source: str) -> bool:
    """Tell whether a real model, converted to float32, has the ids and the logits of `transformers`."""
    file = converted(f"{source}:F32")
    has_same_ids = check_token_ids(source, file)
    ids = load_tokenizer(file).encode(SAMPLE_TEXT)[:REAL_POSITIONS]
    expected = their_logits(load_reference(source), ids)
    logits = our_logits(file, ids)
    gap = float(np.abs(logits - expected).max())
    agreeing = (logits.argmax(1) == expected.argmax(1)).sum()
    print(f"logits: largest difference {gap:.1e}, the same top token at {agreeing} of {len(ids)} positions")
    return has_same_ids and gap < REAL_BOUND


@click.command(help=__doc__)
@click.argument("model", required=False)
@click.option("--store", is_flag=True, help="Write the random models' logits for the tests.")
def main(model: str | None, store: bool) -> None:
    if model and store:
        raise click.UsageError("--store is for the random models. Leave MODEL out.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("transformers", transformers.__version__)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LLMTOP_CACHE"] = scratch  # a conversion from before a change must not be reused
        agrees = check_real_model(model) if model else check_random_models(Path(scratch), store)
    if not agrees:
        raise click.ClickException("llmtop and transformers differ.")


if __name__ == "__main__":
    main()
