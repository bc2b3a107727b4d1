"""Holds `info --like` against a llama-server's own timings: python -m scripts.judge_predictions LLAMA_SERVER FOLDER

Each of some random models is recorded under `llmtop run`, and predicts the others. The references come from bare
servers, in the same interleaved rounds. The models (2 GB) are kept in FOLDER. Run it on an idle machine.
"""

import random
import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack
from itertools import permutations
from pathlib import Path

import llmtop
from llmtop.engine.analysis.prediction import Predictor
from llmtop.engine.model.file import ModelFile
from scripts.check_gpu.rig import Served
from scripts.random_models import Spec, quantize, write_model

SMALL = Spec("llama", 10, 1280, 20, 5, 64, 3584, 49152, tied=True, kind="F16")
WIDE = Spec("qwen3", 5, 2560, 20, 4, 128, 7168, 32000, kind="F16")
EXPERTS = Spec("qwen3moe", 6, 1024, 16, 4, 64, 512, 32000, experts=48, used=6, kind="F16")
MODELS = {
    "small-Q4_K_M": SMALL,
    "small-Q4_0": SMALL,
    "wide-Q4_K_M": WIDE,
    "wide-Q8_0": WIDE,
    "experts-Q4_K_M": EXPERTS,
}
PROMPT_TOKENS = 512
TOKENS = 48
ROUNDS = 5
TOLERANCE = 0.2


def model_file(folder: Path, name: str) -> Path:
    path = folder / f"{name}.gguf"
    if not path.exists():
        source = write_model(folder / "unquantized.gguf", MODELS[name])
        quantize(source, path, name.partition("-")[2])
        source.unlink()
    return path


def measure(server: str, paths: dict[str, Path]) -> tuple[dict[str, llmtop.Recording], dict[tuple[str, str], float]]:
    """Give each model's recording, and its median speed in each phase."""
    speeds = defaultdict(list)
    with ExitStack() as stack:
        sides = {
            (name, is_probed): stack.enter_context(
                Served([server, "-m", path, "-c", 1024, "-np", 1], TOKENS, is_probed=is_probed)
            )
            for name, path in paths.items()
            for is_probed in (False, True)
        }
        for _ in range(ROUNDS):
            for name, is_probed in random.sample(list(sides), len(sides)):
                timings = sides[name, is_probed].complete(prompt=list(range(300, 300 + PROMPT_TOKENS)))["timings"]
                if not is_probed:
                    speeds[name, "decode"].append(timings["predicted_per_second"])
                    speeds[name, "prefill"].append(timings["prompt_per_second"])
        recordings = {name: sides[name, True].finish()[0] for name in paths}
    return recordings, {key: statistics.median(values) for key, values in speeds.items()}


def judge(
    paths: dict[str, Path], recordings: dict[str, llmtop.Recording], speeds: dict[tuple[str, str], float]
) -> None:
    outcomes = defaultdict(list)
    for like, name in permutations(paths, 2):
        start, deeper = (
            Predictor(recordings[like]).predict(ModelFile(paths[name]), [PROMPT_TOKENS + TOKENS // 2]).depths
        )
        line = f"{like} → {name}:"
        for phase, predicted in (("decode", deeper.decode), ("prefill", start.prefill)):
            assert predicted is not None
            measured = speeds[name, phase]
            outcomes[f"{phase} within 20%"].append(abs(predicted.tok_s / measured - 1) <= TOLERANCE)
            outcomes[f"{phase} within its range"].append(predicted.low <= measured <= predicted.high)
            line += f" {phase} {predicted.tok_s:.0f} for {measured:.0f} ({predicted.tok_s / measured - 1:+.0%})"
        print(line)
    for target, met in outcomes.items():
        print(f"{target}: {sum(met)} of {len(met)}")


def main(server: str, folder: str) -> None:
    Path(folder).mkdir(exist_ok=True)
    paths = {name: model_file(Path(folder), name) for name in MODELS}
    judge(paths, *measure(server, paths))


if __name__ == "__main__":
    main(*sys.argv[1:])
