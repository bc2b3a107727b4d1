"""llmtop monitor"""

import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import click

from llmtop.engine.common.errors import InputError
from llmtop.engine.servers import interrupts
from llmtop.engine.servers.keys import KEY_VARIABLE, api_keys_for
from llmtop.options.table import store_option
from llmtop.options.times import duration
from llmtop.output.terminal import warn

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 9464
SECONDS_BETWEEN_TURNS = 1.0


def listening_address(text: str) -> tuple[str, int]:
    """Read HOST:PORT, of which either may be left out. Without a host it is loopback, and never every address."""
    with suppress(ValueError):
        address = urlsplit(f"//:{text}" if text.isdecimal() else f"//{text.removeprefix('http://')}")
        return address.hostname or DEFAULT_HOST, address.port or DEFAULT_PORT
    raise InputError(f"--listen '{text}' is no address. Give one such as 127.0.0.1:9464, or 0.0.0.0:9464 for all.")


def say(line: str) -> None:
    """A log on a full disk must not end the monitor."""
    with suppress(OSError):
        warn(line)


@click.command()
@click.argument("targets", nargs=-1, metavar="[PID | URL]...")
@click.option("--listen", default="", metavar="HOST:PORT", help=f"For scrapes. Default: {DEFAULT_HOST}:{DEFAULT_PORT}.")
@store_option
@click.option("--keep", default="30d", metavar="DURATION", help="How long the history reaches back. Default: 30d.")
@click.option("--api-key", metavar="KEY,...", help=f"Of each server. {KEY_VARIABLE} hides them from ps.")
def monitor(targets: tuple[str, ...], listen: str, store: Path | None, keep: str, api_key: str | None) -> int:
    """Watch servers until stopped, for `llmtop history` and for Prometheus.

    Without a target it follows all servers on this machine, also those that start later. It keeps no text.

    \b
    Examples:
      llmtop monitor
      llmtop monitor http://127.0.0.1:8080 --listen 0.0.0.0:9464 --keep 7d
    """
    from llmtop.engine.history.store import default_store
    from llmtop.engine.monitor.keeper import Keeper
    from llmtop.engine.monitor.metrics import Metrics
    from llmtop.engine.monitor.monitor import MOST_SERVERS, Monitor, named_targets

    host, port = listening_address(listen)
    keep_s = duration(keep)
    if len(targets) > MOST_SERVERS:
        raise InputError(f"A monitor watches at most {MOST_SERVERS} servers. Run one on each machine.")
    if api_key and not targets:
        raise InputError("--api-key would go to any server that asks for it. Name the servers too.")
    named = named_targets(targets)
    keys = api_keys_for([target.address for target in named], api_key) if named else []
    named = [target._replace(key=key) for target, key in zip(named, keys, strict=True)]
    path = store.expanduser() if store else default_store()
    with ExitStack() as stack:
        keeper = stack.enter_context(closing(Keeper(path, keep_s, say)))
        metrics = Metrics()
        stack.callback(metrics.serve(host, port))
        shown_host = f"[{host}]" if ":" in host else host
        say(f"Metrics are at http://{shown_host}:{port}/metrics, and the history is in {path}. Ctrl-C stops.")
        interrupts.hold()
        stack.callback(interrupts.release)
        running = stack.enter_context(closing(Monitor(named, keeper, metrics, say)))
        while not interrupts.held_back:
            running.turn()
            time.sleep(SECONDS_BETWEEN_TURNS)
    return 0
