"""Runs real servers under `llmtop run`, and gives what llmtop made of them."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import httpx

import llmtop
from llmtop.engine.analysis.serving import latest_of_each
from tests.programs import PATIENCE_SECONDS, Server, find_llama_cpp, llama_server, ollama_server

# A random model's byte tokens are no UTF-8, and llama-server answers that with an error.
NO_BYTES = [[token, False] for token in range(259)]
# To make a client loads every certificate. Threads that each made one would not reach a server together.
CLIENT = httpx.Client(timeout=2 * PATIENCE_SECONDS, trust_env=False, headers={"Connection": "close"})


@dataclass
class Probed:
    """A server under llmtop. Its report and its recording can be read once the `with` block has ended."""

    server: Server
    folder: Path

    def complete(self, prompt, tokens, **options):
        """Returns llama-server's answer to a greedy request."""
        body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "logit_bias": NO_BYTES}
        return self.server.json("/completion", body | options)

    def post(self, prompt, tokens, **options):
        """Returns the response, which may be an error, to a request for just so many tokens."""
        body = {"prompt": prompt, "n_predict": tokens, "ignore_eos": True, "logit_bias": NO_BYTES}
        return CLIENT.post(f"{self.server.url}/completion", json=body | options)

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def recording(self):
        return llmtop.load(self.folder / "recording.json")

    @property
    def requests(self):
        return sorted(latest_of_each(self.recording.requests), key=lambda request: request.id)


def llmtop_run(folder, *options):
    """Returns the words that go before a server's command."""
    files = ("--record", folder / "recording.json", "-o", folder / "report.json")
    return (sys.executable, "-m", "llmtop", "run", *files, *options, "--")


@contextmanager
def until_interrupted(started, folder):
    with started as server:
        yield Probed(server, folder)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE_SECONDS) == 0, server.log()[-3000:]


def probed_llama_server(folder, model, *flags, options=(), env=None):
    """Runs llama-server under llmtop. `options` are llmtop's."""
    return until_interrupted(llama_server(model, *flags, prefix=llmtop_run(folder, *options), env=env), folder)


def probed_ollama(folder, env=None):
    """Runs Ollama under llmtop."""
    return until_interrupted(ollama_server(prefix=llmtop_run(folder), env=env), folder)


@cache
def draft_flags(draft, tokens=4):
    """Returns the flags for speculative decoding, as this llama-server spells them."""
    usage = subprocess.run([find_llama_cpp("llama-server"), "--help"], capture_output=True, text=True).stdout
    if "--spec-draft-n-max" in usage:
        return ("-md", draft, "--spec-type", "draft-simple", "--spec-draft-n-max", tokens, "--spec-draft-p-min", 0)
    return ("-md", draft, "--draft-max", tokens, "--draft-min", 0, "--draft-p-min", 0)
