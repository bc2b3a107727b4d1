"""`bench URL`: checks a load test's options, and makes its plan."""

from llmtop.commands.bench_request import Comparison
from llmtop.engine.bench.experiment import Experiment
from llmtop.engine.bench.load.endpoint import find_endpoint
from llmtop.engine.bench.load.own_prompts import read_jobs
from llmtop.engine.bench.load.shape import shape_of
from llmtop.engine.bench.server_cells import Limits
from llmtop.engine.bench.servers import LoadPlan
from llmtop.engine.common.errors import InputError
from llmtop.engine.servers.http import base_url
from llmtop.engine.servers.keys import api_keys_for
from llmtop.output.terminal import warn
from llmtop.recordings import read
from llmtop.requests import flag_of

DEFAULT_PROMPT_TOKENS = 128
DEFAULT_OUTPUT_TOKENS = 64
ROUNDS_OF_A_COMPARISON = 5
LEAST_GATE_ROUNDS = 3  # with --budget
MOST_SERVERS = 26  # Each is named by a letter.
MOST_CELLS = 1024
LOAD_AXES = ("prompt_tokens", "depth")
LOAD_FLAGS = ("--tokens", "--runs", "--warmup", "--record")


def refuse_what_cannot_apply(options: Comparison) -> None:
    """Refuse the options that a running server would ignore, and those that contradict each other."""
    urls, axes, run = options.models, options.axes, options.run
    flags = [flag_of(name) for name in axes if name not in LOAD_AXES]
    flags += [flag for flag in run.flags if flag not in LOAD_FLAGS]
    if flags:
        raise InputError(f"{flags[0]} cannot change a running server. Leave it out, or try `llmtop tune`.")
    if options.budget is not None and options.threshold is None:
        raise InputError("With servers, --budget is for --fail-on-regression. Add that, or leave it out.")
    if run.load.tokens == 0:
        raise InputError("A benchmark needs tokens to decode. Give -n 1 or more.")
    if options.traffic.like and (axes or run.load.tokens):
        raise InputError("--like gives the lengths, so --prompt-tokens, --depth and -n cannot.")
    if run.record and len(urls) > 1:
        raise InputError("--record watches one server. Give one URL, or watch each with llmtop attach --record.")
    if run.record and options.traffic.like and run.record.resolve() == options.traffic.like.expanduser().resolve():
        raise InputError(f"--record would replace {run.record}, which --like reads. Give it another name.")
    if len(urls) > MOST_SERVERS:
        raise InputError(f"At most {MOST_SERVERS} servers can be compared. Give fewer.")
    if options.threshold is not None and len(urls) != 2:
        raise InputError(f"--fail-on-regression compares two servers, and {len(urls)} were given. Give A and B.")
    if options.threshold is not None and run.load.runs == 1:
        raise InputError("One round gives no interval, so the gate could never fail. Give --runs 3 or more.")
    if options.threshold is not None and run.load.tokens == 1:
        raise InputError("An answer of one token has no TPOT for the gate to judge. Give -n 2 or more.")
    if options.served_models and len(options.served_models) not in (1, len(urls)):
        raise InputError("--served-model takes one name, or one for each URL.")


def make_plan(options: Comparison) -> LoadPlan:
    """Check the options, fill in the defaults of the loads, and find each server's endpoint."""
    refuse_what_cannot_apply(options)
    urls, axes, run, traffic = options.models, options.axes, options.run, options.traffic
    if traffic.prompts and axes:
        raise InputError("--prompts gives the prompts, so --prompt-tokens and --depth cannot. Give only one kind.")
    levels = traffic.levels()
    lengths = [value for value in axes.get("prompt_tokens", [DEFAULT_PROMPT_TOKENS]) if isinstance(value, int)]
    depths = [value for value in axes.get("depth", [0]) if isinstance(value, int)]
    if len(urls) * len(levels) * len(lengths) * len(depths) > MOST_CELLS:
        raise InputError(f"That makes more than {MOST_CELLS:,} cells. Give shorter lists.")
    tokens = run.load.tokens or DEFAULT_OUTPUT_TOKENS
    jobs = read_jobs(traffic.prompts, tokens) if traffic.prompts else []
    shape = shape_of(read(traffic.like, warn)) if traffic.like else None
    keys = api_keys_for([base_url(url) for url in urls], options.api_key)
    models: list[str | None] = [*options.served_models] if options.served_models else [None]
    rounds = run.load.runs or (ROUNDS_OF_A_COMPARISON if len(urls) > 1 else 1)
    return LoadPlan(
        endpoints=[
            find_endpoint(url, models[place % len(models)], keys[place], options.timeout)
            for place, url in enumerate(urls)
        ],
        levels=levels,
        prompt_tokens=lengths,
        depths=depths,
        output_tokens=tokens,
        requests=traffic.requests,
        experiment=Experiment(rounds) if options.budget is None else Experiment(min(rounds, LEAST_GATE_ROUNDS), rounds),
        warmup=run.load.warmup,
        jobs=jobs,
        limits=Limits(traffic.max_ttft, traffic.max_tpot),
        timeout=options.timeout,
        threshold=options.threshold,
        budget_s=options.budget or 0,
        shape=shape,
        record=run.record,
    )
