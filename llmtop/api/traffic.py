"""Checks the arguments that describe a load on a server, which `llmtop.bench` and `llmtop.tune` share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llmtop.api.arguments import check_number, listed
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import MAX_STREAMS
from llmtop.options.traffic import LEAST_LIMIT_MS, LEAST_RATE, MOST_RATE, MOST_REQUESTS, TrafficOptions


def levels_in(options: Mapping[str, Any], name: str, least: float, most: float, *, whole: bool) -> list[Any] | None:
    """Return the checked values of `concurrency` or `rate`, or None if that option was left out."""
    if options.get(name) is None:
        return None
    values = [value for value in listed(name, options[name]) if value is not None]
    if not values:
        raise InputError(f"The option {name} has no values. Give at least one.")
    for value in values:
        check_number(name, value, least, most, whole=whole)
    return list(dict.fromkeys(values))


def traffic_in(options: Mapping[str, Any]) -> TrafficOptions:
    """Return the load that the options describe for a server."""
    check_number("requests", options.get("requests"), 1, MOST_REQUESTS, whole=True)
    check_number("max_ttft", options.get("max_ttft"), LEAST_LIMIT_MS)
    check_number("max_tpot", options.get("max_tpot"), LEAST_LIMIT_MS)
    prompts = options.get("prompts")
    return TrafficOptions(
        concurrency=levels_in(options, "concurrency", 1, MAX_STREAMS, whole=True),
        rate=levels_in(options, "rate", LEAST_RATE, MOST_RATE, whole=False),
        requests=options.get("requests"),
        prompts=None if prompts is None else Path(prompts).expanduser(),
        max_ttft=options.get("max_ttft"),
        max_tpot=options.get("max_tpot"),
    )
