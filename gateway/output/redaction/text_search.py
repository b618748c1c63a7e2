"""Redacts one text, and spares as much of it as it can the general search."""

import functools
from collections.abc import Sequence
from typing import Any

from gateway.output.redaction.detectors import CLUES, OWN_PATTERN, PRIVATE_KEY_CLUE, Detector
from gateway.output.redaction.escapes import ESCAPED_LETTER, CheckTime, Edit, may_have_escapes, views_of
from gateway.output.redaction.excerpts import Excerpt, clue_finder, excerpt_around
from gateway.output.redaction.folded_numbers import FOLDED_CLUES
from gateway.output.redaction.general_search import GeneralSearch
from gateway.output.redaction.marking import ADDRESS_NEEDS_CARE, marked, may_be_yaml
from gateway.output.redaction.patterns import compiled_for_bytes
from gateway.output.redaction.plain_addresses import (
    NOT_PLAIN,
    are_all_plain,
    plain_addresses,
    with_plain_addresses_marked,
)
from gateway.output.redaction.secret_finder import SecretFinder
from gateway.protocol.budget import budget

_SHORT_TEXT = 1024
_LONGEST_SCAN_ON_LOOP = 32 * 2**10
"""A scan for clues cannot be interrupted, and on text that was made to be slow it takes 0.6 ms a KiB."""
_WORDS_IN_DATA = r'"blob":|"mimeType":|;base64,|"uri":|\[redacted'
"""JSON with one of these may have to be redacted value by value. `_MessageWalk._whole` in redactor.py looks
for them only if this matches, so a word that is added there must be added here."""


class SecretSet:
    """A set of secrets, with a quick test that rules out most texts."""

    def __init__(self, secrets: frozenset[str]) -> None:
        self.finders = [SecretFinder(secret) for secret in secrets if secret]
        self._clues = tuple({clue for finder in self.finders for clue in finder.clues})
        self._unbroken_clues = tuple({clue for finder in self.finders for clue in finder.unbroken_clues})
        self._keys = [finder.key for finder in self.finders if finder.key]

    def show_in(self, text: bytes, *, has_escapes: bool) -> bool:
        """Whether the text has a part of one of them, with no letter or digit of that part escaped."""
        for clue in self._clues if has_escapes or 0x0A in text else self._unbroken_clues:
            if text.find(clue) >= 0:
                return True
        return bool(self._keys) and any(key.may_be_in(text) for key in self._keys)


class TextSearch:
    """Redacts single texts, for one set of secrets and detectors.

    Most built-in detectors find a short value, so they search only an excerpt around their clues. A secret,
    a private key or an operator's pattern can span any number of lines, so these search the whole text. So do
    the others where a number may be folded, since an excerpt can lack the words before it.
    """

    def __init__(self, secrets: SecretSet, detectors: Sequence[Detector]) -> None:
        self._secrets = secrets
        names = {each.name for each in detectors}
        self._has_own_patterns = OWN_PATTERN in names
        self._finds_private_keys = "private_key" in names
        self._finds_addresses = "email" in names
        self._finds_long_values = self._finds_private_keys or bool(secrets.finders)
        self._finds_short_values = not names.isdisjoint(CLUES)
        self._all_detectors = GeneralSearch((), detectors)
        short = [each for each in detectors if each.name in CLUES]
        self._in_excerpt = GeneralSearch((), short)
        self._in_excerpt_but_addresses = GeneralSearch((), [each for each in short if each.name != "email"])
        self._in_whole = GeneralSearch(secrets.finders, [each for each in detectors if each not in short])
        self._clues = "|".join([ESCAPED_LETTER, *sorted(CLUES[each.name] for each in short)])
        self._folded_clues = "|".join(FOLDED_CLUES[name] for name in sorted(names) if name in FOLDED_CLUES)
        if self._folded_clues:
            self._clues += f"|{self._folded_clues}"
        if self._finds_addresses:
            self._clues += f"|{NOT_PLAIN}"
        self._first_clues = f"{self._clues}|{ADDRESS_NEEDS_CARE}" if self._finds_addresses else self._clues

    @functools.cached_property
    def _first_look(self) -> Any:
        """Where this does not match, there are at most plain addresses, and marking them breaks no JSON."""
        return clue_finder(self._first_clues)

    @functools.cached_property
    def _first_look_at_data(self) -> Any:
        return clue_finder(f"{self._first_clues}|{_WORDS_IN_DATA}")

    def plain_length(self, json: bytes) -> int:
        """Returns how much of its start is known to hold neither a clue nor any of _WORDS_IN_DATA.

        The scan for clues finds those words at no further cost.
        """
        if not self._finds_short_values:
            return 0
        if len(json) > _LONGEST_SCAN_ON_LOOP:
            budget.use_up()
        first = self._first_look_at_data.search(json)
        return first.start() if first else len(json)

    def redacted(self, text: bytes, check_time: CheckTime, plain_length: int = 0) -> tuple[bytes, int]:
        """Returns the text with its marks, and how many those are."""
        has_escapes = may_have_escapes(text)
        searches_whole = self._finds_long_values and self._shows_long_value(text, has_escapes)
        if self._has_own_patterns and not searches_whole:
            # Data may then come value by value, and one search rules out most values.
            if len(text) < _SHORT_TEXT and not has_escapes and not self._all_detectors.might_detect(text):
                return text, 0
            searches_whole = True

        if self._finds_short_values and len(text) > _LONGEST_SCAN_ON_LOOP:
            budget.use_up()
        first = excerpt = None
        if self._finds_short_values or (has_escapes and not searches_whole):
            first = self._first_look.search(text, plain_length)
        if first:
            check_time()
            excerpt = excerpt_around(clue_finder(self._clues), text, first.start(), check_time)
        if excerpt and not excerpt.is_whole and self._shows_folded_number(text):
            excerpt = Excerpt(text, [(0, len(text))], check_time)
        if excerpt and not searches_whole:  # Escaped letters may have hidden a secret or a key.
            searches_whole = any(self._shows_long_value(view.text) for view in excerpt.views[1:])

        finds: list[Edit] = []
        if searches_whole:
            views = excerpt.views if excerpt and excerpt.is_whole else views_of(text, check_time)
            finds += self._in_whole.finds(views, check_time)
        if excerpt:
            finds += self._short_values(text, excerpt, check_time)
        elif self._finds_addresses and 0x40 in text:  # An @.
            if not (first or finds or may_be_yaml(text)):
                return with_plain_addresses_marked(text)
            finds += plain_addresses(text, check_time)
        return marked(text, finds, check_time) if finds else (text, 0)

    def _short_values(self, text: bytes, excerpt: Excerpt, check_time: CheckTime) -> list[Edit]:
        if not self._finds_addresses:
            return excerpt.finds(self._in_excerpt, check_time)
        if are_all_plain(excerpt.views[0].text):
            search, plain = self._in_excerpt_but_addresses, text
        else:
            search, plain = self._in_excerpt, excerpt.rest()
        return excerpt.finds(search, check_time) + plain_addresses(plain, check_time)

    def _shows_folded_number(self, text: bytes) -> bool:
        return bool(self._folded_clues and compiled_for_bytes(self._folded_clues).search(text))

    def _shows_long_value(self, text: bytes, has_escapes: bool = True) -> bool:
        return self._secrets.show_in(text, has_escapes=has_escapes) or self.shows_private_key(text)

    def shows_private_key(self, text: bytes) -> bool:
        return self._finds_private_keys and text.find(PRIVATE_KEY_CLUE) >= 0
