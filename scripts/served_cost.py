"""What the scripts that measure llmtop's cost to a llama-server have in common."""

import math
import os
import pty
import statistics
import subprocess
import termios

import httpx

TERMINAL_SIZE = (48, 160)  # rows and columns
READ_BYTES = 1 << 16
TIMEOUT_SECONDS = 600


def start_in_terminal(command: list[str]) -> tuple[subprocess.Popen[bytes], int]:
    """Start a command on a pseudo-terminal. Give its process, and the descriptor from which its output must be read."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, TERMINAL_SIZE)
    environment = os.environ | {"TERM": "xterm-256color"}
    return subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment), screen


def decode_speed(url: str, tokens: int) -> float:
    """Have a llama-server generate so many tokens, and give its own figure in tok/s."""
    body = {"prompt": "Once upon a time", "n_predict": tokens, "temperature": 0, "ignore_eos": True}
    answer = httpx.post(f"{url}/completion", json=body, timeout=TIMEOUT_SECONDS, trust_env=False).json()
    return float(answer["timings"]["predicted_per_second"])


def costs_by_round(speeds: list[float], bare_speeds: list[float]) -> list[float]:
    """Give the share of the bare server's speed that each round lost, in rising order."""
    return sorted(1 - speed / bare for speed, bare in zip(speeds, bare_speeds, strict=True))


def cost_with_interval(ratios: list[float]) -> tuple[float, float]:
    """Give the share of speed that was lost, and the half-width of its 95% interval, from each turn's ratio of speeds.

    That is the median, since a shared machine stalls single turns. Its interval comes from the ranks around it.
    """
    ordered = sorted(ratios)
    low = max(0, math.floor((len(ordered) - 1.96 * math.sqrt(len(ordered))) / 2))
    return 1 - statistics.median(ordered), (ordered[-1 - low] - ordered[low]) / 2
