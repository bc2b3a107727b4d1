"""What a rule judges, and how its finding gets its seconds and its remedy."""

from collections.abc import Mapping
from typing import NamedTuple

from llmtop.engine.adapters import BY_ENGINE
from llmtop.engine.adapters.adapter import Remedy
from llmtop.engine.analysis.ledger import Ledger
from llmtop.engine.analysis.report_format import Finding, Report, Symptoms

NO_PRICE = "None."
ONLY_ADD = Remedy("Have the client only add to the prompt's end, and send answers back as they were written.")
# These hold for any program, unless its adapter has its own.
REMEDIES = {
    "threads": Remedy("Set its number of threads to {threads}."),
    "paging": Remedy("Free some memory, or use a smaller model.", price="A smaller model gives worse answers."),
    "numa": Remedy("Drop the page cache, and run it under numactl --cpunodebind=0 --membind=0."),
    "build": Remedy("Build ggml on this machine with -DGGML_NATIVE=ON."),
    "slots": Remedy("Let it serve {slots} requests at once.", price="More memory, and slower tokens for each request."),
    "batch": Remedy("Lower the number of prompt tokens in a batch.", price="A long prompt takes a little longer."),
    "sampling": Remedy(
        "Have the clients send a top_k of 20 to 100, and no penalties or grammar unless they need them.",
        price="The rarest tokens are never chosen.",
    ),
    "drafts": Remedy("Turn speculative decoding off, or draft fewer tokens."),
    "reloads": Remedy("Keep the models loaded.", price="They take their memory all the time."),
    "options": Remedy("Have all clients send the same options, or none."),
    "context": Remedy("Give it a larger context, or fewer requests at once.", price="A larger KV cache."),
    "preemption": Remedy(
        "Give it a larger KV cache, or fewer requests at once.", price="More memory, or a longer queue."
    ),
    "kept_conversations": Remedy("Limit the memory in which it keeps idle conversations."),
    "unknown_miss": Remedy(
        "Keep the start of each prompt the same. Start the server with llmtop run to learn the cause."
    ),
    "volatile": Remedy("In the client, move what changes, such as a clock or a counter, to the prompt's end."),
    "reordered": Remedy("In the client, send tools and files in the same order each time, for instance sorted."),
    "edited": Remedy("In the client, trim the history rarely and in large steps.", price="Longer prompts in between."),
    "rewritten": Remedy(
        "Have the client and the chat template send each answer back as it was written, with its reasoning.",
        price="Longer prompts.",
    ),
    "evicted": Remedy("Give it a slot for each conversation.", price="More memory."),
    "no_rollback": ONLY_ADD,
    "nearer_checkpoint": ONLY_ADD,
}
OWN_REMEDIES = {
    "threads": Remedy("Try --threads {threads}.", {"--threads": "{threads}"}),
    "paging": Remedy("Free some memory, or use a smaller quantization or context.", price=REMEDIES["paging"].price),
    "build": Remedy("Build it on this machine, with GGML_NATIVE=ON."),
}


class Case(NamedTuple):
    """A report, with what was measured of the machine and of the clients' waits."""

    report: Report
    symptoms: Symptoms
    ledger: Ledger

    @property
    def computing_s(self) -> float:
        """The seconds that a faster engine would shorten."""
        return self.ledger.computing_s or self.report.passes_ms() / 1000 or self.symptoms.busy_s

    @property
    def own_remedies(self) -> Mapping[str, Remedy]:
        if self.report.source.kind == "own":
            return OWN_REMEDIES
        adapter = BY_ENGINE.get(self.report.engine)
        return adapter.remedies if adapter else {}

    def knows(self, topic: str) -> bool:
        """Tell whether this program has a remedy of its own."""
        return topic in self.own_remedies

    def remedy(self, topic: str, **values: object) -> Remedy:
        """Spell a remedy for this program."""
        remedy = self.own_remedies.get(topic) or REMEDIES[topic]
        flags = {flag.format(**values): value and value.format(**values) for flag, value in remedy.flags.items()}
        return Remedy(remedy.advice.format(**values), flags, remedy.price)

    def finding(self, name: str, seconds: float, summary: str, evidence: str, remedy: Remedy) -> Finding:
        """Make a finding that accounts for some seconds."""
        whole_s = max(self.ledger.waits.total_s, self.computing_s)
        return Finding(
            name=name,
            engine=self.report.engine,
            gain=min(1, seconds / whole_s) if whole_s else 0,
            seconds=seconds,
            summary=summary,
            evidence=evidence,
            advice=remedy.advice,
            flags=dict(remedy.flags),
            price=remedy.price or NO_PRICE,
        )
