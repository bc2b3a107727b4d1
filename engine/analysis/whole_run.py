"""Collects a stream that may go on for days, so that a report covers all of it in bounded memory."""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy

from llmtop.engine.analysis.joined_readings import join_readings
from llmtop.engine.analysis.ledger import add_requests
from llmtop.engine.analysis.phases import last_position
from llmtop.engine.analysis.serving import TOKEN_COUNTS, Disturbance, busy_periods, gaps_between_tokens, known
from llmtop.engine.analysis.symptoms import count_drafts
from llmtop.engine.analysis.totals import Totals
from llmtop.engine.records.header import Header, ModelLoaded
from llmtop.engine.records.readings import Reading
from llmtop.engine.records.recording import Record, Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.steps import SETUP_PHASES, Step
from llmtop.engine.records.sums import Earlier, PassSums, RequestSums

KEPT_STEPS = 10_000
KEPT_REQUESTS = 10_000
KEPT_READINGS = 3600
SUMMED_AT_A_TIME = 1000  # steps or requests. It takes some milliseconds, which a watched server may lose.


def add_passes(sums: PassSums, header: Header, steps: Sequence[Step]) -> None:
    """Add steps to the sums of their kind."""
    if sums.is_traced:
        sums.stages = Totals(header.stages, steps, [sums]).as_sums()
    spans = [span for step in steps for span in step.all_spans]
    sums.passes += len(steps)
    sums.tokens += sum(step.tokens for step in steps)
    sums.generated_tokens += sum(span.kept for span in spans if span.generated)
    sums.wall_ns += sum(step.wall_ns for step in steps)
    sums.sample_ns += sum(step.sample_ns for step in steps)
    sums.first_position = min(sums.first_position, *(span.position for span in spans))
    sums.last_position = max(sums.last_position, *map(last_position, spans))
    sums.most_spans = max(sums.most_spans, *(step.span_count for step in steps))
    sums.pass_ms.add(step.wall_ns / 1e6 for step in steps)


def add_request(sums: RequestSums, request: Request, disturbance: Disturbance) -> None:
    sums.requests += 1
    add_requests(sums.ledger, [request])
    sums.tokens.update({name: count for name in TOKEN_COUNTS if (count := getattr(request, name)) is not None})
    sums.ttft_ms.add(known([disturbance.ttft_ms(request)]))
    sums.tpot_ms.add(known([disturbance.tpot_ms(request)]))


class WholeRun:
    """Keeps a server's latest passes and requests as they are, and sums of all earlier ones.

    llmtop's own loop runs a load that ends, so all its steps are kept.
    """

    def __init__(self, header: Header) -> None:
        self.header = header
        self.models: dict[int, ModelLoaded] = {}  # as of the oldest step that is kept
        self.steps: list[Step] = []
        self.requests: dict[int, Request] = {}
        self.readings: list[Reading] = []
        self.reading_window_ns = 2 * 10**9
        self.earlier = Earlier()

    def add(self, record: Record) -> None:
        match record:
            case Step():
                self.steps.append(record)
                if self.header.source.kind != "own" and len(self.steps) >= KEPT_STEPS + SUMMED_AT_A_TIME:
                    self.sum_up_until(self.steps[SUMMED_AT_A_TIME - 1].at_ns)
            case ModelLoaded():
                self.models[record.id] = record
            case Request():
                self.requests[record.id] = record
                if len(self.requests) >= KEPT_REQUESTS + SUMMED_AT_A_TIME:
                    self.sum_up_until(sorted(each.at_ns for each in self.requests.values())[SUMMED_AT_A_TIME - 1])
            case Reading():
                self.readings.append(record)
                if len(self.readings) > KEPT_READINGS:
                    self.join_readings()

    def join_readings(self) -> None:
        """Make room for more readings, by letting each stand for a longer time."""
        self.readings = join_readings(self.readings, self.reading_window_ns)
        if len(self.readings) > KEPT_READINGS // 2:
            self.reading_window_ns *= 2

    def take_sums(self, until_ns: int) -> tuple[Earlier, list[Request]]:
        """Hand over the sums of all that had ended by some time, and the requests among that."""
        ended = self.sum_up_until(until_ns)
        sums = self.earlier
        self.earlier = Earlier(context=sums.context)
        sums.context = []
        return sums, ended

    def sum_up_until(self, until_ns: int) -> list[Request]:
        """Put sums in the place of the passes and the requests that had ended by then, and give those requests."""
        old_steps = [step for step in self.steps if step.at_ns <= until_ns]
        self.steps = [step for step in self.steps if step.at_ns > until_ns]
        ended = [each for each in self.requests.values() if each.ended_ns is not None and each.ended_ns <= until_ns]
        for request in [*ended, *self.lost_requests(until_ns)]:
            del self.requests[request.id]
        self.sum_up_passes(old_steps)

        helpers = {loaded.id for loaded in self.models.values() if loaded.role != "main"}
        served = [step for step in old_steps if step.model not in helpers and step.phase not in SETUP_PHASES]
        earlier = self.earlier
        earlier.itl_ms.add(gaps_between_tokens(served, earlier.context))
        earlier.symptoms.update(count_drafts(served))
        # From this moment on, the time in which the server worked counts with the requests that are kept.
        handed_over_ns = min((request.arrived_ns for request in self.requests.values()), default=until_ns)
        self.sum_up_requests(ended, Disturbance(earlier.context + served), handed_over_ns)
        earlier.context = self.still_needed(earlier.context + served, handed_over_ns)
        return ended

    def lost_requests(self, until_ns: int) -> list[Request]:
        """List the requests that will never end, since their last passes were dropped."""
        if "steps" not in self.header.provides:
            return []
        going_on = {span.request for step in self.steps for span in step.spans}
        unended = [each for each in self.requests.values() if each.ended_ns is None and each.at_ns <= until_ns]
        return [request for request in unended if request.id not in going_on]

    def sum_up_passes(self, steps: Sequence[Step]) -> None:
        """Add each step to the sums of its kind. What it changed is kept in the description of its model."""
        alike = defaultdict(list)
        for step in steps:
            loaded = self.models[step.model]
            if step.changes:
                loaded = self.models[step.model] = loaded.as_in(self.header.of_model(loaded).after(step))
            if step.phase not in SETUP_PHASES:
                settings = loaded.settings or self.header.settings
                is_traced = step.stage_ns is not None
                alike[step.model, settings, loaded.peaks, step.phase, is_traced, step.is_disturbed].append(step)
        known_kinds = {sums.kind: sums for sums in self.earlier.passes}
        for kind, some in alike.items():
            sums = known_kinds.setdefault(kind, PassSums(*kind))
            add_passes(sums, self.header.of_model(self.models[sums.model]), some)
        self.earlier.passes = list(known_kinds.values())

    def sum_up_requests(self, ended: Sequence[Request], disturbance: Disturbance, handed_over_ns: int) -> None:
        for request in ended:
            add_request(self.earlier.requests.setdefault(request.model, RequestSums()), request, disturbance)
        self.earlier.output_tokens += disturbance.output_tokens(ended)
        periods = [(start_ns, min(end_ns, handed_over_ns)) for start_ns, end_ns in busy_periods(ended)]
        self.earlier.output_ns += disturbance.calm_ns(periods)

    def still_needed(self, steps: Sequence[Step], handed_over_ns: int) -> list[Step]:
        """Pick the steps that the kept requests look back to: the latest of each, and those that were disturbed."""
        latest = {span.request: step for step in steps for span in step.spans if span.request in self.requests}
        starts = {step.start_ns for step in latest.values()}
        needed = [
            each for each in steps if each.start_ns in starts or (each.is_disturbed and each.at_ns > handed_over_ns)
        ]
        return needed[-KEPT_STEPS:]

    def recording(self) -> Recording:
        """Give all that was collected so far."""
        return Recording(
            self.header,
            list(self.steps) if self.header.source.kind == "own" else sorted(self.steps, key=lambda step: step.at_ns),
            models=list(self.models.values()),
            requests=list(self.requests.values()),
            readings=list(self.readings),
            earlier=deepcopy(self.earlier),
        )
