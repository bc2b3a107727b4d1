"""Reads sound as mono at 16 kHz, a window at a time, in bounded memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr

from llmtop.engine.common.errors import InputError
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.mel import SAMPLE_RATE, WINDOW_SAMPLES

BLOCK_SAMPLES = 1 << 17  # over all channels
LOWEST_RATE = 1000
HIGHEST_RATE = 768_000
LARGEST_SAMPLE = 1e9  # Sound lies between -1 and 1. NaN and infinity both fail a comparison with this.
PAUSE_SAMPLES = SAMPLE_RATE // 10
PAUSES_SEARCHED = 50


def blocks(path: Path) -> Iterator[Floats]:
    """Yield a file's sound in short blocks, mixed to mono and resampled."""
    try:
        if not path.is_file() or not path.stat().st_size:
            raise InputError(f"The audio file {path} is {'empty' if path.is_file() else 'missing'}. Check the path.")
        with path.open("rb") as raw, soundfile.SoundFile(raw.fileno(), closefd=False) as file:
            if not LOWEST_RATE <= file.samplerate <= HIGHEST_RATE:
                raise InputError(f"{path} has {file.samplerate:,} samples a second. Resample it to 16 kHz.")
            resampler = soxr.ResampleStream(file.samplerate, SAMPLE_RATE, 1)
            is_last = False
            while not is_last:
                mono = file.read(BLOCK_SAMPLES // file.channels, "float32", always_2d=True).mean(1)
                if not (np.abs(mono) < LARGEST_SAMPLE).all():
                    raise InputError(f"{path} holds samples that are not finite. Export it again.")
                is_last = not len(mono)
                yield mono if file.samplerate == SAMPLE_RATE else resampler.resample_chunk(mono, is_last)
    except soundfile.LibsndfileError as error:
        cause = error.error_string.removeprefix("Error : ").rstrip(".").lower()
        raise InputError(f"Cannot read {path} as audio: {cause}. Convert it to WAV, FLAC, MP3 or Ogg.") from None
    except OSError as error:
        raise InputError(f"Cannot open {path}: {error.strerror}. Check the path and its permissions.") from None


def quiet_end(samples: Floats) -> int:
    """Choose where a window ends, so that no word is cut in two.

    That is the middle of the quietest tenth of a second in the window's last five seconds.
    """
    start = WINDOW_SAMPLES - PAUSES_SEARCHED * PAUSE_SAMPLES
    loudness = np.square(samples[start:WINDOW_SAMPLES]).reshape(PAUSES_SEARCHED, -1).sum(1)
    pauses_from_end = int(loudness[::-1].argmin())  # Of equally quiet pauses, the latest wins.
    return WINDOW_SAMPLES - pauses_from_end * PAUSE_SAMPLES - PAUSE_SAMPLES // 2


def windows(name: str) -> Iterator[Floats]:
    """Yield the sound of the file `name`, in windows of at most 30 s."""
    path = Path(name).expanduser()
    pending = np.zeros(0, np.float32)
    for block in blocks(path):
        pending = np.concatenate([pending, block])
        while len(pending) > WINDOW_SAMPLES:
            window, pending = np.split(pending, [quiet_end(pending)])
            yield window
    if not len(pending):
        raise InputError(f"{path} is empty: it holds no sound. Give another file.")
    yield pending
