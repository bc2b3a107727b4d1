"""Holds llmtop's Whisper against `transformers`, and times it against that and CTranslate2 in interleaved runs.

`python -m scripts.check_whisper openai/whisper-tiny` needs espeak-ng, torch, transformers and ctranslate2.
"""

import importlib
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import soundfile
import soxr

from llmtop.engine.bench.text import SAMPLE_TEXT
from llmtop.engine.common.progress import silent
from llmtop.engine.inference.profiling.loop import Loop
from llmtop.engine.inference.profiling.opening import open_loop
from llmtop.engine.inference.profiling.speech import hear_first_window
from llmtop.requests import make_run_spec

THREADS = 2
SPEECH = SAMPLE_TEXT.partition("\n")[0]
WHISPER_RATE = 16000  # samples a second
SETTLE_SECONDS = 0.3  # for the last side's threads to stop spinning
# Each file's sample rate and number of channels.
VARIANTS = {
    "16k.wav": (16000, 1),
    "8k.wav": (8000, 1),
    "44k.wav": (44100, 1),
    "stereo.wav": (44100, 2),
    "22k.flac": (22050, 1),
}
torch, transformers, ctranslate2 = map(importlib.import_module, ("torch", "transformers", "ctranslate2"))


def speak(folder: Path) -> list[Path]:
    """Have espeak-ng say `SPEECH`, and give its file in each of `VARIANTS`."""
    subprocess.run(["espeak-ng", "-s", "150", "-w", folder / "spoken.wav", SPEECH], check=True)
    sound, rate = soundfile.read(folder / "spoken.wav")
    for name, (new_rate, channels) in VARIANTS.items():
        mono = 0.9 * soxr.resample(sound, rate, new_rate)  # a little softer, since resampling may overshoot
        soundfile.write(folder / name, np.tile(mono[:, None], channels), new_rate)
    return [folder / name for name in VARIANTS]


class References:
    """One Whisper model in `transformers`, and as int8 in CTranslate2."""

    def __init__(self, name: str, folder: Path) -> None:
        torch.set_num_threads(THREADS)
        self.processor = transformers.WhisperProcessor.from_pretrained(name)
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
        ctranslate2.converters.TransformersConverter(name).convert(str(folder / "ct2"), quantization="int8")
        self.int8 = ctranslate2.models.Whisper(str(folder / "ct2"), compute_type="int8", intra_threads=THREADS)
        self.start = self.processor.tokenizer.convert_tokens_to_ids(
            ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
        )

    def mel(self, path: Path) -> Any:
        sound, rate = soundfile.read(path, dtype="float32", always_2d=True)
        mono = sound.mean(1)
        if rate != WHISPER_RATE:
            mono = soxr.resample(mono, rate, WHISPER_RATE)
        return self.processor(mono, sampling_rate=WHISPER_RATE, return_tensors="pt").input_features

    def ids(self, path: Path, language: str | None = None) -> list[int]:
        return list(self.model.generate(self.mel(path), language=language, do_sample=False, num_beams=1)[0].tolist())

    def text(self, path: Path, language: str | None = None) -> str:
        return str(self.processor.decode(self.ids(path, language), skip_special_tokens=True))

    def int8_text(self, path: Path) -> str:
        mel = ctranslate2.StorageView.from_array(np.ascontiguousarray(self.mel(path).numpy()))
        return str(self.processor.decode(self.int8.generate(mel, [self.start], beam_size=1)[0].sequences_ids[0]))


def our_loop(model: str, path: Path, **options: Any) -> Loop:
    return open_loop(make_run_spec(model, {"audio": path, "threads": THREADS} | options), silent)


def transcript(loop: Loop) -> str:
    return "".join(step.text for step in loop.run())


def compare(model: str, theirs: References, paths: list[Path]) -> None:
    """Print how far the mel spectrogram and the logits are from the reference's, and which transcripts differ."""
    ids = (theirs.start + theirs.ids(paths[0]))[:128]
    mel = theirs.mel(paths[0])
    expected = theirs.model(mel, decoder_input_ids=torch.tensor([ids])).logits[0].detach().numpy()
    for cache_type in ("f32", "f16"):
        backend: Any = our_loop(model, paths[0], cache_type=cache_type).backend
        hear_first_window(backend, str(paths[0]))
        mel_gap = np.abs(backend.mel[1:-1] - mel[0].numpy().T).max()
        gap = np.abs(backend.all_logits(ids) - expected).max()
        print(f"{cache_type} cache: largest difference {mel_gap:.1e} in the mel, {gap:.1e} in the logits")
    for path in paths:
        is_same = transcript(our_loop(model, path)).strip() == theirs.text(path).strip()
        print(path.name, "the same" if is_same else "DIFFERS")


def race(sides: dict[str, Callable[[], str]], runs: int) -> None:
    """Time each side's transcription in interleaved runs, and print its speed against that of `transformers`."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    words = {name: len(run().split()) for name, run in sides.items()}
    for _ in range(runs):
        for name in random.sample(list(sides), len(sides)):
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            sides[name]()
            seconds[name].append(time.perf_counter() - start)
    for name, samples in seconds.items():
        mean = statistics.fmean(samples)
        speedup = statistics.fmean(seconds["transformers"]) / mean
        print(f"{name}: {mean:.3f} ± {statistics.stdev(samples):.3f} s, {speedup:.2f}×, {words[name]} words")


@click.command(help=__doc__)
@click.argument("model")
@click.option("--runs", default=9)
def main(model: str, runs: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        paths = speak(Path(scratch))
        theirs = References(model, Path(scratch))
        print(f"{soundfile.info(paths[0]).duration:.1f} s of speech")
        compare(model, theirs, paths)
        ours = {name: partial(transcript, our_loop(name, paths[0], language="en")) for name in (model, f"{model}:Q8_0")}
        others = {
            "transformers": partial(theirs.text, paths[0], "en"),
            "CTranslate2 int8": partial(theirs.int8_text, paths[0]),
        }
        race({**ours, **others}, runs)


if __name__ == "__main__":
    main()
