"""Gives two sides the same ids, and says how far their logits are apart."""

import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from llmtop.engine.analysis.agreement import Agreement, Tolerance, agreement, tolerance_for
from llmtop.engine.bench.divergence import find_divergence
from llmtop.engine.bench.text import SAMPLE_TEXT
from llmtop.engine.bench.verify_format import Divergence, Verification
from llmtop.engine.common.child import Link
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import ENGINES, Load, Settings
from llmtop.engine.inference.backends import open_backend, open_tokenizer
from llmtop.engine.inference.backends.interface import Backend
from llmtop.engine.inference.profiling.logits import logits_of
from llmtop.engine.inference.profiling.logits_format import Logits, Position
from llmtop.engine.inference.profiling.prompts import filler, prompt_ids
from llmtop.engine.inference.profiling.spec import RunSpec
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.sources import resolve
from llmtop.engine.model.tokenizer import Tokenizer, load_tokenizer
from llmtop.engine.records.layout import is_recording
from llmtop.engine.records.names import short_names

BATCH = 32  # each token of a batch holds a row of logits
FILLER_TOKENS = 64
MAX_LOGITS_BYTES = 2 << 30


class Side(NamedTuple):
    """One of the two things that are compared: a model on an engine, or a file of logits."""

    given: str  # as the user named it
    path: Path
    engine: str | None = None

    def called(self, name: str) -> str:
        """Returns a long or a short name of this side, with its engine if it has one."""
        return f"{name} on {self.engine}" if self.engine else name


def has_prompt(load: Load) -> bool:
    """Says whether the user gave a prompt, in any of its forms."""
    return any(prompt is not None for prompt in (load.prompt, load.ids, load.prompt_tokens))


def ids_to_compare(tokenizer: Tokenizer, load: Load, context: int) -> list[int]:
    """Returns the user's prompt, or else the sample text, or else filler if that cannot be tokenized."""
    if has_prompt(load):
        return prompt_ids(tokenizer, replace(load, raw=True))
    try:
        ids = tokenizer.encode(SAMPLE_TEXT)
    except InputError:  # an unknown tokenizer
        ids = []
    if not ids:
        ids = filler(FILLER_TOKENS, tokenizer.file.vocabulary_size)
    return ids[:context] if context else ids


def is_wrong(row: Agreement) -> bool:
    """Says whether one position fails the comparison by itself, whatever the mean is."""
    return row.verdict in ("differs", "not finite")


def verdict(ours: Side, theirs: Side, tolerance: Tolerance, positions: list[Agreement]) -> Verification:
    """Sums up the positions. They pass if none is wrong and their mean KL divergence is within the tolerance."""
    divergences = [row.kl for row in positions if row.kl is not None]
    kl_mean = statistics.fmean(divergences) if len(divergences) == len(positions) else None
    same_top_tokens = [row for row in positions if row.verdict == "same"]
    our_name, their_name = short_names([ours.given, theirs.given])
    result = Verification(
        passed=not any(map(is_wrong, positions)) and kl_mean is not None and kl_mean <= tolerance.kl,
        kl_mean=kl_mean,
        top1_agreement=len(same_top_tokens) / len(positions),
        model=ours.called(str(ours.path)),
        against=theirs.called(str(theirs.path)),
        titles=(ours.called(our_name), theirs.called(their_name)),
        tolerance=tolerance,
        positions=positions,
    )
    if not result.passed:
        first = next((row for row in positions if is_wrong(row) or (row.kl or 0) > tolerance.kl), positions[0])
        result.first_divergence = Divergence(first.position, None, None, "the logits leave the tolerance here")
    return result


def read_logits(path: Path, vocabulary: int) -> Logits:
    """Reads and checks a file of logits. An entry that names no position gets its place in the list."""
    remedy = "Give it the shape that `llmtop logits --format json` writes"
    try:
        if path.stat().st_size > MAX_LOGITS_BYTES:
            raise ValueError("it is larger than 2 GB")
        theirs = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=Logits)
    except OSError as error:
        raise InputError(f"Cannot open {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is no file of logits: {error}. {remedy}.") from None
    places = [number if row.position is None else row.position for number, row in enumerate(theirs.positions)]
    has_repeats = len(set(places)) < len(places)
    are_in_range = all(0 <= place < len(theirs.ids) for place in places)
    if not places or has_repeats or not are_in_range:
        raise InputError(f"{path} needs one entry in `positions` for each id that it checks. {remedy}.")
    for place, row in zip(places, theirs.positions, strict=True):
        row.position = place
        if not row.top or not all(0 <= entry.id < vocabulary for entry in row.top):
            raise InputError(f"{path} lists no token, or one that this model lacks, at position {place}. {remedy}.")
    return theirs


def listed_agreement(place: int, ours: np.ndarray, theirs: Position, tolerance: Tolerance) -> Agreement:
    """Compares our logits at one position with the few tokens that a file lists for it."""
    entries = list({entry.id: entry for entry in theirs.top}.values())  # A token that is listed twice counts once.
    logits = np.array([entry.logit for entry in entries], float)  # None becomes NaN
    logprobs = np.array([entry.logprob for entry in entries], float)
    ids = np.array([entry.id for entry in entries])
    return agreement(place, ours, logits, tolerance, ids, logprobs if np.isfinite(logprobs).all() else None)


def refuse_missing_gpu(asked: Settings, backend: Backend) -> None:
    """Without a GPU the layers run on the processor, and a pass would vouch for a device that never ran."""
    if asked.gpu_layers and not backend.settings.gpu_layers:
        raise InputError("--gpu-layers finds no GPU to verify. Name a GPU build with --library, or leave it out.")


def against_logits(
    link: Link, file: ModelFile, request: RunSpec, path: Path, overrides: Mapping[str, float]
) -> Verification:
    """Runs the model on the ids of a file of logits, and compares it with that file."""
    if has_prompt(request.load):
        raise InputError(f"{path} brings its own ids. Leave the prompt out.")
    theirs = read_logits(path, file.vocabulary_size)
    ids = prompt_ids(load_tokenizer(file), Load(ids=tuple(theirs.ids)))
    backend = open_backend(file, request.settings, len(ids), link.progress)
    refuse_missing_gpu(request.settings, backend)
    tolerance = replace(tolerance_for(paired_types(file, file), same_arithmetic=False), **overrides)
    listed = {row.position: row for row in theirs.positions}
    rows = enumerate(logits_of(backend, ids))
    positions = [listed_agreement(place, ours, listed[place], tolerance) for place, ours in rows if place in listed]
    our_side = Side(request.model, file.path, backend.info.title)
    return verdict(our_side, Side(str(path), path), tolerance, positions)


def paired_types(file: ModelFile, other: ModelFile) -> Iterator[tuple[str, str]]:
    """Yields each weight's type in both files, on which the tolerance depends."""
    return ((tensor.type, other.tensors.get(name, tensor).type) for name, tensor in file.running_tensors().items())


def other_side(link: Link, file: ModelFile, settings: Settings, against: str) -> tuple[ModelFile, Settings]:
    """Returns the file and the settings that `--against` means: the reference kernels, an engine, or another file."""
    common = Settings(threads=settings.threads, context=settings.context, batch=settings.batch)
    if against.lower() == "reference":
        return file, replace(common, kernels="reference", cache_type="f32")
    if against.lower() in ENGINES:
        cache_type = settings.cache_type if settings.cache_type in ("f16", "f32") else "f16"
        return file, replace(common, engine=against.lower(), cache_type=cache_type, library=settings.library)
    other = ModelFile(resolve(against, link.progress))
    if other.vocabulary_size != file.vocabulary_size or load_tokenizer(other).tokens != load_tokenizer(file).tokens:
        raise InputError(f"{file.path} and {other.path} have different vocabularies. Compare files of one model.")
    return other, settings


def verify(
    link: Link, request: RunSpec, against: str, overrides: Mapping[str, float], find_cause: bool = True
) -> Verification:
    """Compares a model's logits with those of `against`. `overrides` replaces fields of the tolerance.

    If they differ and `find_cause` is set, both sides run again to find the stage at which they diverge.
    """
    file = ModelFile(resolve(request.model, link.progress))
    if file.is_speech_model:
        raise InputError(f"verify compares text models. For {file.name}, use `llmtop logits` with --audio.")
    request = request._replace(settings=replace(request.settings, batch=request.settings.batch or BATCH))
    if is_recording(path := Path(against).expanduser()):
        return against_logits(link, file, request, path, overrides)
    ids = ids_to_compare(open_tokenizer(file, request.settings), request.load, request.settings.context)
    other, other_settings = other_side(link, file, request.settings, against)
    settings = request.settings
    if other_settings.engine == "llama.cpp" and settings.engine != "llama.cpp":  # --library is for that side
        settings = replace(settings, library=None)
    elif other_settings.engine != "llama.cpp":
        other_settings = replace(other_settings, library=None)
    ours = open_backend(file, settings, len(ids), link.progress)
    theirs = open_backend(other, other_settings, len(ids), link.progress)
    refuse_missing_gpu(settings, ours)
    same_arithmetic = settings == other_settings
    our_empty_state = ours.snapshot()
    their_empty_state = theirs.snapshot()
    tolerance = replace(tolerance_for(paired_types(file, other), same_arithmetic=same_arithmetic), **overrides)
    positions = []
    rows = zip(logits_of(ours, ids), logits_of(theirs, ids), strict=True)
    for place, (our_logits, their_logits) in enumerate(rows):
        link.progress("Comparing logits", place, len(ids))
        positions.append(agreement(place, our_logits, their_logits, tolerance))
    our_side = Side(request.model, file.path, ours.info.title)
    their_side = Side(request.model if other is file else against, other.path, theirs.info.title)
    result = verdict(our_side, their_side, tolerance, positions)
    if not result.passed and find_cause:
        ours.restore(our_empty_state)
        theirs.restore(their_empty_state)
        cause, result.error_by_layer = find_divergence((ours, theirs), ids, tolerance.activation, link.progress)
        result.first_divergence = cause or result.first_divergence
    return result
