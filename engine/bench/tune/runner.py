"""Runs commands in fresh servers, on the budget's clock, and notes what each run gave."""

import math
import os
import time
from collections import defaultdict

from llmtop.engine.analysis.report import build_report
from llmtop.engine.analysis.report_format import Report
from llmtop.engine.bench.tune.answers import Answers, ask_for_answers
from llmtop.engine.bench.tune.evidence import Evidence
from llmtop.engine.bench.tune.measuring import Meter, Score
from llmtop.engine.bench.tune.plan import TuningPlan, checked_usage
from llmtop.engine.bench.tune.price import Sample, cold_prompt_tokens, take_sample
from llmtop.engine.bench.tune.server import NothingAnswered, TooSlow, TrialFailed, trial_server
from llmtop.engine.bench.tune.usage import Command
from llmtop.engine.bench.watched import probe_variables, watched
from llmtop.engine.common.errors import EngineError
from llmtop.engine.common.progress import Progress
from llmtop.engine.servers.commands import unwrapped
from llmtop.engine.servers.llama_server import Props
from llmtop.engine.watch.attach import AttachSpec

DECODE_SHARE = 0.04  # of the budget, that the user's command may spend on the answers of one round


class TrialRunner:
    """Starts every server of one search."""

    def __init__(self, plan: TuningPlan, progress: Progress) -> None:
        self.plan = plan
        self.progress = progress
        self.began_at = time.monotonic()
        self.usage = checked_usage(plan)
        self.meter = Meter(plan.goal)
        self.evidence = Evidence()
        self.answers: dict[Command, Answers] = {}
        self.price_samples: defaultdict[Command, list[Sample]] = defaultdict(list)
        self.report: Report | None = None  # of the user's command; the next two are also of that
        self.context = 0  # that each request gets
        self.loading_s = 0.0

    @property
    def elapsed_s(self) -> float:
        """The seconds of the budget that are spent."""
        return time.monotonic() - self.began_at

    @property
    def left_s(self) -> float:
        """The seconds of the budget that are left."""
        return self.plan.budget_s - self.elapsed_s

    @property
    def cold_prompt_tokens(self) -> int:
        """The length of the prompt with which a winner's price is measured."""
        return cold_prompt_tokens(self.report.prefill.tok_s if self.report else None, self.plan.budget_s, self.context)

    def show_progress(self, what: str) -> None:
        """Show what is being done, and how much of the budget is spent."""
        self.progress(what, int(self.elapsed_s), math.ceil(self.plan.budget_s))

    def measure(
        self, command: Command, allowed_s: float, *, with_answers: bool = False, with_price: bool = False
    ) -> Score:
        """Start a fresh server and score it. A command may not win by giving each request less context."""
        began_at = time.monotonic()
        deadline = began_at + allowed_s
        with trial_server(self.usage, command, deadline) as server:
            context = server.props.default_generation_settings.n_ctx
            if context < self.context:
                raise TrialFailed(f"each request would get a context of {context:,}, and not {self.context:,}")
            score = self.meter.measure(server, deadline)
            if with_price:
                self.price_samples[command].append(take_sample(self.meter, server, self.cold_prompt_tokens, deadline))
            if with_answers:
                self.answers[command] = ask_for_answers(server, deadline)
        self.evidence.add(command, score, time.monotonic() - began_at)
        return score

    def profile_original(self) -> tuple[Props, Score | TrialFailed, float]:
        """Run the user's own command under the probe, which later runs do without.

        Give the server's properties, its score, and the seconds that it took. In place of a score comes a failure
        that other flags may mend.
        """
        command = self.plan.command
        server_words, _ = unwrapped(command, os.environ)
        variables = probe_variables(server_words[0], self.progress)
        self.show_progress("Profiling your command")
        began_at = time.monotonic()
        deadline = began_at + self.left_s / 2
        try:
            with trial_server(self.usage, command, deadline, variables) as server:
                self.loading_s = time.monotonic() - began_at
                with watched(AttachSpec(server.url)) as session:
                    began_at = time.monotonic()
                    try:
                        self.meter.shorten_answers(server, DECODE_SHARE * self.plan.budget_s, deadline)
                        score: Score | TrialFailed = self.meter.measure(server, deadline)
                    except (TooSlow, NothingAnswered) as failure:
                        score = failure
                    seconds = self.loading_s + time.monotonic() - began_at
        except TrialFailed as error:
            remedy = "Check that it starts by itself, or give a lighter load or a larger --budget"
            raise EngineError(f"Your own command could not be measured: {str(error).rstrip('.')}. {remedy}.") from None
        self.report = build_report(session.recording()) if session.header else None
        self.context = server.props.default_generation_settings.n_ctx
        if isinstance(score, Score):
            self.evidence.add(command, score, seconds)
        return server.props, score, seconds
