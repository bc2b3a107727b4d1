"""The numpy engine with an audio encoder before its decoder."""

from functools import cached_property

from llmtop.engine.inference.architectures import whisper
from llmtop.engine.inference.architectures.network import Network
from llmtop.engine.inference.backends.numpy_backend import NumpyBackend
from llmtop.engine.kernels.arrays import Floats, aligned
from llmtop.engine.kernels.mel import FRAMES, WINDOW_SAMPLES
from llmtop.engine.kernels.tape import Tape


class SpeechBackend(NumpyBackend):
    """The `AudioBackend` for Whisper. Its two encoder tapes make the spectrogram and encode it."""

    mel: Floats | None = None

    @cached_property
    def samples(self) -> Floats:
        return aligned((WINDOW_SAMPLES,))

    def record_encoder(self) -> list[Tape]:
        mel_tape = self.new_tape(FRAMES)
        encoder_tape = self.new_tape(FRAMES)
        mel_tape.always_full = True
        encoder_tape.always_full = True
        earlier = self.mel
        self.mel = whisper.spectrogram(Network(self.file, mel_tape), self.samples)
        if earlier is not None:  # the threads may change between the two phases
            self.mel[:] = earlier
        whisper.encode(Network(self.file, encoder_tape), self.mel)
        return [mel_tape, encoder_tape]

    def spectrogram(self, samples: Floats, *, traced: bool = False) -> int:
        self.samples[: len(samples)] = samples
        self.samples[len(samples) :] = 0
        mel_tape, _ = self.encoder_tapes
        self.program(mel_tape).run(0, FRAMES, timed=traced)
        return FRAMES

    def encode(self, *, traced: bool = False) -> int:
        _, encoder_tape = self.encoder_tapes
        self.program(encoder_tape).run(0, FRAMES, timed=traced)
        return whisper.POSITIONS
