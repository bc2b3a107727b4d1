"""One short file for each model family. Its `forward` writes the pass onto a tape and returns the logits."""

from collections.abc import Callable

from engine.architectures import (
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral3,
    phi3,
    qwen2,
    qwen3,
    qwen35,
    whisper,
)
from engine.architectures.network import Network
from engine.architectures.refusals import check_nothing_left_out, unsupported
from engine.kernels.arrays import Floats
from engine.kernels.tape import Tape
from engine.model.file import ModelFile

ARCHITECTURES: dict[str, Callable[[Network], Floats]] = {
    "llama": llama.forward,
    "mistral3": mistral3.forward,
    "qwen2": qwen2.forward,
    "qwen3": qwen3.forward,
    "qwen3moe": qwen3.forward,
    "qwen35": qwen35.forward,
    "qwen35moe": qwen35.forward,
    "gemma3": gemma3.forward,
    "gemma4": gemma4.forward,
    "phi3": phi3.forward,
    "granite": granite.forward,
    "lfm2": lfm2.forward,
    "gpt-oss": gpt_oss.forward,
    "whisper": whisper.forward,
}


def record_forward(file: ModelFile, tape: Tape, *, all_logits: bool = False) -> Floats:
    if file.architecture not in ARCHITECTURES:
        raise unsupported(file, f"the architecture '{file.architecture}'")
    net = Network(file, tape, all_logits=all_logits)
    logits = ARCHITECTURES[file.architecture](net)
    check_nothing_left_out(file, net.used)
    return logits
