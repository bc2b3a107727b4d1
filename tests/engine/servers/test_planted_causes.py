"""Causes that are planted on real servers, and that show whatever the machine's speed."""

import sys
from pathlib import Path

import pytest

from llmtop.engine.machine.instructions import unused_instructions
from scripts.scenarios.bed import Bed
from tests.helpers import run_json
from tests.probing import NO_BYTES
from tests.programs import find_llama_cpp, find_ollama

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The causes are planted with Linux's tools.")
WATCH_SECONDS = (4, 10, 30, 90)  # On a busy machine, a short watch may be over before it has seen enough.


def test_more_clients_than_slots_and_the_build(tiny):
    with Bed() as bed:
        bed.llama_server([find_llama_cpp("llama-server"), "-m", tiny, "-c", 4096, "-t", 1, "-np", 1, "-lv", 4])
        for _ in range(4):
            bed.client(lambda turn: {"prompt": f"{turn}", "n_predict": 200, "ignore_eos": True, "logit_bias": NO_BYTES})
        for seconds in WATCH_SECONDS:
            report = run_json("attach", bed.pid, "--duration", seconds)
            findings = {finding["name"]: finding for finding in report["findings"]}
            if "queueing" in findings:
                break
        log = (bed.folder / "log").read_text(errors="replace")
    assert findings["queueing"]["summary"] == "There are more clients than its 1 slot."
    # The server's own log lists the instructions that it was built with.
    (system_info, *_) = [line for line in log.splitlines() if "system_info" in line]
    built = [name for name in ("AVX2", "AVX512", "AVX512_VNNI", "NEON", "DOTPROD") if f" {name} = 1" in system_info]
    assert ("slow_build" in findings) == bool(unused_instructions(built))


def test_ollama_reloads_for_num_ctx(tiny):
    def request(turn):
        return {"model": "tiny", "prompt": "a", "options": {"num_ctx": 512 << turn % 2, "num_predict": 200}}

    with Bed() as bed:
        bed.ollama(Path(find_ollama()), tiny, "tiny")
        bed.client(request, "/api/generate", pause_seconds=1)
        reports = (run_json("attach", bed.pid, "--duration", seconds) for seconds in WATCH_SECONDS)
        assert any(finding["name"] == "reloads" for report in reports for finding in report["findings"])
