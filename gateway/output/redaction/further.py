"""Takes out what an outside check has found, after all that the gateway redacts itself."""

import functools
from typing import Any, TypeVar

from gateway.output.redaction.redactor import Redactor
from gateway.protocol.budget import budget
from gateway.protocol.messages import Json

T = TypeVar("T")

_QUICK_TEXTS = 32
"""Preparing the search for more than these takes too long for the event loop."""


class FurtherRedactor(Redactor):
    """Runs another redactor first. The check saw its output, so the check's texts may hold its marks."""

    def __init__(self, first: Redactor, texts: frozenset[str]) -> None:
        super().__init__(frozenset(), ())
        self.given, self.detectors = first.given, first.detectors
        self._first = first
        self._texts_found = texts

    def __reduce__(self) -> tuple[Any, ...]:
        return FurtherRedactor, (self._first, self._texts_found)

    @functools.cached_property
    def _second(self) -> Redactor:
        return redactor_of_texts(self._texts_found)

    def json(self, value: T) -> T:
        return self._second.json(self._first.json(value))

    def counted(self, result: Json, *, may_stay_encoded: bool = False) -> tuple[Json, int]:
        result, first_count = self._first.counted(result)
        result, second_count = self._second.counted(result, may_stay_encoded=may_stay_encoded)
        return result, first_count + second_count

    def data(self, value: T) -> T:
        return self._second.data(self._first.data(value))

    def text(self, text: str) -> str:
        return self._second.text(self._first.text(text))

    def is_plainly_clean(self, value: Any) -> bool:
        return self._first.is_plainly_clean(value) and self._second.is_plainly_clean(value)


def redactor_of_texts(texts: frozenset[str]) -> Redactor:
    """It is not cached, since it serves one call and holds that call's most sensitive parts."""
    if len(texts) > _QUICK_TEXTS:
        budget.use_up()
    of_texts = Redactor(texts, ())
    # So small numbers are searched too: a PIN is one.
    of_texts.has_own_patterns = of_texts.needs_single_values = True
    return of_texts
