"""The `tools` or `prompts` of one policy."""

from collections.abc import Iterator

from gateway.config.reader import ConfigError, Located
from gateway.policy import patterns
from gateway.policy.document import Verdict
from gateway.policy.entries import Context, Entry
from gateway.protocol.messages import ListKind

MAX_CACHED_NAMES = 20_000
MAX_CACHED_NAME_LENGTH = 128


class NameTable:
    """Finds the entry for a name: the exact one, or else the first pattern that matches."""

    def __init__(self, written: dict[Located[str], Verdict], kind: ListKind, context: Context) -> None:
        context = context.for_kind(kind)
        self.entries = [Entry(key.value, key.where, item) for key, item in written.items()]
        # `a, b: deny` and `"^(a|b)": deny` would deny nothing. A prompt's name may be a phrase.
        self._forbidden_characters = set("?[|^," if kind == "tools" else "?[|^")
        self.exact = {entry.key: entry for entry in self.entries if "*" not in entry.key}
        self._patterns: patterns.PatternIndex[Entry] = patterns.PatternIndex()
        self._matched: dict[str, Entry | None] = {}
        for entry in sorted(self.entries, key=lambda entry: not entry.denies):
            try:
                self._add(entry)
            except ValueError as problem:
                raise ConfigError(entry.where, f"{kind}: {entry.key!r} {problem}") from None
        base = context.base_decision()
        # A pattern can refine only a later one, so each entry finds the one that it refines resolved.
        for entry in (*(each for each in reversed(self.entries) if "*" in each.key), *self.exact.values()):
            entry.resolve(self._refined_by(entry), kind, context, base)

    def find(self, name: str) -> Entry | None:
        entry = self.exact.get(name)
        if entry is not None:
            return entry
        if name in self._matched:
            return self._matched[name]
        if not self._patterns:
            return None
        entry = self._first_match(name)
        if len(name) <= MAX_CACHED_NAME_LENGTH:
            if len(self._matched) >= MAX_CACHED_NAMES:
                self._matched.clear()
            self._matched[name] = entry
        return entry

    def _add(self, entry: Entry) -> None:
        if not self._forbidden_characters.isdisjoint(entry.key):
            raise ValueError("is not one name or pattern: the only wildcard is *")
        if "*" in entry.key:
            pattern = patterns.parse(entry.key)
            if not entry.denies and (earlier := self._first_match(patterns.sample(pattern))):
                raise ValueError(shadowed_by(earlier))
            self._patterns.add(pattern, entry)

    def patterns_matching(self, name: str) -> Iterator[Entry]:
        """Yields the patterns that match a name, in order of precedence."""
        return self._patterns.matching(name)

    def _first_match(self, name: str) -> Entry | None:
        return next(self._patterns.matching(name), None)

    def _refined_by(self, entry: Entry) -> Entry | None:
        """Returns the first pattern that covers every name of the entry."""
        if not entry.written_grants or not self._patterns:
            return None
        name = patterns.sample(patterns.parse(entry.key)) if "*" in entry.key else entry.key
        covering = self._patterns.matching(name, skip=lambda other: other is entry)
        return next((other for other in covering if other.can_be_refined), None)


def shadowed_by(earlier: Entry) -> str:
    """Returns the error message for a pattern that an earlier one makes unreachable."""
    order = "a `deny` pattern wins over other patterns" if earlier.denies else "the first pattern wins"
    return (
        f"can never apply: {earlier.key!r} on line {earlier.where.line} covers it, and {order}. Remove one "
        "of the two, or make that one narrower"
    )
