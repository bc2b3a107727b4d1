"""The server and the models of a check."""

import json
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import httpx

import llmtop
from scripts.random_models import Spec, write_model
from scripts.scenarios.bed import Bed

LLMTOP = [sys.executable, "-m", "llmtop"]
LAYERS = 8
ALL_LAYERS = 99
NO_BYTES = [[token, False] for token in range(259)]  # A random model's byte tokens are no UTF-8.


class Row(NamedTuple):
    check: str
    result: str
    is_met: bool | None = None  # None where there is no target, or the check could not run


class Rig:
    """`device` is ggml's name for the first GPU."""

    def __init__(self, server: Path, folder: Path, device: str, description: str) -> None:
        self.server = server
        self.is_vulkan = device.startswith("Vulkan")
        self.is_software = description.startswith("llvmpipe")
        width = 512 if self.is_software else 1536
        self.tokens = 16 if self.is_software else 64  # of a request
        dense = Spec("llama", LAYERS, width, width // 64, 2, 64, 3 * width, 8192, kind="Q8_0")
        specs = {
            "dense": dense,
            "experts": replace(dense, architecture="qwen3moe", experts=8, hidden=width // 2),
            "hybrid": replace(dense, architecture="qwen35", state_size=64),
        }
        self.models = {name: write_model(folder / f"{name}.gguf", spec) for name, spec in specs.items()}

    def command(self, model: str = "dense", gpu_layers: object = ALL_LAYERS) -> list[object]:
        """With None for the layers, the server offloads what fits."""
        offload = [] if gpu_layers is None else ["-ngl", gpu_layers]
        return [self.server, "-m", self.models[model], *offload, "-c", 1024, "-np", 1]


class Served(Bed):
    """A running server, alone or under `llmtop run`."""

    def __init__(self, command: list[object], tokens: int, *, is_probed: bool, **variables: str) -> None:
        super().__init__()
        self.tokens = tokens
        self.files = self.folder / "recording.json", self.folder / "report.json"
        prefix = [*LLMTOP, "run", "--record", self.files[0], "-o", self.files[1], "--"] if is_probed else []
        self.http = self.enter_context(httpx.Client(base_url=self.url, timeout=None, trust_env=False))
        try:
            self.process = self.serve([*prefix, *command, "--port", self.port], "/health", variables)
            self.complete()  # The device compiles its kernels.
        except BaseException:
            self.close()
            raise

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def complete(self, **options: object) -> dict[str, Any]:
        """Send a greedy request. Its prompt is one token, so that all passes are alike."""
        body = {"prompt": [260], "n_predict": self.tokens, "temperature": 0, "logit_bias": NO_BYTES}
        body |= {"ignore_eos": True, "cache_prompt": False} | options
        answer: dict[str, Any] = self.http.post("/completion", json=body).raise_for_status().json()
        return answer

    def speed(self) -> float:
        return float(self.complete()["timings"]["predicted_per_second"])

    def stop(self) -> None:
        self.process.send_signal(signal.SIGINT)
        self.process.wait()

    def finish(self) -> tuple[llmtop.Recording, dict[str, Any]]:
        """Stop a probed server, and give its recording and its report."""
        self.stop()
        return llmtop.load(self.files[0]), json.loads(self.files[1].read_text())
