"""Opens seeded mutations of GGUF headers under a memory cap. Any error but a refusal ends the process."""

import random
import resource
import sys
from pathlib import Path

import psutil

from llmtop.engine.analysis.info import describe
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import Settings
from llmtop.engine.inference.backends import open_backend
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.tokenizer import load_tokenizer
from scripts.random_models import write_model
from tests.families import FAMILIES

folder, choose, counts = Path(sys.argv[1]), random.Random(0), [0, 0]
originals = [
    write_model(folder / "m.gguf", FAMILIES[name]).read_bytes() for name in ("llama yarn", "qwen35moe", "gemma4")
]
cap = psutil.Process().memory_info().vms + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for trial in range(1500):
    data = bytearray(choose.choice(originals))
    tokens, tensors = data.index(b"tokenizer.ggml.tokens"), data.index(b"tokenizer.ggml.token_type") + 1300
    for _ in range(choose.randint(1, 2)):
        place = choose.choice([choose.randrange(tokens + 60), tensors + choose.randrange(1500)])
        patch = choose.choice([b"\0", b"\1", b"\xff", b"\xff\xff\xff\x7f", b"\xff" * 8, choose.randbytes(1)])
        data[place : place + len(patch)] = patch
    (path := folder / f"{trial}.gguf").write_bytes(data[: choose.randrange(9000)] if trial % 10 == 0 else data)
    try:
        file = ModelFile(path)
        describe(file, 64, "f16", 1 << 30, None)
        load_tokenizer(file).encode("the thing")
        open_backend(file, Settings(threads=1, context=64))
        counts[1] += 1
    except InputError:
        counts[0] += 1
    path.unlink()
print(*counts)
