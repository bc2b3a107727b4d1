"""Parses many lists of whole numbers at once, with numpy.

A long recording is mostly stage times: tens of millions of numbers. Making a Python int of each takes three times
as long as this. `np.fromstring` is slower too, and accepts text that is no JSON.
"""

from collections.abc import Sequence

import numpy as np

COMMA = ord(",")
ZERO = ord("0")
WORD_DIGITS = 8  # one in each byte of a 64-bit word
MOST_DIGITS = 18  # that always fit in 63 bits
PADDING = b"0" * WORD_DIGITS  # so that a whole word can be read at the last number


def are_plain_numbers(characters: np.ndarray, is_comma: np.ndarray) -> bool:
    """Whether a text holds only digits and commas, and no number with a leading zero, which JSON forbids."""
    is_digit = characters - ZERO < 10  # Bytes below "0" wrap round to large ones.
    has_leading_zero = is_comma[:-2] & (characters[1:-1] == ZERO) & is_digit[2:]
    return bool((is_digit | is_comma).all() and not has_leading_zero.any())


def numbers_of_words(words: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Turn words of text into numbers, in place. Each word begins with as many digits as `lengths` says.

    The text's first character is the word's lowest byte, which is on the left here:

        read       "3" "4" "3" "1" "4" "," "1" "5"
        shifted     0   0   0   3   4   3   1   4
        pairs       0       3       43      14
        fours       3               4314
        all         34314
    """
    words <<= ((WORD_DIGITS - lengths) * 8).view(np.uint64)
    words &= 0x0F0F0F0F0F0F0F0F  # The low half of a digit's character is its value.
    # Each product adds a group, times its weight, to the next group. The shift and the mask keep only those sums.
    words *= (10 << 8) + 1
    words >>= 8
    words &= 0x00FF00FF00FF00FF
    words *= (100 << 16) + 1
    words >>= 16
    words &= 0x0000FFFF0000FFFF
    words *= (10_000 << 32) + 1
    words >>= 32
    return words.view(np.int64)


def parse_lists(texts: Sequence[bytes]) -> tuple[np.ndarray, list[int]] | None:
    """Parse texts such as b"34314,1533,0". Give all their numbers in one array, and the index at which each text ends.

    The answer is None if a text holds anything else, such as a space, a sign or no number at all.
    """
    text = b",".join([b"", *texts, PADDING])  # A comma stands before and after each number.
    characters = np.frombuffer(text, np.uint8)[: -len(PADDING)]
    is_comma = characters == COMMA
    commas = np.flatnonzero(is_comma)
    starts = commas[:-1] + 1
    lengths = commas[1:] - starts
    if not texts or not are_plain_numbers(characters, is_comma) or lengths.min() == 0:
        return None
    longest = lengths.max()
    if longest > MOST_DIGITS:
        return None

    word_at_each_byte = np.ndarray(len(characters), "<u8", text, strides=(1,))
    # No index is out of range. The mode only spares numpy a copy and its checks.
    numbers = numbers_of_words(word_at_each_byte.take(starts, mode="clip"), lengths)
    if longest > WORD_DIGITS:
        for index in np.flatnonzero(lengths > WORD_DIGITS):
            numbers[index] = int(text[starts[index] : commas[index + 1]])

    commas_after_texts = np.cumsum([len(each) + 1 for each in texts])
    return numbers, np.searchsorted(commas, commas_after_texts).tolist()
