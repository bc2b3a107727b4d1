"""Each function starts a server with one fault, and the clients that keep it at work."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from llmtop.engine.machine.facts import usable_cores
from scripts.planting.bed import Bed, Body, evict

CORES = usable_cores()
THREADS = ("-t", max(1, CORES - 1))  # One core is left to the clients, so that only the planted cause is there.
SENTENCE = "The ferry left the harbour at dawn, and the gulls followed it. "  # about 16 tokens


def story(turn: int, tokens: int = 64) -> Body:
    """Give the body of a request with a short prompt, and an answer of so many tokens."""
    return {"prompt": "Once upon a time", "n_predict": tokens, "ignore_eos": True, "seed": turn}


def healthy(bed: Bed) -> None:
    bed.llama_server("-t", CORES)
    bed.client(story)


def healthy_chat(bed: Bed) -> None:
    """Each prompt is the one before and another turn, so the cache holds nearly all of it."""
    bed.llama_server(*THREADS, "-np", 1)
    bed.client(lambda turn: story(turn, 32) | {"prompt": SENTENCE * (10 + turn % 100)})


def healthy_slots(bed: Bed) -> None:
    """Four clients have a slot each. Their answers differ in length, so that they fall out of step."""
    bed.llama_server(*THREADS, "-np", 4)
    for tokens in (24, 31, 38, 45):
        bed.client(partial(story, tokens=tokens))


def too_many_threads(bed: Bed) -> None:
    bed.llama_server("-t", 4 * CORES)
    bed.client(story)


def narrow_mask(bed: Bed) -> None:
    """All threads are bound to one core."""
    bed.llama_server("-t", CORES, prefix=("taskset", "-c", min(os.sched_getaffinity(0))))
    bed.client(story)


def busy_neighbour(bed: Bed) -> None:
    bed.llama_server("-t", CORES)
    bed.client(story)
    for _ in os.sched_getaffinity(0):
        bed.start([sys.executable, "-c", "while True: pass"])


def no_avx(bed: Bed) -> None:
    bed.llama_server(*THREADS, program=bed.materials.slow_server)
    bed.client(story)


def more_clients(bed: Bed) -> None:
    """Three clients share one slot."""
    bed.llama_server(*THREADS, "-np", 1)
    for _ in range(3):
        bed.client(story)


def changing_head(bed: Bed) -> None:
    """Each prompt begins differently, so the cache cannot serve the long part that they share."""
    bed.llama_server(*THREADS, "-np", 1)
    bed.client(lambda turn: story(turn, 4) | {"prompt": f"{turn} requests came before. {SENTENCE * 10}"})


def long_prompt(bed: Bed) -> None:
    """One client's long prompts interrupt the other's answer."""
    bed.llama_server(*THREADS, "-np", 2)
    bed.client(lambda turn: story(turn, 1500))
    bed.client(lambda turn: story(turn, 1) | {"prompt": f"{turn}. {SENTENCE * 20}"}, pause_seconds=1.0)


def heavy_sampler(bed: Bed) -> None:
    """Sorting the vocabulary costs most where that is wide."""
    bed.llama_server(*THREADS, model=bed.materials.wide_model)
    bed.client(lambda turn: story(turn) | {"top_k": 0, "top_p": 0.9999, "min_p": 0, "temperature": 1.5})


def useless_draft(bed: Bed) -> None:
    """A copy of the model drafts, so a drafted token costs as much as a real one. Few survive a hot sampler."""
    usage = subprocess.run([bed.materials.server, "--help"], capture_output=True, text=True, check=True).stdout
    flags: tuple[object, ...] = ("--draft-max", 4, "--draft-min", 0, "--draft-p-min", 0)
    if "--spec-draft-n-max" in usage:
        flags = ("--spec-type", "draft-simple", "--spec-draft-n-max", 4, "--spec-draft-p-min", 0)
    draft = shutil.copy(bed.materials.model, bed.folder / "draft.gguf")
    bed.llama_server(*THREADS, "-np", 1, "--metrics", "-md", draft, *flags)
    bed.client(lambda turn: story(turn, 10) | {"temperature": 5, "top_p": 1, "min_p": 0})


def ollama_reloads(bed: Bed) -> None:
    """Requests ask for two sizes of context in turn, and Ollama loads the model again for each."""

    def body_of(turn: int) -> Body:
        options = {"num_ctx": (1024, 2048)[turn % 2], "num_predict": 16, "num_thread": THREADS[1]}
        return {"model": "planted", "prompt": "Once upon a time", "raw": True, "stream": False, "options": options}

    bed.ollama("planted")
    bed.client(body_of, "/api/generate", pause_seconds=0.5)


def paging(bed: Bed) -> None:
    """The model's pages are evicted in a loop. It is a copy, since a page that another process maps would stay."""
    model = bed.folder / "model.gguf"
    shutil.copy(bed.materials.model, model)
    with model.open("rb") as file:
        os.fsync(file.fileno())
    bed.llama_server(*THREADS, "--no-repack", model=model)
    bed.client(story)
    bed.repeat(lambda _: evict(bed.pid, model), pause_seconds=0.1)


class Cause(NamedTuple):
    """A way to slow a server, and the finding that should name it."""

    plant: Callable[[Bed], None]
    finding: str | None  # None for a healthy server
    needs: str = "server"  # the field of `Materials`


CAUSES = {
    cause.plant.__name__: cause
    for cause in (
        Cause(too_many_threads, "too_many_threads"),
        Cause(narrow_mask, "too_many_threads"),
        Cause(busy_neighbour, "busy_machine"),
        Cause(no_avx, "slow_build", needs="slow_server"),
        Cause(more_clients, "queueing"),
        Cause(changing_head, "prompt_cache_miss"),
        Cause(long_prompt, "prefill_stalls"),
        Cause(heavy_sampler, "slow_sampling"),
        Cause(useless_draft, "draft_loss"),
        Cause(ollama_reloads, "reloads", needs="ollama"),
        Cause(paging, "paging"),
        Cause(healthy, None),
        Cause(healthy_chat, None),
        Cause(healthy_slots, None),
    )
}
