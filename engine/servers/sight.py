"""Tells whether the probe in a llama-server sees its work, so that the polls can take over from one that does not."""

from typing import NamedTuple

from llmtop.engine.servers.slots import Slot


class SeenSlots(NamedTuple):
    """One answer of /slots."""

    slots: list[Slot]
    at_ns: int


class ProbeSight:
    """A probe may not know the server's ggml, or may not have been loaded. It is blind if work is done unseen."""

    def __init__(self, *, is_new: bool) -> None:
        """`is_new` says that the server began after llmtop did, so that every task in its slots is a new one."""
        self.is_new = is_new
        self.sees = False  # It has told of a pass.
        self.has_had_work = False  # by the polls
        self.is_blind = False
        self.first: SeenSlots | None = None
        self.latest: SeenSlots | None = None

    def take_slots(self, slots: list[Slot], at_ns: int) -> None:
        """Look for a pass that must have run since the watch began."""
        self.latest = SeenSlots(slots, at_ns)
        if self.first is None:
            idle = SeenSlots([Slot(slot.id, is_processing=False) for slot in slots], 0)
            self.first = idle if self.is_new else self.latest
        first = {slot.id: (slot.id_task, slot.token.n_decoded) for slot in self.first.slots}
        for slot in slots:
            has_changed = first.get(slot.id) != (slot.id_task, slot.token.n_decoded)
            has_had_a_pass = slot.token.n_decoded or (not slot.is_processing and slot.n_prompt_tokens)
            if has_changed and has_had_a_pass:
                self.has_had_work = True

    def judge(self, *, has_seen_a_pass: bool) -> None:
        """Decide, once the probe has been read after the poll."""
        self.sees = self.sees or has_seen_a_pass
        self.is_blind = self.has_had_work and not self.sees
