"""One short file for each model family. Its `forward` writes the pass onto a tape and returns the logits."""

from collections.abc import Callable

from engine.architectures import gemma3, llama
from engine.architectures.network import Network
from engine.errors import InputError
from engine.kernels.arrays import Floats
from engine.kernels.tape import Tape
from engine.model.file import ModelFile

ARCHITECTURES: dict[str, Callable[[Network], Floats]] = {
    "llama": llama.forward,
    "gemma3": gemma3.forward,
}


def record_forward(file: ModelFile, tape: Tape, *, all_logits: bool = False) -> Floats:
    if file.architecture not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise InputError(f"{file.path} has the unsupported architecture '{file.architecture}'. Use one of: {known}.")
    net = Network(file, tape, all_logits=all_logits)
    logits = ARCHITECTURES[file.architecture](net)
    if unused := sorted(file.tensors.keys() - net.used):
        raise InputError(f"{file.path} has the tensor {unused[0]}, which llmtop would leave out. Use another file.")
    return logits
