"""JSON text that is too large to copy on the event loop, and the encoding of messages that hold some."""

from pickle import PickleBuffer
from typing import Any, NoReturn, TypeAlias

import msgspec

Piece: TypeAlias = bytes | bytearray | memoryview

_GAP = b"\0"
"""Marks the place of a LargeJson in the text around it. Encoded JSON never holds this byte."""


class LargeJson:
    """A checked and encoded value, which may stand anywhere in a message. Its text is its pieces in a row."""

    __slots__ = ("pieces",)

    def __init__(self, *pieces: Piece) -> None:
        self.pieces = pieces

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def __reduce__(self) -> tuple[Any, ...]:
        return LargeJson, tuple(map(PickleBuffer, self.pieces))


class HoldsLargeJson(Exception):
    """`encode_if_small` has met a LargeJson."""


def joined(value: object) -> msgspec.Raw:
    """An encoder's hook, which copies a LargeJson into the text around it."""
    return msgspec.Raw(b"".join(_pieces_of(value)))


def _pieces_of(value: object) -> tuple[Piece, ...]:
    if type(value) is not LargeJson:
        raise TypeError(f"{type(value).__name__} cannot be encoded")
    return value.pieces


def _refuse(value: object) -> NoReturn:
    raise HoldsLargeJson


encode_if_small = msgspec.json.Encoder(decimal_format="number", enc_hook=_refuse).encode
"""Raises HoldsLargeJson if the value needs `encode_in_pieces`."""


def encode_in_pieces(value: Any) -> list[Piece]:
    """Returns the JSON text in pieces. Those of a LargeJson are not copied."""
    left_out: list[tuple[Piece, ...]] = []

    def leave_gap(large: object) -> msgspec.Raw:
        left_out.append(_pieces_of(large))
        return msgspec.Raw(_GAP)

    text = msgspec.json.Encoder(decimal_format="number", enc_hook=leave_gap).encode(value)
    first, *others = text.split(_GAP)
    pieces: list[Piece] = [first]
    for large, following in zip(left_out, others, strict=True):
        pieces += [*large, following]
    return pieces
