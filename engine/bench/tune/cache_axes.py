"""The flags that matter only to traffic which shares a cache: those that the findings name, and the cache's own."""

from collections import Counter
from collections.abc import Callable

from llmtop.engine.analysis.findings.waiting import context_for
from llmtop.engine.bench.tune.axes import Axis, Facts, Skipped

TELLING_SHARE = 0.03  # of the prompt tokens, that were read again for some causes
LARGER_CACHES_MIB = (8192, 16384)
CHECKPOINTS = 32
REUSED_CHUNKS = (64, 16)
SPARE_ROOM = 1.1  # Made-up prompts may be somewhat longer than the recorded ones.


def advised(facts: Facts) -> list[Axis]:
    """Make an axis of each finding's flags, the largest finding first. A flag to remove is left to the other axes."""
    axes = []
    for finding in facts.findings:
        changes = {flag: value or "on" for flag, value in finding.flags.items() if value is not None}
        if changes and finding.seconds and finding.name != "slow_sampling":  # Another sampler gives other answers.
            axes.append(Axis(next(iter(changes)), [changes]))
    return axes


def room_for_the_requests(facts: Facts) -> Axis:
    """Give a context that holds the longest request in each slot that needs room. With -np and no -kvu, all do."""
    turns = facts.goal.shape.played if facts.goal.shape else ()
    longest = max((turn.prompt_tokens + turn.answer_tokens for turn in turns), default=0)
    slots = facts.props.total_slots or 1
    is_divided = facts.number("-np", 0) > 0 and facts.usage.value_in(facts.command, "-kvu") != "on"
    needed = SPARE_ROOM * longest * (slots if is_divided else min(slots, facts.clients))
    return Axis("-c", [{"-c": str(context_for(needed))}])


def is_reread_for(facts: Facts, *causes: str) -> bool:
    """Tell whether prompts were read again for one of some causes, or for one that could not be seen."""
    tokens: Counter[str | None] = Counter()
    requests = facts.report.slowest_requests if facts.report else []
    for request in requests:
        if request.miss:
            tokens[request.miss.cause] += request.miss.reread_tokens
    all_tokens = sum(request.prompt_tokens or 0 for request in requests)
    is_found = any(finding.cause in causes for finding in facts.findings)
    return is_found or sum(tokens[cause] for cause in (*causes, None)) > TELLING_SHARE * all_tokens


def cache_ram(facts: Facts) -> Axis | Skipped:
    if not is_reread_for(facts, "evicted"):
        return Skipped("--cache-ram", "no conversation lost its cache to another")
    present = facts.usage.value_in(facts.command, "--cache-ram") or str(LARGER_CACHES_MIB[0])
    larger = [mib for mib in LARGER_CACHES_MIB if present.isdecimal() and mib > int(present)]
    return Axis("--cache-ram", [{"--cache-ram": str(mib)} for mib in larger[:1]])


def cache_reuse(facts: Facts) -> Axis | Skipped:
    if not is_reread_for(facts, "edited", "reordered", "rewritten"):
        return Skipped("--cache-reuse", "no stretch of a prompt moved towards its start")
    return Axis("--cache-reuse", [{"--cache-reuse": str(tokens)} for tokens in REUSED_CHUNKS], is_a_slope=True)


def checkpoints(facts: Facts) -> Axis | Skipped:
    flag = facts.usage.first_known("--ctx-checkpoints", "--swa-checkpoints") or "--ctx-checkpoints"
    if not is_reread_for(facts, "no_rollback"):
        return Skipped(flag, "the model could always go back in its cache")
    return Axis(flag, [{flag: str(CHECKPOINTS)}, {flag: str(CHECKPOINTS), "-ub": "128"}])


def whole_windows(facts: Facts) -> Axis | Skipped:
    symptoms = facts.report.symptoms if facts.report else None
    if not symptoms or not symptoms.has_sliding_windows or not is_reread_for(facts, "no_rollback", "edited"):
        return Skipped("--swa-full", "no sliding window kept the model from its cache")
    return Axis("--swa-full", [{"--swa-full": "on"}])


def slots_for_conversations(facts: Facts) -> Axis | Skipped:
    """A slot for each conversation keeps its cache in place. They share the context (-kvu)."""
    if not is_reread_for(facts, "evicted") and facts.clients <= facts.props.total_slots:
        return Skipped("-kvu", "the slots were enough")
    return Axis("-kvu", [{"-kvu": "on", "-np": str(max(facts.clients, 2 * facts.number("-np", 2)))}])


CACHE_AXES: tuple[Callable[[Facts], Axis | Skipped], ...] = (
    cache_ram, checkpoints, whole_windows, cache_reuse, slots_for_conversations,
)  # fmt: skip
