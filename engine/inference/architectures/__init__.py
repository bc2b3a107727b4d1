"""One short file for each model family. Its `forward` writes the pass onto a tape and returns the logits."""

import pkgutil
from collections.abc import Callable

from llmtop.engine.inference.architectures.network import Network
from llmtop.engine.inference.architectures.refusals import check_nothing_left_out, unsupported
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.matmul import UnsupportedWeightTypeError
from llmtop.engine.kernels.tape import Tape
from llmtop.engine.model.file import ModelFile

# The name in a file's `general.architecture`, and the module here that runs it.
ARCHITECTURES = {
    "llama": "llama",
    "mistral3": "mistral3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3",
    "qwen35": "qwen35",
    "qwen35moe": "qwen35",
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "phi3": "phi3",
    "granite": "granite",
    "lfm2": "lfm2",
    "gpt-oss": "gpt_oss",
    "whisper": "whisper",
}


def record_forward(file: ModelFile, tape: Tape, *, all_logits: bool = False) -> Floats:
    """Write the file's forward pass onto a tape, and give the array that will hold its logits.

    A file is refused if the pass leaves out one of its tensors, or a key that changes the arithmetic.
    """
    if file.architecture not in ARCHITECTURES:
        raise unsupported(file, f"the architecture '{file.architecture}'")
    net = Network(file, tape, all_logits=all_logits)
    forward: Callable[[Network], Floats] = pkgutil.resolve_name(
        f"{__name__}.{ARCHITECTURES[file.architecture]}:forward"
    )
    try:
        logits = forward(net)
    except UnsupportedWeightTypeError as error:
        raise unsupported(file, error.what) from None
    check_nothing_left_out(file, net.used)
    return logits
