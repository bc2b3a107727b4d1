"""The numpy engine with an audio encoder before its decoder."""

from functools import cached_property

from engine.inference.architectures import whisper
from engine.inference.architectures.network import Network
from engine.inference.backends.numpy_backend import NumpyBackend
from engine.inference.kernels.arrays import Floats, aligned
from engine.inference.kernels.mel import FRAMES, WINDOW_SAMPLES
from engine.inference.kernels.tape import Tape


class SpeechBackend(NumpyBackend):
    mel: Floats | None = None

    @cached_property
    def samples(self) -> Floats:
        return aligned((WINDOW_SAMPLES,))

    def record_front(self) -> list[Tape]:
        mel, encoder = self.new_tape(FRAMES), self.new_tape(FRAMES)
        mel.always_full = encoder.always_full = True
        earlier = self.mel
        self.mel = whisper.spectrogram(Network(self.file, mel), self.samples)
        if earlier is not None:  # the threads may change between the two phases
            self.mel[:] = earlier
        whisper.encode(Network(self.file, encoder), self.mel)
        return [mel, encoder]

    def spectrogram(self, samples: Floats, *, traced: bool = False) -> int:
        self.samples[: len(samples)] = samples
        self.samples[len(samples) :] = 0
        self.program(self.front[0]).run(0, FRAMES, timed=traced)
        return FRAMES

    def encode(self, *, traced: bool = False) -> int:
        self.program(self.front[1]).run(0, FRAMES, timed=traced)
        return whisper.POSITIONS
