import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np

from engine.backends import open_backend
from engine.model.file import ModelFile
from engine.settings import Settings

DATA = Path(__file__).parent / "data"
COMMAND = str(Path(sys.executable).with_name("llmtop"))
IDS = np.random.default_rng(1).integers(3, 320, 40).tolist()


def our_logits(path, ids=IDS, **settings):
    settings = Settings(**{"threads": 2, "context": 256, "cache_type": "f32", "batch": 1} | settings)
    with closing(open_backend(ModelFile(path), settings)) as backend:
        batches = (ids[first : first + settings.batch] for first in range(0, len(ids), settings.batch))
        return np.concatenate([backend.all_logits(batch).copy() for batch in batches])


def run(*arguments, code=0, env=None, **options):
    command = [COMMAND, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=300, **options)
    assert result.returncode == code, result.stderr + result.stdout[-2000:]
    assert "Traceback" not in result.stderr
    return result


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--format", "json", **options).stdout)


def refusal(*arguments, code=2, **options):
    result = run(*arguments, code=code, **options)
    assert not result.stdout
    (line,) = result.stderr.splitlines()
    return line
