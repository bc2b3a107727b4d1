"""Joins a process in a container to the ports that the container publishes on this machine."""

import re
import shutil
import subprocess
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import psutil

RUNTIMES = ("docker", "podman")
RUNTIME_SECONDS = 3.0
# A container's id is in the name of its cgroup, and in the path of the /etc/hostname that was mounted into it.
ID_IN_FILE = {
    "cgroup": re.compile(r"[/-]([0-9a-f]{64})\b"),
    "mountinfo": re.compile(r"containers/([0-9a-f]{64})/"),
}
PUBLISHED = re.compile(r"^(?P<inner>\d+)/tcp -> \[?(?P<host>[0-9a-f.:]+)\]?:(?P<outer>\d+)$", re.MULTILINE)


def has_own_network(pid: int) -> bool:
    """Tell whether a process is in another network than llmtop. Each network's files have inodes of their own."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/net/tcp").stat().st_ino != Path("/proc/self/net/tcp").stat().st_ino
    return False


def container_id(pid: int) -> str | None:
    for name, pattern in ID_IN_FILE.items():
        with suppress(OSError):
            if found := pattern.search(Path(f"/proc/{pid}/{name}").read_text(errors="replace")):
                return found[1]
    return None


@lru_cache(maxsize=64)
def ask_for_ports(process: psutil.Process) -> dict[int, tuple[str, int]]:
    """Ask the container's runtime, once for each process. Of a port's addresses, the first counts."""
    container = container_id(process.pid)
    for runtime in filter(None, map(shutil.which, RUNTIMES)) if container else ():
        with suppress(OSError, subprocess.SubprocessError):
            command = [runtime, "port", str(container)]
            listed = subprocess.run(command, capture_output=True, text=True, timeout=RUNTIME_SECONDS, check=True).stdout
            return {int(inner): (host, int(outer)) for inner, host, outer in reversed(PUBLISHED.findall(listed))}
    return {}


def published_ports(pid: int) -> dict[int, tuple[str, int]]:
    """Give the host and the port at which each port of a process's container is reached."""
    with suppress(psutil.Error):
        if has_own_network(pid):
            return ask_for_ports(psutil.Process(pid))
    return {}
