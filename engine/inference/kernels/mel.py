"""Whisper's log-mel spectrogram. It is a few percent of a window's work, so it stays in numpy."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from engine.inference.kernels.arrays import Floats
from engine.inference.kernels.tape import Tape
from engine.records.stages import Amount, Cost

SAMPLE_RATE, WINDOW_SAMPLES = 16_000, 480_000
FRAME, HOP = 400, 160  # samples
FRAMES = WINDOW_SAMPLES // HOP
DYNAMIC_RANGE = 8  # powers of ten below the loudest bin


def mel_filters(bins: int) -> Floats:
    """[frequency][bin]: triangles of equal area on Slaney's scale, which is linear up to 1 kHz, at 15 mel."""
    growth = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(SAMPLE_RATE / 2000) / growth, bins + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * growth))
    hertz = np.fft.rfftfreq(FRAME, 1 / SAMPLE_RATE)
    triangles = [
        np.interp(hertz, three, [0, 2 / (three[2] - three[0]), 0]) for three in sliding_window_view(corners, 3)
    ]
    return np.stack(triangles, 1).astype(np.float32)


def log_mel(tape: Tape, samples: Floats, out: Floats) -> None:
    """`out` is [frame][bin]."""
    filters = mel_filters(out.shape[1])
    taper = np.hanning(FRAME + 1)[:-1].astype(np.float32)

    def reference(_position: int, _tokens: int) -> None:
        frames = sliding_window_view(np.pad(samples, FRAME // 2, "reflect"), FRAME)[::HOP]
        spectrum = np.fft.rfft(frames[:FRAMES] * taper)
        levels = np.log10(np.maximum((spectrum.real**2 + spectrum.imag**2) @ filters, 1e-10))
        out[:] = np.maximum(levels, levels.max() - DYNAMIC_RANGE) / 4 + 1

    flops = round(2.5 * FRAME * math.log2(FRAME)) + 2 * filters.size
    tape.add("mel", out, reference, [], Cost(Amount(samples.nbytes + out.nbytes), Amount(per_token=flops)))
