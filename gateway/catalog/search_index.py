"""Ranks tools by how well they fit a query, with SQLite's FTS5. It blocks, so use it from a thread."""

import functools
import re
import sqlite3
import threading
import unicodedata
import weakref
from collections.abc import Callable, Sequence

from gateway.policy.arguments.declared import declared_arguments
from gateway.protocol.messages import Json, object_at

MAX_FIELD_LENGTH = 2000
"""Characters of a description, and of all the arguments together, that are searched."""
MAX_QUERY_TERMS = 32
MAX_CANDIDATES = 1000
"""About this many tools are scored for a query. In a longer list, they are those with its rarer words."""
MAX_SCORED_TERMS = 12
"""In such a list, only this many of a query's words count: the rarest, which weigh the most."""

_REMEMBERED_RUNS, _REMEMBERED_TERMS = 20_000, 256
_WEIGHTS = {"name": 8, "summary": 4, "details": 2, "arguments": 1}
"""How much a word counts in each part of a tool. The summary is its title and its first sentence."""
_SCORE = f"bm25(tools, {', '.join(map(str, _WEIGHTS.values()))})"

_UNSPACED = r"\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\uf900-\ufaff"
"""Chinese, Japanese and Korean, in which a space does not mark where a word ends."""
_UNSPACED_RUN = re.compile(rf"[{_UNSPACED}]+")
_RUN = re.compile(rf"[{_UNSPACED}]+|[^\W_{_UNSPACED}]+")
_CAMEL_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|\n|。")
_FUNCTION_WORDS_TEXT = """
    a about an and any are as at be been by can could do does for from has have how i if in into is it its
    me my of on or our please should so than that the their them then there these they this those to us was
    we were what when where which while who will with would you your
"""
_FUNCTION_WORDS = frozenset(_FUNCTION_WORDS_TEXT.split())


def words_of(text: str) -> list[str]:
    """Splits `getUser` and `get_user` alike. FTS5 then reduces English words to their stems."""
    return _spaced(text, _words_in_run).split()


def _spaced(text: str, words_in_run: Callable[[str], str]) -> str:
    return " ".join(map(words_in_run, _RUN.findall(unicodedata.normalize("NFKC", text))))


def _words_in_run(run: str) -> str:
    """Takes letters and digits with nothing between them, and returns their words with spaces between."""
    if _UNSPACED_RUN.match(run):
        # Most Chinese words have two characters, and some have one.
        return " ".join([*run, *(run[n : n + 2] for n in range(len(run) - 1))])
    parts = _CAMEL_BOUNDARY.split(run)
    if len(parts) > 1:
        parts.append(run)  # People also write GitHub as github.
    return " ".join(word for word in map(str.lower, parts) if word not in _FUNCTION_WORDS)


class SearchIndex:
    """The index of one list of tools."""

    def __init__(self, tools: Sequence[Json]) -> None:
        self._size = len(tools)
        self._positions = {tool["name"]: position for position, tool in enumerate(tools)}
        self._lock = threading.Lock()
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        # The terms that take longest to count are the common ones, which recur in queries too.
        self._count = functools.lru_cache(_REMEMBERED_TERMS)(functools.partial(_count_tools, self._database))
        columns = ", ".join(_WEIGHTS)
        self._database.execute(
            f"CREATE VIRTUAL TABLE tools USING fts5({columns}, content='', tokenize='porter unicode61')"
        )
        words_in_run = functools.lru_cache(_REMEMBERED_RUNS)(_words_in_run)  # Most words recur.
        with self._database:
            rows = (
                (position, *(_spaced(text, words_in_run) for text in _fields_of(tool)))
                for position, tool in enumerate(tools)
            )
            self._database.executemany(f"INSERT INTO tools (rowid, {columns}) VALUES (?, ?, ?, ?, ?)", rows)
            self._database.execute("INSERT INTO tools (tools) VALUES ('optimize')")

    def search(self, query: str, limit: int) -> list[int]:
        """Returns the positions of the best tools in the list, the best first."""
        ranked = self._ranked(query, limit)
        named = self._positions.get(query.strip())
        return ranked if named is None else list(dict.fromkeys([named, *ranked]))[:limit]

    def _ranked(self, query: str, limit: int) -> list[int]:
        # A word has only letters and digits, so in quotes it cannot be taken for FTS5's own syntax.
        terms = [f'"{word}"' for word in dict.fromkeys(words_of(query))][:MAX_QUERY_TERMS]
        with self._lock:
            narrowing, values = "", {}
            if self._size > MAX_CANDIDATES:
                counts = {term: count for term in terms if (count := self._count(term))}
                terms = sorted(counts, key=counts.__getitem__)[:MAX_SCORED_TERMS]
                # The + makes this a filter. Without it, SQLite would run the whole query for each row.
                narrowing = "AND +rowid IN (SELECT rowid FROM tools WHERE tools MATCH :rare)"
                values["rare"] = " OR ".join(self._rarest(terms, counts, limit))
            if not terms:
                return []
            # A word that is common in descriptions may be rare in names, so names are also scored alone.
            values["all"] = " OR ".join([*terms, *map(_in_names, terms)])
            rows = self._database.execute(
                f"SELECT rowid FROM tools WHERE tools MATCH :all {narrowing} "
                f"ORDER BY {_SCORE}, rowid LIMIT :limit",
                values | {"limit": limit},
            )
            return [position for (position,) in rows]

    def _rarest(self, terms: list[str], counts: dict[str, int], at_least: int) -> list[str]:
        """Returns the terms that choose the candidates. One that is too common may still choose by names."""
        rarest, total = [], 0
        for term in terms:
            count = counts[term]
            if total + count > MAX_CANDIDATES and total + (named := self._count(_in_names(term))) >= at_least:
                term, count = _in_names(term), named
            # Words that are all common leave no choice, and then the first is used however common it is.
            if total >= at_least and total + count > MAX_CANDIDATES:
                break
            rarest.append(term)
            total += count
        return rarest


def _count_tools(database: sqlite3.Connection, term: str) -> int:
    """Returns how many have the term, but stops counting once that is far too many."""
    counting = "SELECT count(*) FROM (SELECT 1 FROM tools WHERE tools MATCH ? LIMIT ?)"
    count: int = database.execute(counting, (term, MAX_CANDIDATES * 3 // 2)).fetchone()[0]
    return count


def _in_names(term: str) -> str:
    return f"name: {term}"


def _fields_of(tool: Json) -> list[str]:
    description = str(tool.get("description", ""))[:MAX_FIELD_LENGTH].strip()
    first_sentence, *details = _SENTENCE_END.split(description, maxsplit=1)
    title = str(tool.get("title") or object_at(tool, "annotations").get("title") or "")[:MAX_FIELD_LENGTH]
    arguments = " ".join(
        f"{name} {schema.get('description', '')}" if isinstance(schema, dict) else name
        for name, schema in declared_arguments(tool).items()
    )
    return [tool["name"], f"{title} {first_sentence}", "".join(details), arguments[:MAX_FIELD_LENGTH]]
