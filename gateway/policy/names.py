"""The `tools` or `prompts` of one policy."""

from collections.abc import Callable

from gateway.config.reader import ConfigError, Located
from gateway.policy import patterns
from gateway.policy.document import Kind, Verdict
from gateway.policy.entries import Context, Entry

MAX_REMEMBERED_NAMES = 20_000
MAX_REMEMBERED_LENGTH = 128


class NameTable:
    def __init__(self, written: dict[Located[str], Verdict], kind: Kind, context: Context) -> None:
        base = context.base_decision({})
        self.entries = [
            Entry(key.value, key.where, item, kind, context, base) for key, item in written.items()
        ]
        # `a, b: deny` and `"^(a|b)": deny` would deny nothing. A prompt's name may be a phrase.
        self._foreign = set("?[|^," if kind == "tools" else "?[|^")
        self._exact = {entry.key: entry for entry in self.entries if "*" not in entry.key}
        self._patterns: list[tuple[Callable[[str], bool], Entry]] = []
        self._matched: dict[str, Entry | None] = {}
        for entry in sorted(self.entries, key=lambda entry: not entry.denies):
            try:
                self._add(entry)
            except ValueError as problem:
                raise ConfigError(entry.where, f"{kind}: {entry.key!r} {problem}") from None

    def find(self, name: str) -> Entry | None:
        entry = self._exact.get(name)
        if entry is not None or not self._patterns:
            return entry
        if len(name) > MAX_REMEMBERED_LENGTH:
            return self._first_match(name)
        if name not in self._matched:
            if len(self._matched) >= MAX_REMEMBERED_NAMES:
                self._matched.clear()
            self._matched[name] = self._first_match(name)
        return self._matched[name]

    def _add(self, entry: Entry) -> None:
        if not self._foreign.isdisjoint(entry.key):
            raise ValueError("is not one name or pattern: the only wildcard is *")
        if "*" in entry.key:
            pattern = patterns.parse(entry.key)
            if not entry.denies and (earlier := self._first_match(patterns.sample(pattern))):
                raise ValueError(shadowed_by(earlier))
            self._patterns.append((patterns.compiled(pattern), entry))

    def _first_match(self, name: str) -> Entry | None:
        return next((entry for matches, entry in self._patterns if matches(name)), None)


def shadowed_by(earlier: Entry) -> str:
    order = "a `deny` pattern wins over other patterns" if earlier.denies else "the first pattern wins"
    return f"can never apply: {earlier.key!r} on line {earlier.where.line} covers it, and {order}"
