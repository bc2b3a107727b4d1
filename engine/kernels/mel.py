"""Whisper's log-mel spectrogram. It is a few percent of a window's work, so it stays in numpy."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.tape import Tape
from llmtop.engine.records.stages import Amount, Cost

SAMPLE_RATE = 16_000
WINDOW_SAMPLES = 30 * SAMPLE_RATE
FRAME = 400  # samples
HOP = 160  # samples from one frame to the next
FRAMES = WINDOW_SAMPLES // HOP
DYNAMIC_RANGE = 8  # powers of ten below the loudest bin
# Slaney's mel scale is linear up to a knee, and logarithmic above it.
KNEE_HERTZ = 1000
KNEE_MEL = 15
LOG_HERTZ_PER_MEL = math.log(6.4) / 27


def mel_filters(bins: int) -> Floats:
    """Make the filter bank as [frequency][bin]. Its filters are triangles of equal area on the mel scale."""
    highest_mel = KNEE_MEL + math.log(SAMPLE_RATE / 2 / KNEE_HERTZ) / LOG_HERTZ_PER_MEL
    mels = np.linspace(0, highest_mel, bins + 2)
    above_knee = KNEE_HERTZ * np.exp((mels - KNEE_MEL) * LOG_HERTZ_PER_MEL)
    corners = np.where(mels < KNEE_MEL, mels * KNEE_HERTZ / KNEE_MEL, above_knee)
    hertz = np.fft.rfftfreq(FRAME, 1 / SAMPLE_RATE)
    triangles = [
        np.interp(hertz, [low, peak, high], [0, 2 / (high - low), 0])
        for low, peak, high in sliding_window_view(corners, 3)
    ]
    return np.stack(triangles, 1).astype(np.float32)


def log_mel(tape: Tape, samples: Floats, out: Floats) -> None:
    """Write the spectrogram of a window's samples to `out`, which is [frame][bin]."""
    filters = mel_filters(out.shape[1])
    taper = np.hanning(FRAME + 1)[:-1].astype(np.float32)

    def reference(_position: int, _tokens: int) -> None:
        frames = sliding_window_view(np.pad(samples, FRAME // 2, "reflect"), FRAME)[::HOP]
        spectrum = np.fft.rfft(frames[:FRAMES] * taper)
        levels = np.log10(np.maximum((spectrum.real**2 + spectrum.imag**2) @ filters, 1e-10))
        out[:] = np.maximum(levels, levels.max() - DYNAMIC_RANGE) / 4 + 1

    flops = round(2.5 * FRAME * math.log2(FRAME)) + 2 * filters.size
    tape.add("mel", out, reference, [], Cost(Amount(samples.nbytes + out.nbytes), Amount(per_token=flops)))
