"""Stores what a release offers, so that tests/released can check that later code still offers it.

    PYTHONPATH=CHECKOUT python scripts/freeze_release.py tests/data/released/NAME

CHECKOUT is a checkout of the release, given by its absolute path. Everything that is stored comes from that code.
A recording that is already in the folder is kept.
"""

import csv
import importlib
import inspect
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args, get_type_hints

import click
import numpy as np
import pexpect  # type: ignore[import-untyped]
import soundfile

import llmtop
import llmtop.cli
from scripts.random_models import Spec, write_model

CHECKOUT = Path(llmtop.__file__).parent.parent
LLMTOP = [sys.executable, "-m", "llmtop"]
TIMEOUT_SECONDS = 300
SAMPLE_RATE = 16000
TOKENS_BEFORE_THE_CHANGE = 6

# The arguments of `profile` that make each recording. The one with a change of threads needs the dashboard.
RECORDINGS = {
    "numpy": "tiny.gguf -t 1 -n 5 -r 5 --top 2 --prompt-tokens 8 --depth 4",
    "experts": "experts.gguf -t 1 -n 6 -r 2 --top 2 --prompt-tokens 8 --delay ffn_norm=0.2",
    "speech": "whisper -t 1 -n 5 -r 2 --top 2 --audio tone.wav",
    "llamacpp": "tiny.gguf -t 1 -n 10 -r 2 --top 2 --prompt-tokens 8 --engine llama.cpp --trace-every 3",
}

# The JSON keys and CSV columns of these commands are stored. Most of their figures differ from run to run.
OUTPUTS = [
    "diff numpy.json threads.json",
    "profile tiny.gguf -t 1 -n 4 --slowest 2 --assert-throughput 0",
    "bench tiny.gguf -t 1,2 -r 2 -n 2 --prompt-tokens 4",
    "verify tiny.gguf -t 1 --against other.gguf --ids 5,9,200,31",
    "logits tiny.gguf -t 1 --ids 5,9 --top 2",
    "tokenize tiny.gguf -p the",
    "info tiny.gguf",
    "micro matmul tiny.gguf -t 1 -r 1",
    "micro attention -t 1 -r 1 --no-sweeps",
]

# Whether these hold anything depends on the machine and its load. The schemas cover the keys inside them.
UNSTEADY_KEYS = ("findings", "surroundings")


def write_inputs(folder: Path) -> None:
    """Write the random models and the sound that the commands above name."""
    write_model(folder / "tiny.gguf", Spec(kind="Q8_0"))
    write_model(folder / "other.gguf", Spec(kind="Q8_0", seed=1))
    write_model(folder / "experts.gguf", Spec("qwen3moe", experts=8, used=3, kind="Q8_0"))
    (folder / "whisper").mkdir()
    importlib.import_module("tests.whisper").write_whisper(folder / "whisper")
    seconds = np.arange(SAMPLE_RATE) / SAMPLE_RATE
    soundfile.write(folder / "tone.wav", 0.3 * np.sin(2 * np.pi * 440 * seconds), SAMPLE_RATE)


def run(arguments: str, folder: Path) -> subprocess.CompletedProcess[str]:
    """Run llmtop in a folder. A failed gate or comparison, which exits with 1, is a result like any other."""
    command = [*LLMTOP, *arguments.split()]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    if result.returncode > 1 or not result.stdout:
        raise RuntimeError(f"llmtop {arguments}: {result.stderr}")
    return result


def commands(command: click.Command, name: str = "llmtop") -> dict[str, Any]:
    """Describe a command and those below it: its arguments, and each spelling of each flag."""
    arguments = []
    flags = {}
    for parameter in command.params:
        if not isinstance(parameter, click.Option):
            arguments.append({"required": parameter.required, "many": parameter.nargs == -1})
            continue
        item_type = getattr(parameter.type, "kind", parameter.type)  # a list such as `-t 1,2` wraps its items' type
        for spelling in (*parameter.opts, *parameter.secondary_opts):
            flags[spelling] = {
                "same_as": parameter.opts[0],
                "takes_value": not parameter.is_flag,
                "takes_list": item_type is not parameter.type,
                "repeats": parameter.multiple,
                "choices": list(getattr(item_type, "choices", ())),
            }
    found = {name: {"arguments": arguments, "flags": flags}}
    for child_name, child in getattr(command, "commands", {}).items():
        found |= commands(child, f"{name} {child_name}")
    return found


def json_keys(value: Any, path: str = "") -> Iterator[str]:
    """Yield the path of every key as jq writes it, such as `.results[].threads`. A `*` stands for a number."""
    if isinstance(value, list):
        for item in value:
            yield from json_keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.*" if key.isdigit() else f"{path}.{key}"
            yield inner
            if key not in UNSTEADY_KEYS:
                yield from json_keys(item, inner)


def schema_keys(node: dict[str, Any], definitions: dict[str, Any], path: str = "") -> Iterator[str]:
    """Yield the path of every key that a JSON Schema describes. A `*` stands for any key of a mapping."""
    if "$ref" in node:
        node = definitions[node["$ref"].removeprefix("#/$defs/")]
    for alternative in node.get("anyOf", ()):
        yield from schema_keys(alternative, definitions, path)
    for key, child in node.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from schema_keys(child, definitions, f"{path}.{key}")
    for keyword, suffix in (("items", "[]"), ("additionalProperties", ".*")):
        if isinstance(node.get(keyword), dict):
            yield from schema_keys(node[keyword], definitions, path + suffix)


def keys_of_schema(text: str) -> list[str]:
    """List the keys of one file of docs/schemas."""
    schema = json.loads(text)
    return sorted(set(schema_keys(schema, schema["$defs"])))


def output_shape(arguments: str, folder: Path) -> dict[str, Any]:
    """Run a command once for JSON and once for CSV, and describe what it printed."""
    as_json = run(f"{arguments} --format json", folder)
    as_csv = run(f"{arguments} --format csv", folder)
    return {
        "exit_code": as_json.returncode,
        "keys": sorted(set(json_keys(json.loads(as_json.stdout)))),
        "columns": next(csv.reader(as_csv.stdout.splitlines())),
    }


def attributes(value: Any, path: str) -> Iterator[str]:
    """Yield the path of every public attribute that can be reached from one of llmtop's objects."""
    if type(value).__module__.startswith(("engine.", "llmtop.")):
        for name in dir(value):
            if not name.startswith("_"):
                yield f"{path}.{name}"
                yield from attributes(getattr(value, name), f"{path}.{name}")
    elif isinstance(value, dict):
        yield from attributes(list(value.values()), path)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from attributes(item, f"{path}[]")


def parameters(function: Any) -> dict[str, list[str]]:
    """List a function's parameters. `**options: Unpack[Options]` stands for the keys of `Options`."""
    positional = []
    keywords: list[str] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            (options,) = get_args(get_type_hints(function)[name])
            keywords += get_type_hints(options)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            keywords.append(name)
        else:
            positional.append(name)
    return {"positional": positional, "keywords": keywords}


def python_names(recordings: Path) -> dict[str, Any]:
    """Describe `import llmtop`, and the objects that it returns for the recordings in a folder."""
    exported = {name: getattr(llmtop, name) for name in llmtop.__all__}
    found: set[str] = set()
    for path in recordings.glob("*.json"):
        found.update(attributes(llmtop.load(path), "load()"))
        found.update(attributes(llmtop.profile(path, slowest=2, assertions={"p99": 1}), "profile()"))
        found.update(attributes(llmtop.diff(recordings / "numpy.json", path), "diff()"))
    return {
        "names": sorted(exported),
        "functions": {name: parameters(value) for name, value in exported.items() if inspect.isfunction(value)},
        "attributes": sorted(found),
    }


def record_a_change_of_threads(folder: Path) -> None:
    """Record a run on one thread in the dashboard, press the key for one more thread, and run a new prompt."""
    recording = folder / "threads.json"

    def wait_for_tokens(count: int) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not recording.exists() or recording.read_text().count('"phase":"decode"') < count:
            if time.monotonic() > deadline:
                raise TimeoutError(f"The dashboard did not decode {count} tokens.")
            read_the_screen()

    def read_the_screen() -> None:
        with suppress(pexpect.TIMEOUT):
            dashboard.expect("this text never appears", timeout=1)

    arguments = f"-m llmtop tiny.gguf -t 1 -n {TOKENS_BEFORE_THE_CHANGE} --top 2 -p the --record {recording.name}"
    environment = os.environ | {"TERM": "xterm-256color"}
    with pexpect.spawn(sys.executable, arguments.split(), cwd=folder, env=environment) as dashboard:
        dashboard.expect("tok/s", timeout=TIMEOUT_SECONDS)
        wait_for_tokens(TOKENS_BEFORE_THE_CHANGE)
        for keys in ("T", "p", "a thing", "\r"):
            dashboard.send(keys)
            read_the_screen()
        wait_for_tokens(2 * TOKENS_BEFORE_THE_CHANGE)
        dashboard.send("q")
        dashboard.expect(pexpect.EOF)


def store_recording(name: str, target: Path, folder: Path) -> None:
    """Make a recording in the working folder, and store it without the folder of its model."""
    if name == "threads":
        record_a_change_of_threads(folder)
    else:
        run(f"profile {RECORDINGS[name]} --record {name}.json", folder)
    text = (folder / f"{name}.json").read_text()
    model = Path(json.loads(text)["header"]["model"]["path"])
    target.write_text(text.replace(str(model), model.name))


def store(path: Path, content: dict[str, Any]) -> None:
    """Write a JSON object with one line for each of its entries."""
    lines = [f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in content.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def store_results(name: str, release: Path) -> None:
    """Store what the release reports on one recording, under the arguments that print it."""
    commands = [f"profile {name}.json --slowest 2 --assert-p99 1"]
    if name != "numpy":
        commands.append(f"diff numpy.json {name}.json")
    results = {each: json.loads(run(f"{each} --format json", release / "recordings").stdout) for each in commands}
    store(release / "results" / f"{name}.json", results)


def freeze(release: Path, folder: Path) -> None:
    """Fill the folder of a release. The models and other working files go to `folder`."""
    recordings = release / "recordings"
    recordings.mkdir(parents=True, exist_ok=True)
    (release / "results").mkdir(exist_ok=True)
    write_inputs(folder)
    for name in (*RECORDINGS, "threads"):
        if not (recordings / f"{name}.json").exists():
            store_recording(name, recordings / f"{name}.json", folder)
        store_results(name, release)

    schemas = sorted((CHECKOUT / "docs/schemas").glob("*.json"))
    trace = json.loads(run("profile numpy.json --format trace", recordings).stdout)
    store(release / "commands.json", commands(llmtop.cli.llmtop))
    store(release / "schemas.json", {path.stem: keys_of_schema(path.read_text()) for path in schemas})
    store(release / "python.json", python_names(recordings))
    store(release / "trace.json", {"keys": sorted(set(json_keys(trace)))})
    store(release / "recording-arguments.json", RECORDINGS)
    shutil.copytree(recordings, folder, dirs_exist_ok=True)
    store(release / "outputs.json", {arguments: output_shape(arguments, folder) for arguments in OUTPUTS})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as working_folder:
        freeze(Path(sys.argv[1]).resolve(), Path(working_folder))
