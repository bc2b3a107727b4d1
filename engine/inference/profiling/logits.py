"""The likeliest tokens after each position of a prompt. `verify` reads the same format from other engines."""

from collections.abc import Iterator

from llmtop.engine.common.child import Link
from llmtop.engine.inference.backends import open_backend, open_tokenizer
from llmtop.engine.inference.backends.interface import Backend
from llmtop.engine.inference.profiling.finite import are_usable, locate
from llmtop.engine.inference.profiling.logits_format import Entry, Logits, Position
from llmtop.engine.inference.profiling.prompts import check_audio, prompt_ids
from llmtop.engine.inference.profiling.spec import RunSpec
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.codegen.compiler import compiler_for
from llmtop.engine.kernels.codegen.target import host_target
from llmtop.engine.kernels.ranking import Ranker
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.sources import resolve


def logits_of(backend: Backend, ids: list[int]) -> Iterator[Floats]:
    """Yield the logits after each position. Each array is valid until the next is asked for."""
    for first in range(0, len(ids), backend.settings.batch):
        yield from backend.all_logits(ids[first : first + backend.settings.batch])


def top_logits(link: Link, spec: RunSpec) -> Logits:
    """Load the model in this worker, run the prompt, and list the likeliest tokens after each position."""
    file = ModelFile(resolve(spec.model, link.progress))
    check_audio(file, spec.load)
    tokenizer = open_tokenizer(file, spec.settings)
    ids = prompt_ids(tokenizer, spec.load)
    backend = open_backend(file, spec.settings, len(ids), link.progress)
    if spec.load.audio:
        from llmtop.engine.inference.profiling.speech import (
            hear_first_window,  # text models need not load the sound libraries
        )

        hear_first_window(backend, spec.load.audio)
    rank = Ranker(compiler_for(host_target()), file.vocabulary_size, spec.load.top)
    first_unusable = None
    positions = []
    for position, logits in enumerate(logits_of(backend, ids)):
        link.progress("Running the prompt", position, len(ids))
        if first_unusable is None and not are_usable(logits):
            first_unusable = position
        ranking = rank(logits)
        top = [
            Entry(id=token, text=tokenizer.label(token), logit=logit, logprob=logit - ranking.log_sum_exp)
            for token, logit in zip(ranking.ids, ranking.logits, strict=True)
        ]
        positions.append(Position(position=position, text=tokenizer.label(ids[position]), top=top))
    result = Logits(model=file.name, engine=backend.info.name, ids=ids, positions=positions)
    if first_unusable is not None:
        # A NaN can spoil the earlier tokens of its batch too, so the search goes on past the first bad position.
        result.not_finite = locate(backend, ids, first_unusable)
    return result
