import json
import os
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

from llmtop.engine.common.settings import Settings
from llmtop.engine.inference.backends import open_backend
from llmtop.engine.model.file import ModelFile

DATA = Path(__file__).parent / "data"
COMMAND = str(Path(sys.executable).with_name("llmtop"))
TEXTS = [
    "The keeper's lamp wasn't lit, and THEY'RE sure it's the thing that he'd seen.  Twice!\n\nWhy?",
    "def getHTTPResponse(x):\n\tif x<=3 and x!=y[0]:\r\n        return {'a/b': x**2}  # ok\n",
    "1 12 123 1234567 3.14159 -0.5e10 2026-12-26 $1,000.00 ½ ٣٤٥",
    "灯台の光は海を照らす。你好，世界！안녕하세요 Привет, мир. नमस्ते สวัสดี café e\u0301",
    "🙂🚀 👩\u200d🔬 🇳🇴 ❤️ a🙂b",
    "<s>special <|im_end|> tokens</s>",
    "   leading, and trailing \t \n  ",
    "",
]
IDS = np.random.default_rng(1).integers(3, 320, 40).tolist()


def our_logits(path, ids=IDS, **settings):
    settings = Settings(**{"threads": 2, "context": 256, "cache_type": "f32", "batch": 1} | settings)
    with closing(open_backend(ModelFile(path), settings)) as backend:
        batches = (ids[first : first + settings.batch] for first in range(0, len(ids), settings.batch))
        return np.concatenate([backend.all_logits(batch).copy() for batch in batches])


def run(*arguments, code=0, env=None, **options):
    command = [COMMAND, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=300, **options
    )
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


@contextmanager
def serving(answer):
    """A server on loopback. `answer(path, body)` gives the status, the content and the headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, content, headers = answer(self.path, self.rfile.read(int(self.headers["Content-Length"] or 0)))
            self.send_response(status)
            for name, value in {"Content-Length": len(content), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content * (self.command != "HEAD"))

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
