"""Times single steps of a backend. All that is not the model or the sampler happens outside the timed part."""

import codecs
from collections.abc import Callable, Iterator
from time import perf_counter_ns

import numpy as np

from llmtop.engine.common.errors import EngineError
from llmtop.engine.inference.backends.interface import Backend
from llmtop.engine.inference.profiling.finite import are_usable, locate
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.codegen.compiler import compiler_for
from llmtop.engine.kernels.codegen.target import host_target
from llmtop.engine.kernels.ranking import Ranker
from llmtop.engine.model.tokenizer import Tokenizer
from llmtop.engine.records.stages import SAMPLE, Stage
from llmtop.engine.records.steps import Candidate, Changes, NotFinite, Step, compact

# CUDA's backend records a graph anew after a pass that was stepped through. ROCm and MUSA share its code.
RECORDING_BACKENDS = ("CUDA", "ROCm", "MUSA")
PASSES_TO_RECORD = 2


class Stepper:
    """Runs prefill and decode steps on a backend, and describes each as a `Step`."""

    def __init__(self, backend: Backend, tokenizer: Tokenizer, top: int, origin_ns: int) -> None:
        self.backend = backend
        self.tokenizer = tokenizer
        self.origin_ns = origin_ns
        self.run = 0
        self.decoded = 0  # tokens, over all runs
        self.traces_prefill = True
        self.logits: Floats = np.zeros(0, np.float32)
        self.rank = Ranker(compiler_for(host_target()), tokenizer.file.vocabulary_size, top)
        self.characters = codecs.getincrementaldecoder("utf-8")("replace")
        self.stages_announced = len(backend.stages)  # the number of stages that the header or some step has told of
        self.context: list[int] = []  # the tokens that the backend holds
        self.not_finite: NotFinite | None = None
        self.stops_if_not_finite = False
        self.steps_devices = bool(backend.info.device and backend.settings.trace_every)
        records_graphs = any(stage.device.startswith(RECORDING_BACKENDS) for stage in backend.stages)
        self.passes_to_recover = PASSES_TO_RECORD if records_graphs else 0  # after one that was stepped through
        self.disturbed_passes_left = 0

    @property
    def stages(self) -> list[Stage]:
        return [SAMPLE, *self.backend.stages[: self.stages_announced]]

    @property
    def leaves_clean_passes(self) -> bool:
        """Whether stepping is so rare that some passes are not disturbed by it."""
        return (self.backend.settings.trace_every or 0) > 1 + self.passes_to_recover

    def is_traced(self, number: int, *, first: bool) -> bool:
        """Tell whether the run or token with this number is traced, as one in `trace_every` is.

        That is the first of each group, or else the second, so that even a short run has both kinds.
        """
        every = self.backend.settings.trace_every
        if not every:
            return False
        place_in_group = 0 if first or every == 1 else 1
        return number % every == place_in_group

    def finish(self, phase: str, start: int, position: int, tokens: int, *, traced: bool, sample_ns: int = 0) -> Step:
        """Stop the clock that was read at `start`, and describe the pass that has just run."""
        wall_ns = max(1, perf_counter_ns() - start)
        start_ns = start - self.origin_ns
        step = Step(
            run=self.run,
            phase=phase,
            start_ns=start_ns,
            wall_ns=wall_ns,
            position=position,
            tokens=tokens,
            stage_ns=None,
            sample_ns=sample_ns,
        )
        if self.steps_devices:
            self.mark_stepping(step, is_stepped=traced)
        if traced or (self.steps_devices and phase in ("prefill", "decode")):
            self.add_trace(step, sample_ns)
        return step

    def add_trace(self, step: Step, sample_ns: int) -> None:
        """Give a step its times by stage, and announce any stage that ran for the first time."""
        trace = self.backend.trace()
        # Sampling is the first stage of a step, so the backend's stages all move up by one.
        step.stage_ns = compact(np.concatenate(([sample_ns], trace.stage_ns)))
        step.stage_bytes = {slot + 1: size for slot, size in trace.stage_bytes.items()} or None
        step.experts = trace.experts or None
        if added := self.backend.stages[self.stages_announced :]:
            step.changes = Changes(stages=added)
            self.stages_announced = len(self.backend.stages)

    def mark_stepping(self, step: Step, *, is_stepped: bool) -> None:
        """Mark a pass that was stepped through on a device, and those that it slows after it."""
        step.is_stepped = is_stepped
        step.is_disturbed = is_stepped or self.disturbed_passes_left > 0
        if is_stepped:
            self.disturbed_passes_left = self.passes_to_recover
        elif self.disturbed_passes_left > 0:
            self.disturbed_passes_left -= 1

    def check_logits(self, step: Step, ids: list[int]) -> None:
        """Mark the step that took `ids` if its logits are not finite. The first such step is traced to its cause."""
        self.context[step.position :] = ids
        if are_usable(self.logits):
            return
        if self.not_finite is None:
            self.logits = self.logits.copy()  # the search overwrites the backend's own
            self.not_finite = locate(self.backend, self.context, step.position)
        if self.stops_if_not_finite:
            raise EngineError(self.not_finite.message)
        step.not_finite = self.not_finite

    def prefill(self, ids: list[int], phase: str) -> Iterator[Step]:
        """Add tokens to the context, and yield a step for each batch of them."""
        self.characters.reset()
        for first in range(0, len(ids), self.backend.settings.batch):
            batch = ids[first : first + self.backend.settings.batch]
            position = self.backend.position
            # Stepping through the first run's prompt would leave a single run with no speed of prefill.
            is_due = self.is_traced(self.run, first=not self.steps_devices)
            traced = phase == "prefill" and self.traces_prefill and is_due
            start = perf_counter_ns()
            self.logits = self.backend.forward(batch, traced=traced)
            step = self.finish(phase, start, position, len(batch), traced=traced)
            self.check_logits(step, batch)
            yield step

    def decode(self, sample: Callable[[Floats], int], phase: str = "decode") -> Step:
        """Sample a token from the last logits, and run it through the model. The step's time covers both."""
        ranking = self.rank(self.logits)
        position = self.backend.position
        traced = phase == "decode" and self.is_traced(self.decoded, first=False)
        if phase == "decode":
            self.decoded += 1

        start = perf_counter_ns()
        token = sample(self.logits)
        logit = self.logits[token]
        sampled = perf_counter_ns()
        self.logits = self.backend.forward([token], traced=traced)
        step = self.finish(phase, start, position, 1, traced=traced, sample_ns=sampled - start)
        self.check_logits(step, [token])

        step.token = token
        step.text = self.characters.decode(self.tokenizer.piece(token))
        step.logit = rounded(logit)
        step.top = [
            Candidate(candidate, self.tokenizer.label(candidate), rounded(its_logit))
            for candidate, its_logit in zip(ranking.ids, ranking.logits, strict=True)
        ]
        step.log_sum_exp = rounded(ranking.log_sum_exp)
        step.entropy = rounded(ranking.entropy)
        return step


def rounded(number: float) -> float | None:
    """Shorten a number for the recording. JSON has no NaN or infinity, so those become None."""
    return round(float(number), 4) if np.isfinite(number) else None
