"""Stores the names that a release promises, so that tests/released can check that later code still has them.

    PYTHONPATH=CHECKOUT python scripts/freeze_release.py tests/data/released

CHECKOUT is a checkout of the release, given by its absolute path. No figure and no wording is stored.
"""

import csv
import inspect
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_type_hints

import click

import llmtop
import llmtop.cli
from scripts.random_models import Spec, write_model

CHECKOUT = Path(llmtop.__file__).parent.parent
TIMEOUT_SECONDS = 300

# The JSON keys and CSV columns of these commands are stored.
OUTPUTS = [
    "profile tiny.gguf -t 1 -n 4 --slowest 2 --assert-throughput 0",
    "diff run.json run.json",
    "bench tiny.gguf -t 1,2 -r 2 -n 2 --prompt-tokens 4",
    "verify tiny.gguf -t 1 --against other.gguf --ids 5,9,200,31",
    "logits tiny.gguf -t 1 --ids 5,9 --top 2",
    "tokenize tiny.gguf -p the",
    "info tiny.gguf",
    "micro matmul tiny.gguf -t 1 -r 1",
    "micro attention -t 1 -r 1 --no-sweeps",
]

# Whether these hold anything depends on the machine and its load. The schemas cover the keys inside them.
UNSTEADY_KEYS = ("findings", "devices", "gpus")


def write_inputs(folder: Path) -> None:
    """Write the random models and the recording that the commands above name."""
    write_model(folder / "tiny.gguf", Spec(kind="Q8_0"))
    write_model(folder / "other.gguf", Spec(kind="Q8_0", seed=1))
    run("profile tiny.gguf -t 1 -n 5 -r 5 --record run.json", folder)


def run(arguments: str, folder: Path) -> str:
    """Run llmtop in a folder, and give what it printed. A failed gate or comparison is a result like any other."""
    command = [sys.executable, "-m", "llmtop", *arguments.split()]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    if not result.stdout:
        raise RuntimeError(f"llmtop {arguments}: {result.stderr}")
    return result.stdout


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
    return {
        "keys": sorted(set(json_keys(json.loads(run(f"{arguments} --format json", folder))))),
        "columns": next(csv.reader(run(f"{arguments} --format csv", folder).splitlines())),
    }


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


def python_names() -> dict[str, Any]:
    """Describe `import llmtop`: each name, with its parameters if it is a function."""
    exported = {name: getattr(llmtop, name) for name in llmtop.__all__}
    return {name: parameters(value) if inspect.isfunction(value) else None for name, value in exported.items()}


def store(path: Path, content: dict[str, Any]) -> None:
    """Write a JSON object with one line for each of its entries."""
    lines = [f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in content.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def freeze(release: Path, folder: Path) -> None:
    """Store the names in the folder `release`. The models and other working files go to `folder`."""
    write_inputs(folder)
    schemas = sorted((CHECKOUT / "docs/schemas").glob("*.json"))
    store(release / "commands.json", commands(llmtop.cli.llmtop))
    store(release / "schemas.json", {path.stem: keys_of_schema(path.read_text()) for path in schemas})
    store(release / "python.json", python_names())
    store(release / "outputs.json", {arguments: output_shape(arguments, folder) for arguments in OUTPUTS})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as working_folder:
        freeze(Path(sys.argv[1]).resolve(), Path(working_folder))
