import numpy as np

from llmtop.engine.probe import repeats
from llmtop.engine.probe.misses import compare
from llmtop.engine.probe.repeats import Conversation, Conversations


def hashes(seed, length=400):
    return np.random.default_rng(seed).integers(1, 1 << 32, length, np.uint32)


def test_one_of_a_thousand_conversations_is_found_and_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(repeats, "MOST_TOKENS", 1000 * 400)
    conversations = Conversations()
    for request in range(1500):
        conversations.add(Conversation(request, hashes(request), 400, ended_ns=0))
    assert (len(conversations.by_request), conversations.tokens) == (1000, 400_000)
    assert len(conversations.by_window) <= 400_000 // repeats.STRIDE

    prompt = hashes(777)
    prompt[100:110] = hashes(9999, 10)
    longest, changed = compare(prompt, 100, conversations)
    assert (longest.earlier.request, longest.prefix, changed.change()) == (777, 100, "volatile")
    assert compare(hashes(7), 0, conversations) == (None, None)
