"""The text that `verify` and `bench --quality` compare on when none is given: prose, figures and code."""

SAMPLE_TEXT = """\
The ferry leaves the island twice a day, and in winter only when the wind allows it. Most people who live there keep \
a list by the door of all the things they will need from town, because a bag of flour that is left off the list may \
have to wait for a week. The shop at the top of the hill sells bread, rope, milk and lamp oil, but not much else.

A tide is a very long wave. The moon pulls on the near side of the earth a little more than on the far side, so the \
sea is drawn out into two low hills of water, and the coast turns under them. High water comes about every 12 hours \
and 25 minutes. If it was high at 06:10 this morning, it will be high again at 18:35.

def mean_depth(readings):
    if not readings:
        raise ValueError("no readings")
    return sum(readings) / len(readings)

Question: A boat uses 4 litres of fuel in an hour. How much does it use in 3 hours?
Answer: It uses 4 times 3, which is 12 litres. It is wise to take some more, in case the trip home is slow.
"""
