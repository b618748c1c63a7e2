"""Patterns with `*`. They are matched by RE2, so in linear time."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import re2

T = TypeVar("T")

ANYTHING = "\ue000"
"""A private-use character. No pattern contains it, so only a wildcard matches it."""


class Wildcard(NamedTuple):
    """A part of a pattern that matches a run of characters, or exactly one if it does not repeat."""

    stops: str = ""
    """The characters that it does not match."""
    repeats: bool = True


Pattern: TypeAlias = tuple[str | Wildcard, ...]
"""Single characters and wildcards."""

_ANY_TEXT = Wildcard()
_STARS = re.compile(r"(\*+)")
_ALWAYS_COMPILES = 256
"""A pattern that is longer is compiled at once, so that RE2's refusal of it is a load error."""
_CROWDED = 4
_PIECE_LENGTH = 8


def parse(text: str, *, one: str = "", two: str = "") -> Pattern:
    """Parses a pattern. `one` holds the characters that `*` does not match, and `two` those for `**`."""
    pattern: list[str | Wildcard] = []
    for piece in _STARS.split(text):
        if piece.startswith("*"):
            pattern.append(Wildcard(one if piece == "*" else two))
        else:
            pattern += piece
    return tuple(pattern)


def with_stars(template: str) -> str:
    """Puts `*` in place of each variable of a URI template, and of each reference such as `{user}`."""
    return re.sub(r"\$?\{[^{}]*\}", "*", template)


def compiled(pattern: Pattern) -> Callable[[str], bool]:
    """Returns a function that says whether a whole text matches the pattern."""
    # A call of RE2 costs microseconds, and compiling far more. Most texts are settled without either.
    runs = _literal_runs(pattern)
    if len(runs) == 2 and pattern[-1] == _ANY_TEXT:
        return lambda text: text.startswith(runs[0])
    longest = max(runs, key=len)
    expression = _expression(pattern) if len(pattern) > _ALWAYS_COMPILES else None

    def matches(text: str) -> bool:
        nonlocal expression
        if longest not in text or not all(run in text for run in runs):
            return False
        expression = expression or _expression(pattern)
        return expression.fullmatch(text.encode(errors="replace")) is not None

    return matches


def require_compilable(pattern: Pattern) -> None:
    """Raises ValueError if `compiled` would, so that a caller can put that off until it is needed."""
    if len(pattern) > _ALWAYS_COMPILES:
        compiled(pattern)


def _expression(pattern: Pattern) -> Any:
    source = "".join(
        (f"[^{token.stops}]*" if token.stops else ".*") if isinstance(token, Wildcard) else re2.escape(token)
        for token in pattern
    )
    options = re2.Options()
    options.dot_nl, options.log_errors = True, False
    try:
        return re2.compile(source.encode(), options)
    except re2.error:
        raise ValueError("this pattern is too long; shorten it") from None


def _literal_runs(pattern: Pattern) -> list[str]:
    """Returns the text before, between and after the wildcards."""
    return "".join([token if type(token) is str else "*" for token in pattern]).split("*")


class LiteralIndex(Generic[T]):
    """Values in order, each for a pattern. A look-up returns a few, among them all whose pattern matches.

    A pattern is filed under the text that it starts or ends with. If many share both, as `db://*/a/*` and
    `db://*/b/*` do, it is filed under a piece of its text that few others have.
    """

    def __init__(self) -> None:
        self._by_start: dict[int, dict[str, list[int]]] = {}
        self._by_end: dict[int, dict[str, list[int]]] = {}
        self._by_piece: dict[int, dict[str, list[int]]] = {}
        self.values: list[T] = []

    def add(self, runs: list[str], value: T) -> None:
        """`runs` is the pattern's text before, between and after its wildcards."""
        if len(runs[0]) >= len(runs[-1]):
            table, key = self._by_start, runs[0]
        else:
            table, key = self._by_end, runs[-1]
        if len(_filed(table, key)) >= _CROWDED and any(runs):
            table, key = self._by_piece, self._rarest_piece(runs)
        table.setdefault(len(key), {}).setdefault(key, []).append(len(self.values))
        self.values.append(value)

    def _rarest_piece(self, runs: list[str]) -> str:
        rarest, fewest = "", len(self.values) + 1
        for run in sorted(filter(None, runs), key=len, reverse=True):
            for start in range(max(len(run) - _PIECE_LENGTH, 0), -1, -1):
                piece = run[start : start + _PIECE_LENGTH]
                count = len(_filed(self._by_piece, piece))
                if count == 0:
                    return piece
                if count < fewest:
                    rarest, fewest = piece, count
        return rarest

    def candidates(self, *texts: str) -> list[T]:
        """Returns the values whose pattern may match any of the texts, in the order they were added."""
        positions: set[int] = set()
        searched = ""
        for text in texts:
            for length, table in self._by_start.items():
                positions.update(table.get(text[:length], ()))
            for length, table in self._by_end.items():
                positions.update(table.get(text[-length:], ()))
            if text in searched:
                continue
            searched = text
            for length, table in self._by_piece.items():
                for piece in table.keys() & {text[start : start + length] for start in range(len(text))}:
                    positions.update(table[piece])
        return [self.values[position] for position in sorted(positions)]


class PatternIndex(Generic[T]):
    """Patterns in order, each with a value. A look-up tries only a few of them."""

    def __init__(self) -> None:
        self._index: LiteralIndex[tuple[Callable[[str], bool], T]] = LiteralIndex()

    def __len__(self) -> int:
        return len(self._index.values)

    def add(self, pattern: Pattern, value: T) -> None:
        self._index.add(_literal_runs(pattern), (compiled(pattern), value))

    def matching(self, text: str, skip: Callable[[T], bool] | None = None) -> Iterator[T]:
        """Yields the values of the patterns that match, in the order in which they were added."""
        for matches, value in self._index.candidates(text):
            if not (skip and skip(value)) and matches(text):
                yield value


def _filed(table: dict[int, dict[str, list[int]]], key: str) -> list[int]:
    return table.get(len(key), {}).get(key, [])


def sample(pattern: Pattern) -> str:
    """Returns the most general text that fits. Another pattern that matches it covers this one."""
    return "".join([token if isinstance(token, str) else _general_text(token) for token in pattern])


@functools.cache
def _general_text(wildcard: Wildcard) -> str:
    return ANYTHING.join(["", *(stop for stop in "/?" if stop not in wildcard.stops), ""])


def common_text(first: Pattern, second: Pattern) -> str | None:
    """Returns a text that both patterns match, or None. It searches over pairs of positions in them."""
    texts = {(0, 0): ""}
    pending = [(0, 0)]
    while pending:
        i, j = place = pending.pop()
        if place == (len(first), len(second)):
            return texts[place]
        a, b = (first[i] if i < len(first) else ""), (second[j] if j < len(second) else "")
        steps = []
        if _repeats(a):
            steps.append(((i + 1, j), ""))
        if _repeats(b):
            steps.append(((i, j + 1), ""))
        character = a if isinstance(a, str) else b if isinstance(b, str) else ANYTHING
        if character and _takes(a, character) and _takes(b, character):
            steps.append(((i if _repeats(a) else i + 1, j if _repeats(b) else j + 1), character))
        for following, added in steps:
            if following not in texts:
                texts[following] = texts[place] + added
                pending.append(following)
    return None


@functools.lru_cache(maxsize=4096)
def path_matcher(text: str) -> Callable[[str], bool]:
    """Compiles an `except` pattern. It matches a path that ends in `/` if that or a parent folder fits."""
    pattern: list[str | Wildcard] = [] if text.startswith("/") else [Wildcard()]
    segments = [segment for segment in text.split("/") if segment not in ("", ".")]
    while segments[-1:] == ["**"]:
        segments.pop()
    for segment in segments:
        pattern += [Wildcard()] if segment == "**" else ["/", *parse(segment, one="/")]
    return compiled((*pattern, "/", Wildcard()))


def _repeats(token: str | Wildcard) -> bool:
    return isinstance(token, Wildcard) and token.repeats


def _takes(token: str | Wildcard, character: str) -> bool:
    return character not in token.stops if isinstance(token, Wildcard) else token == character
