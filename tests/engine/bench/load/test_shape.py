"""The shape of recorded traffic, and the prompts that are made up for it."""

import pytest

from llmtop.engine.bench.load.made_up import Author, Costs
from llmtop.engine.bench.load.shape import WITHOUT_THE_PROBE, part_of, shape_of
from llmtop.engine.common.errors import InputError
from llmtop.engine.records.header import Source
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.waits import Booked, Miss, Repeat
from llmtop.engine.servers.headers import server_header

SECOND = 10**9


def request(number, start_s, end_s, prompt=100, repeats=(), **fields):
    times = {"arrived_ns": int(start_s * SECOND), "ended_ns": int(end_s * SECOND)}
    return Request(id=number, prompt_tokens=prompt, generated_tokens=10, repeats=repeats, **times, **fields)


def shape(*requests):
    return shape_of(Recording(server_header(Source(kind="probe"), "llama.cpp", []), [], requests=list(requests)))


def predecessors(made):
    return [None if turn.follows is None else turn.follows - made.first for turn in made.played]


def words(job):
    return [word for message in job.messages for word in message["content"].split()]


def test_each_turn_waits_for_its_own_conversation_and_long_idle_times_are_cut():
    made = shape(
        request(0, 0, 2),
        request(1, 1, 3),
        request(2, 4, 5, 130, (Repeat(0, 0, 0, 109),)),
        request(3, 4.5, 6, 130, (Repeat(1, 0, 0, 109),)),
        request(4, 1000, 1001),
    )
    assert predecessors(made) == [None, None, 0, 1, 3]
    assert (made.seconds, made.most_at_once) == (12, 2)


def test_one_client_with_two_conversations_never_sends_both_at_once():
    made = shape(request(0, 0, 1), request(1, 1, 2), request(2, 2, 3, 130, (Repeat(0, 0, 0, 109),)))
    assert predecessors(made) == [None, 0, 1]


def test_a_next_turn_holds_the_real_answer_and_a_clock_changes_only_its_own_words():
    made = shape(
        request(0, 0, 1),
        request(1, 1, 2, 130, (Repeat(0, 0, 0, 109),)),
        request(2, 2, 3, 100, (Repeat(0, 0, 0, 40), Repeat(0, 45, 45, 55))),
    )
    author = Author(made, Costs())
    first = author.job(made.first)
    author.answers[made.first] = "what the server wrote"
    second, third = author.job(made.first + 1), author.job(made.first + 2)
    assert second.messages[:3] == [*first.messages, {"role": "assistant", "content": "what the server wrote"}]
    assert (len(words(first)), len(second.messages[3]["content"].split())) == (100, 21)
    changed = [place for place, (a, b) in enumerate(zip(words(first), words(third), strict=True)) if a != b]
    assert changed and set(changed) <= set(range(40, 45))


def test_a_templates_own_pieces_are_not_sent_again_as_words():
    # After the first prompt and its answer come a piece of the template, 12 new tokens, and another piece.
    repeats = (Repeat(0, 0, 0, 209), Repeat(0, 100, 210, 25), Repeat(0, 125, 247, 25))
    made = shape(request(0, 0, 1, 200), request(1, 1, 2, 272, repeats))
    costs = Costs(of_the_template=50, of_an_answer=50)
    author = Author(made, costs)
    author.answers[made.first] = "one " * 10
    sent = len(words(author.job(made.first + 1))) + costs.of_the_template + costs.of_an_answer
    assert sent == pytest.approx(272, abs=2)


def test_a_stretch_of_another_conversation_leaves_the_prefix_whole():
    overlapping = (Repeat(0, 0, 0, 80), Repeat(1, 40, 60, 50))
    made = shape(request(0, 0, 1), request(1, 1, 2), request(2, 2, 3, 120, overlapping))
    author = Author(made, Costs())
    own, other, third = (words(author.job(made.first + number)) for number in range(3))
    assert third[:110] == own[:80] + other[60:90]


@pytest.mark.parametrize(
    ("first_fields", "second_fields"),
    [({"first_message_tokens": 40}, {"first_message_tokens": 40}), ({}, {"cached_tokens": 40})],
    ids=["by the message's end", "by where the server went back to"],
)
def test_a_system_prompt_keeps_its_length(first_fields, second_fields):
    made = shape(request(0, 0, 1, **first_fields), request(1, 1, 2, 100, (Repeat(0, 0, 0, 50),), **second_fields))
    author = Author(made, Costs())
    first, second = (author.job(made.first + number).messages[0] for number in range(2))
    assert first == second
    assert (first["role"], len(first["content"].split())) == ("system", 39)


def test_a_first_message_that_was_the_users_stays_the_users():
    made = shape(request(0, 0, 1), request(1, 1, 2, 130, (Repeat(0, 0, 0, 109),), first_message_tokens=97))
    author = Author(made, Costs())
    assert author.job(made.first).messages == author.job(made.first + 1).messages[:2]


def test_a_request_that_failed_is_sent_whole():
    made = shape(
        request(0, 0, 1, 0, unread_tokens=90, failed=True), request(1, 0, 1, 30, unread_tokens=70, failed=True)
    )
    assert [(turn.prompt_tokens, turn.answer_tokens) for turn in made.played] == [(90, 64), (100, 64)]
    assert "Every recorded request failed" in made.notes[0]


def test_words_make_room_for_the_template_and_for_a_tokenizer_that_splits_them():
    made = shape(request(0, 0, 1, 320))
    assert len(words(Author(made, Costs(of_a_word=3, of_the_template=20)).job(made.first))) == pytest.approx(100, abs=1)


def test_without_the_probe_the_cached_counts_stand_and_an_earlier_cache_is_primed():
    made = shape(
        request(0, 0, 1, 500, None, cached_tokens=400, slot=0), request(1, 1, 2, 530, None, cached_tokens=509, slot=0)
    )
    assert made.notes == (WITHOUT_THE_PROBE,)
    assert [made.turns[place].prompt_tokens for place in made.primers] == [400]
    assert made.played[1].repeats == (Repeat(made.first, 0, 0, 509),)


def test_a_part_has_the_ledger_of_the_whole():
    def turn(number):  # The first ten are healthy, and then every second one reads its prompt again.
        miss = Miss(cause="evicted", position=0, reread_tokens=100) if number >= 10 and number % 2 else None
        return request(number, number, number + 1, booked=Booked(prompt_ns=SECOND), miss=miss)

    part = part_of(shape(*map(turn, range(100))), seconds=10)
    assert len(part.played) == 10
    assert sum(each.waits["reread"] for each in part.played) in (4, 5)
    assert "10 of the 100 requests" in part.notes[0]


def test_a_recording_without_requests_is_refused():
    with pytest.raises(InputError, match="this recording has none"):
        shape()
