"""The merge loop that byte-pair encoding and SentencePiece share."""

import heapq
from collections.abc import Callable

Rank = Callable[[bytes, bytes], float | None]


def merge(text: str, rank: Rank) -> list[bytes]:
    """Start from characters and join neighbours, lowest rank and then leftmost first, until no pair has a rank."""
    symbols = [character.encode() for character in text]
    count = len(symbols)
    # The symbols form a linked list. A symbol that was merged into its left neighbour is left empty.
    before = list(range(-1, count - 1))
    after = list(range(1, count + 1))
    queue: list[tuple[float, int, int, int]] = []  # rank, left, right, and their length together

    def offer(left: int, right: int) -> None:
        if left < 0 or right >= count:
            return
        if (order := rank(symbols[left], symbols[right])) is not None:
            heapq.heappush(queue, (order, left, right, len(symbols[left]) + len(symbols[right])))

    for index in range(count - 1):
        offer(index, index + 1)
    while queue:
        _, left, right, length = heapq.heappop(queue)
        if not symbols[left] or not symbols[right] or len(symbols[left]) + len(symbols[right]) != length:
            continue  # one side has been merged since
        symbols[left] += symbols[right]
        symbols[right] = b""
        after[left] = after[right]
        if after[left] < count:
            before[after[left]] = left
        offer(before[left], left)
        offer(left, after[left])
    return [symbol for symbol in symbols if symbol]
