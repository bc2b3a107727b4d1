"""Runs all that needs real hardware, and prints a page to paste into an issue.

    python -m scripts.check_gpu LLAMA_SERVER

It takes under eight minutes on an idle machine, needs no network, and writes its own random models.
"""

import argparse
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from llmtop.engine import __version__
from llmtop.engine.machine.facts import this_machine
from scripts.check_gpu import checks, shares
from scripts.check_gpu.rig import Rig, Row

CHECKS: dict[str, Callable[[Rig], Iterator[Row]]] = {
    "answers": checks.answers_and_cost,
    "shares": shares.against_the_logger,
    "validation": checks.validation_layers,
    "sensors": checks.sensors,
    "offload": checks.partial_offload,
    "tune": checks.tune_layers,
    "scaling": checks.scaling,
}
OUTCOMES = {True: "ok", False: "**FAILED**", None: ""}


def output_of(server: Path, flag: str) -> str:
    return subprocess.run([server, flag], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def rows_of(name: str, rig: Rig) -> Iterator[Row]:
    """A check that breaks is a result too, and the others still run."""
    try:
        yield from CHECKS[name](rig)
    except (Exception, SystemExit) as error:
        yield Row(name, " ".join(f"{type(error).__name__}: {error}".split())[-300:], is_met=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("server", type=Path, help="a llama-server that was built for your GPU")
    parser.add_argument("--only", nargs="+", choices=list(CHECKS), default=list(CHECKS))
    options = parser.parse_args()
    if not options.server.is_file():
        raise SystemExit(f"There is no file {options.server}. Give the path of a llama-server.")
    devices = re.findall(r"(?m)^ +(\w+\d): (.+?) \(\d+ MiB", output_of(options.server, "--list-devices"))
    if not devices:
        raise SystemExit("This llama-server lists no GPU. Give one that was built for yours.")
    machine = this_machine()
    version = re.search(r"version: .*", output_of(options.server, "--version"))
    print(
        f"llmtop {__version__}, llama-server {version[0] if version else '?'}, {machine.system}, {machine.processor}\n"
    )
    print("\n".join(f"- {name}: {description}" for name, description in devices))
    print("\n| check | result | |\n|---|---|---|", flush=True)
    began_at = time.monotonic()
    has_failed = False
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(options.server, Path(folder), *devices[0])
        for name in options.only:
            for row in rows_of(name, rig):
                result = row.result.replace(folder, "…").replace(str(Path.home()), "~").replace("|", "/")
                print(f"| {row.check} | {result} | {OUTCOMES[row.is_met]} |", flush=True)
                has_failed |= row.is_met is False
    print(f"\nThis took {time.monotonic() - began_at:.0f} s.")
    return has_failed


if __name__ == "__main__":
    raise SystemExit(main())
