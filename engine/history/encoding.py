"""The store's values are compressed MessagePack, with the field names of the types that they hold."""

import zlib
from collections import Counter
from typing import Any, TypeVar, get_origin

import msgspec
import numpy as np

T = TypeVar("T")
ARRAY_TYPE = "<f4"  # Seven digits are more than any report shows.


def array_bytes(array: np.ndarray) -> bytes:
    return array.astype(ARRAY_TYPE).tobytes()


def from_plain(kind: Any, value: Any) -> Any:
    """Make the two types that MessagePack lacks."""
    return Counter(value) if (get_origin(kind) or kind) is Counter else np.frombuffer(value, ARRAY_TYPE).astype(float)


ENCODER = msgspec.msgpack.Encoder(enc_hook=array_bytes)


def packed(value: object) -> bytes:
    return zlib.compress(ENCODER.encode(value))


def unpacked(data: bytes, kind: type[T]) -> T:
    """Raise a ValueError or a zlib.error for a value that is damaged."""
    return msgspec.msgpack.decode(zlib.decompress(data), type=kind, dec_hook=from_plain)
