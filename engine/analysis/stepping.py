"""What it cost to step through passes on devices."""

import statistics
from collections.abc import Sequence

from engine.analysis.results import Stepping
from engine.records.steps import Step


def describe_stepping(steps: Sequence[Step]) -> Stepping | None:
    """Hold each disturbed pass against the median undisturbed one of its phase and size, where there is one."""
    disturbed = [step for step in steps if step.is_disturbed]
    if not disturbed:
        return None
    alike: dict[tuple[str, int], list[int]] = {}
    for step in steps:
        if not step.is_disturbed:
            alike.setdefault((step.phase, step.tokens), []).append(step.wall_ns)
    medians = {kind: statistics.median(times) for kind, times in alike.items()}
    pairs = [(step, usual_ns) for step in disturbed if (usual_ns := medians.get((step.phase, step.tokens)))]
    slowdowns = [step.wall_ns / usual_ns for step, usual_ns in pairs if step.is_stepped]
    added_ns = max(0, sum(step.wall_ns - usual_ns for step, usual_ns in pairs))
    return Stepping(
        passes=len([step for step in steps if step.is_stepped]),
        disturbed_passes=len(disturbed),
        times_slower=statistics.median(slowdowns) if slowdowns else None,
        share_of_time=added_ns / sum(step.wall_ns for step in steps) if pairs else None,
    )


def stepping_notes(steps_by_phase: dict[str, list[Step]]) -> list[str]:
    """Say how the stages on devices were had, and which speeds could not be kept clear of stepping."""
    stepped = len([step for steps in steps_by_phase.values() for step in steps if step.is_stepped])
    if not stepped:
        return []
    slowed = [name for name, steps in steps_by_phase.items() if steps and all(step.is_disturbed for step in steps)]
    notes = [f"Stepping disturbed every {name} pass, so that speed includes its cost." for name in slowed]
    if len(slowed) < len([steps for steps in steps_by_phase.values() if steps]):
        notes.append(
            f"A device's time comes from undisturbed passes, and is divided among its stages as in {stepped:,} stepped."
        )
    return notes
