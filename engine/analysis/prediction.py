"""Predicts a model's speeds from its header, and from the rates that a recording measured on another model.

A token's time is the sum of some parts. Each has a rate from the recording, an amount from the header, and a factor by
which it may be off. The range takes all parts at their best, and then all at their worst.
"""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from llmtop.engine.analysis.matmul_times import matmuls_of, ns_of_a_call, type_of
from llmtop.engine.analysis.report import main_stretch
from llmtop.engine.analysis.totals import Totals
from llmtop.engine.common.errors import InputError
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.footprint import LOOKED_UP, cache_reads, footprint, token_reads
from llmtop.engine.model.summary import describe_model
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.stages import DEVICE_GRAPH, HOST, Stage

LEAST_PASSES = 8
LEAST_PROMPT_TOKENS = 64  # in a pass, for it to be bound by arithmetic as a long prompt's are
PREFILL_TOKENS = 512
LEAST_TYPE_SHARE = 0.02  # of a recording's weights, for their type's rate to count as measured
NOTED_SHARE = 0.2  # of a model's weights in types that were not measured
# The factors by which a part may be off: with a rate of its own kind, with another kind's, and scaled by sizes alone.
MEASURED = 1.2
BORROWED = {"decode": 1.4, "prefill": 2.0}
SCALED = 1.5
# How much slower llama.cpp is on a processor than with a dense K-quant, for a prompt. It multiplies experts token by
# token, and has no interleaved layout for Q8_0 on x86. These stand in only for a kind that the recording lacks.
SLOWER_FOR_EXPERTS = 2.0
SLOWER_FOR_Q8_0 = 1.5
STALLED = 1.5  # A pass that took so many times as long as the median one says nothing of a rate.
FAR_DEEPER = 4  # times the recording's depth, from which attention's rate counts as scaled
OUTSIDE_THE_LAYERS = ("server", "token_embd", "output_norm")


class Speed(Struct, frozen=True):
    """Predicted, and not measured."""

    tok_s: float
    low: float
    high: float


class Depth(Struct, frozen=True):
    context: int  # tokens before the new ones
    decode: Speed
    prefill: Speed | None  # of 512 tokens; None if the recording has no long prompt


class Prediction(Struct, kw_only=True):
    """What the recording's program would do with this model, on that machine and with those flags, for one client."""

    like: str  # the recording's model
    depths: list[Depth] = []  # none if the recording is too unlike the model
    notes: list[str] = []


class Part(NamedTuple):
    ns: float
    factor: float


class Matrix(NamedTuple):
    """What one token reads of a weight."""

    type: str
    is_of_experts: bool
    bytes: int
    flops: float
    is_the_head: bool


def matrices_of(file: ModelFile) -> list[Matrix]:
    head = "output.weight" if "output.weight" in file.tensors else "token_embd.weight"
    matrices = []
    for name, size in token_reads(file).items():
        tensor = file.tensors[name]
        if len(tensor.shape) > 1 and "conv" not in name and size and (name == head or name not in LOOKED_UP):
            flops = 2 * tensor.weights * size / tensor.data.nbytes
            matrices.append(Matrix(tensor.type, "_exps." in name, size, flops, name == head))
    return matrices


def speed_of(parts: Sequence[Part]) -> Speed:
    slowest_ns = sum(part.ns * part.factor for part in parts)
    fastest_ns = sum(part.ns / part.factor for part in parts)
    return Speed(1e9 / sum(part.ns for part in parts), 1e9 / slowest_ns, 1e9 / fastest_ns)


class Rates:
    """Those of one phase of a recording. Decode's matrices are measured in bytes, and prefill's in FLOPs."""

    def __init__(self, phase: str, totals: Totals, *, is_ggml: bool) -> None:
        self.phase = phase
        self.knows_kinds = phase == "prefill" and is_ggml and all(stage.device == HOST for stage in totals.stages)
        self.totals = totals
        is_decode = phase == "decode"
        self.call_ns = ns_of_a_call(totals) if is_decode else 0
        self.ns: Counter[tuple[str, bool]] = Counter()  # by the type, and by whether they are experts
        self.amounts: Counter[tuple[str, bool]] = Counter()
        for number in matmuls_of(totals):
            stage = totals.stages[number]
            if is_decode or stage.group != "head":  # A prompt's head has one row, and so decode's rate.
                kind = type_of(totals, number), not is_decode and any("_exps" in each.name for each in stage.tensors)
                self.ns[kind] += totals.ns[number] - self.call_ns * totals.calls[number]
                self.amounts[kind] += (totals.bytes if is_decode else totals.flops)[number]
        attends = self.where(lambda stage: stage.cost.flops.per_position > 0)
        self.attention_ns = totals.ns[attends].sum() / max(1, totals.flops[attends].sum())  # for a FLOP

    def where(self, is_meant: Callable[[Stage], bool]) -> np.ndarray:
        return np.array([is_meant(stage) for stage in self.totals.stages])

    def token_ns(self, is_meant: Callable[[Stage], bool]) -> float:
        """Give a token's time in the stages that are meant, and are neither products nor attention."""
        others = self.where(lambda stage: not stage.matmul and not stage.cost.flops.per_position and is_meant(stage))
        return float(self.totals.ns[others].sum() / self.totals.tokens)

    def kind_of(self, matrix: Matrix) -> tuple[str, bool]:
        return matrix.type, self.phase == "prefill" and matrix.is_of_experts

    def has_measured(self, matrix: Matrix) -> bool:
        return self.amounts[self.kind_of(matrix)] >= LEAST_TYPE_SHARE * self.amounts.total()

    def usual_cost(self, weight_type: str, is_of_experts: bool) -> float:
        if not self.knows_kinds:
            return 1
        return SLOWER_FOR_EXPERTS if is_of_experts else SLOWER_FOR_Q8_0 if weight_type == "Q8_0" else 1

    def of_matrix(self, matrix: Matrix) -> Part:
        """A kind that the recording lacks gets its rate from those that it has."""
        amount = matrix.bytes if self.phase == "decode" else matrix.flops
        if self.has_measured(matrix):
            kind = self.kind_of(matrix)
            return Part(self.call_ns + amount * self.ns[kind] / self.amounts[kind], MEASURED)
        rate = self.ns.total() / sum(each * self.usual_cost(*kind) for kind, each in self.amounts.items())
        return Part(self.call_ns + amount * self.usual_cost(*self.kind_of(matrix)) * rate, BORROWED[self.phase])


class Predictor:
    """Raises an InputError for a recording from which nothing can be predicted."""

    def __init__(self, recording: Recording) -> None:
        self.header, steps, _ = main_stretch(recording)
        timed = [step for step in steps if step.stage_ns is not None]
        tokens = [step for step in timed if step.phase == "decode" and step.tokens == 1]
        prompts = [step for step in timed if step.phase == "prefill" and step.tokens >= LEAST_PROMPT_TOKENS]
        if len(tokens) < LEAST_PASSES:
            cause = "The recording has too few tokens of a single client with stage times"
            raise InputError(f"{cause}. Record some answers with `llmtop run --record` or `llmtop profile --record`.")
        usual_ns = statistics.median(step.wall_ns for step in tokens)
        tokens = [step for step in tokens if step.wall_ns < STALLED * usual_ns]
        is_ggml = self.header.engine.name != "numpy"
        self.decode = Rates("decode", Totals(self.header.stages, tokens), is_ggml=is_ggml)
        self.prefill = Rates("prefill", Totals(self.header.stages, prompts), is_ggml=is_ggml) if prompts else None
        self.depth = sum(step.position for step in tokens) / len(tokens)
        totals = self.decode.totals
        self.ran = [stage for stage, calls in zip(totals.stages, totals.calls, strict=True) if calls]
        if any(stage.name == DEVICE_GRAPH for stage in self.ran) or not self.decode.amounts:
            raise InputError("The recording has a GPU's time only as a whole. Record again with --trace-every 16.")
        if self.prefill and not self.prefill.amounts:
            self.prefill = None

    def why_too_unlike(self, file: ModelFile) -> str | None:
        header = self.header
        totals = self.decode.totals
        gpu_bytes = [each.total_bytes or 0 for each in header.placements if each.device != "CPU" and each.weight_bytes]
        is_on_host = all(stage.device == HOST for stage in self.ran)
        cache_bytes = header.machine.cache_bytes or 0
        is_cached = totals.bytes.sum() / totals.tokens < cache_bytes
        sizes = footprint(file)
        if is_on_host and is_cached != (sizes.bytes_per_token < cache_bytes):
            return "only one of the two fits in the processor's cache"
        if is_on_host and file.weight_bytes > (header.machine.memory_bytes or file.weight_bytes):
            return "this model does not fit in the memory of that machine"
        on_gpus = sum(each.weight_bytes for each in header.placements if each.device != "CPU")
        gpu_share = on_gpus / max(1, header.model.weight_bytes)
        if gpu_bytes and all(gpu_bytes) and gpu_share * file.weight_bytes > sum(gpu_bytes):
            return "the GPU cannot hold as large a part of this model"
        if sizes.recurrent_bytes and not any(stage.name.startswith(("ssm_", "shortconv")) for stage in self.ran):
            return "it measured no recurrent layer"
        if file.is_speech_model or not sizes.layers or any(stage.name == "draft" for stage in self.ran):
            return "speech models and drafts work in another way"
        return None

    def parts_at_any_depth(self, file: ModelFile, rates: Rates) -> list[Part]:
        """Give the parts of a token's time other than attention."""
        model, like = describe_model(file), self.header.model

        def times(size: str) -> float:
            return float((getattr(model, size) or 1) / (getattr(like, size) or getattr(model, size) or 1))

        is_decode = rates is self.decode
        parts = [rates.of_matrix(each) for each in matrices_of(file) if is_decode or not each.is_the_head]
        # One token's small stages take as long as it takes to start them. A batch's grow with the width.
        growth = times("layers") * (1 if is_decode else times("width"))
        in_layers_ns = rates.token_ns(lambda stage: stage.name not in ("sample", *OUTSIDE_THE_LAYERS))
        outside_ns = rates.token_ns(lambda stage: stage.name in OUTSIDE_THE_LAYERS)
        sampling_ns = rates.token_ns(lambda stage: stage.name == "sample") * times("vocabulary")
        unattributed_ns = max(0, rates.totals.unattributed_ns) / rates.totals.tokens
        return [*parts, Part(in_layers_ns * growth + sampling_ns + outside_ns + unattributed_ns, SCALED)]

    def predict(self, file: ModelFile, contexts: Sequence[int]) -> Prediction:
        prediction = Prediction(like=self.header.model.short_name)
        if reason := self.why_too_unlike(file):
            prediction.notes.append(f"The recording is too unlike this model to tell: {reason}.")
            return prediction
        model, sizes, matrices = describe_model(file), footprint(file), matrices_of(file)
        parts = {rates: self.parts_at_any_depth(file, rates) for rates in (self.decode, self.prefill) if rates}

        def speed(rates: Rates, depth: int) -> Speed:
            # Each cached element of two bytes is multiplied and added once for each query head that shares it.
            cached_bytes = cache_reads(file, sizes, depth) - sizes.recurrent_bytes
            flops = cached_bytes * (model.heads or 1) / (model.kv_heads or 1)
            factor = BORROWED["prefill"] if depth > FAR_DEEPER * self.depth else SCALED
            return speed_of([*parts[rates], Part(flops * rates.attention_ns, factor)])

        for context in (0, *contexts):
            prefill = speed(self.prefill, context + PREFILL_TOKENS // 2) if self.prefill else None
            prediction.depths.append(Depth(context, speed(self.decode, context), prefill))
        rates = self.prefill or self.decode
        lacking = [each for each in matrices if not each.is_the_head and not rates.has_measured(each)]
        if sum(each.bytes for each in lacking) > NOTED_SHARE * sizes.bytes_per_token:
            kinds = ", ".join(sorted({each.type + " experts" * rates.kind_of(each)[1] for each in lacking}))
            prediction.notes.append(f"The recording measured no {kinds}, so the ranges are wide.")
        if not self.prefill:
            prediction.notes.append(f"For prefill, record a prompt of at least {LEAST_PROMPT_TOKENS} new tokens.")
        return prediction
