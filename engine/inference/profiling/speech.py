"""The loop for speech: each window of sound is heard, and then transcribed."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter_ns
from typing import cast

import numpy as np

from engine.errors import InputError
from engine.inference.backends.interface import Backend, Listener
from engine.inference.kernels.arrays import Floats
from engine.inference.kernels.mel import SAMPLE_RATE
from engine.inference.profiling.audio import windows
from engine.inference.profiling.loop import WARMUP_TOKENS, Loop
from engine.inference.profiling.sampling import Sampler
from engine.model.tokenizer import Tokenizer
from engine.records.steps import Step


class Controls:
    """Whisper's control tokens. All that follow the end token are such."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        file = tokenizer.file
        names = ("endoftext", "startoftranscript", "translate", "transcribe", "notimestamps")
        try:
            self.end, self.start, translate, transcribe, untimed = (tokenizer.ids[f"<|{n}|>".encode()] for n in names)
        except KeyError:
            raise InputError(f"{file.path} lacks Whisper's tokens. Convert a folder that has tokenizer.json.") from None
        spoken = range(self.start + 1, translate) if file.get(".multilingual", bool, True) else ()
        self.languages = {tokenizer.label(token).strip("<|>"): token for token in spoken}
        self.task = [transcribe, untimed] if self.languages else [untimed]
        self.never, self.not_first = (
            np.intersect1d(file.numbers(key, 0) if file.has(key) else [], range(file.vocabulary_size)).astype(int)  # type: ignore[arg-type]
            for key in (".suppress_tokens", ".begin_suppress_tokens")
        )

    def language(self, code: str | None) -> list[int] | None:
        """Its token, if the model takes one; None if it is to be detected."""
        if code is None:
            return None if self.languages else []
        short = code.lower().replace("_", "-").partition("-")[0]
        if short not in (known := self.languages or ["en"]):
            raise InputError(f"This model knows no language '{code}'. Choose from {', '.join(sorted(known))}.")
        return [self.languages[short]] if self.languages else []

    def choose(self, sampler: Sampler, is_first: bool, logits: Floats) -> int:
        logits[self.never] = -np.inf
        if is_first:
            logits[self.not_first] = -np.inf
        return sampler(logits)


def hear_first_window(backend: Backend, audio: str) -> None:
    listener = cast(Listener, backend)
    listener.spectrogram(next(windows(audio)))
    listener.encode()


class SpeechLoop(Loop):
    def read_prompt(self) -> int:
        load = self.load
        if load.depth or any(prompt is not None for prompt in (load.prompt, load.ids, load.prompt_tokens)):
            raise InputError("Speech takes no prompt and no --depth. Give --audio alone.")
        self.controls = Controls(self.tokenizer)
        self.language = self.controls.language(load.language)
        self.ids = [self.controls.start, *(self.language or ()), *self.controls.task]
        return len(self.ids) + 2

    def set_prompt(self, prompt: str) -> None:
        raise InputError("A speech model takes no prompt. Start it again with another --audio.")

    def hear(self, sound: Iterator[Floats]) -> Iterator[Step]:
        """Nothing, after the last window. Reading the file is part of the phase `mel`."""
        backend = cast(Listener, self.backend)
        traced = self.stepper.is_traced(self.stepper.run, first=True)
        start = perf_counter_ns()
        if (samples := next(sound, None)) is not None:
            step = self.stepper.finish("mel", start, 0, backend.spectrogram(samples, traced=traced), traced=traced)
            step.audio_s = len(samples) / SAMPLE_RATE
            yield step
            start = perf_counter_ns()
            yield self.stepper.finish("encode", start, 0, backend.encode(traced=traced), traced=traced)

    def transcribe(self) -> Iterator[Step]:
        """A decoder that repeats itself ends with the context, or at -n tokens a window."""
        controls = self.controls
        stepper = self.stepper
        sampler = self.sampler()
        sound, language = windows(self.load.audio or ""), self.language
        while first := next(hearing := self.hear(sound), None):
            first.prompt = Path(self.load.audio or "").name.encode(errors="replace").decode()
            yield first
            yield from hearing
            self.backend.restore(self.start)
            start = [controls.start]
            if language is None:
                yield from stepper.prefill(start, "prefill")
                language = [max(controls.languages.values(), key=stepper.logits.item)]
                start = []
            yield from stepper.prefill([*start, *language, *controls.task], "prefill")
            for number in range(self.backend.settings.context - self.backend.position)[: self.load.tokens]:
                step = stepper.decode(partial(controls.choose, sampler, not number))
                step.text = step.text if (step.token or 0) < controls.end else ""
                yield step
                if step.token == controls.end:
                    break

    def warm_up(self, ids: list[int]) -> Iterator[Step]:
        """Speech has no prompt to take `ids` from, so the start of its audio serves."""
        for step in islice(self.transcribe(), 3 + WARMUP_TOKENS):
            step.phase, step.audio_s, step.stage_ns, step.prompt = "warmup", None, None, None
            yield step

    def run(self) -> Iterator[Step]:
        self.stepper.run = next(self.runs)
        for step in self.transcribe():
            yield self.metered(step, closely=step.phase == "encode" or step.token == self.controls.end)
