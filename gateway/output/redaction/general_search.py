"""The search that is right for any text: it looks in each decoded view, and maps its finds to the source."""

import functools
from collections.abc import Callable, Sequence

from gateway.output.redaction.detectors import OWN_PATTERN, Detector, any_of
from gateway.output.redaction.escapes import (
    BACKSLASH,
    TERMINAL,
    TERMINAL_AS_SPACE,
    CheckTime,
    DecodedText,
    Edit,
    Span,
)
from gateway.output.redaction.marking import is_json
from gateway.output.redaction.secret_finder import SecretFinder

MARK = "[redacted]"

_MARK = MARK.encode()

_Finder = tuple[SecretFinder | Detector, bytes]
"""What to look for, and the mark that replaces it."""


class GeneralSearch:
    """Finds some secrets, and what some detectors look for."""

    def __init__(self, secrets: Sequence[SecretFinder], detectors: Sequence[Detector]) -> None:
        self._given_detectors = tuple(detectors)
        self._secrets: list[_Finder] = [(secret, _MARK) for secret in secrets]
        self._detectors: list[_Finder] = [
            (each, _MARK if each.name == OWN_PATTERN else f"[redacted:{each.name}]".encode())
            for each in detectors
        ]
        self._own_patterns: list[_Finder] = [(each, _MARK) for each in detectors if each.name == OWN_PATTERN]

    @functools.cached_property
    def might_detect(self) -> Callable[[bytes], bool]:
        """Whether any of the detectors could find something. It is slow to compile, and often not needed."""
        return any_of(self._given_detectors)

    def finds(self, views: list[DecodedText], check_time: CheckTime) -> list[Edit]:
        if len(views) == 1:
            text = views[0].text
            return _finds(text, self._secrets + self._worth_trying(self._detectors, text), check_time)
        finds = _SourceFinds(views)
        for depth, view in enumerate(views):
            decoded_next = views[depth + 1].encoding if depth + 1 < len(views) else None
            # Secrets and operators' patterns may themselves hold what looks like an escape of any kind.
            may_be_plain = decoded_next is None or decoded_next.is_ambiguous
            detectors = self._worth_trying(self._detectors if may_be_plain else self._own_patterns, view.text)
            for find in _finds(view.text, self._secrets, check_time):
                finds.add(depth, find, is_secret=True)
            for find in _finds(view.text, detectors, check_time):
                finds.add(depth, find, is_secret=False)
            # A change of colour may fall inside a word, or be all that separates two words.
            if decoded_next is TERMINAL and (spaced := view.decoded(TERMINAL_AS_SPACE)):
                detectors = self._worth_trying(self._detectors, spaced.text)
                for start, end, mark in _finds(spaced.text, self._secrets + detectors, check_time):
                    finds.certain.append((*spaced.to_source(start, end), mark))
        return finds.all()

    def may_find(self, views: list[DecodedText]) -> bool:
        """False only if the detectors find nothing. It is quicker than `finds`, and ignores the secrets."""
        return any(view.encoding is TERMINAL or self.might_detect(view.text) for view in views)

    def _worth_trying(self, detectors: list[_Finder], text: bytes) -> list[_Finder]:
        """Most texts hold nothing, and one search for all the detectors can tell."""
        return detectors if len(detectors) < 2 or self.might_detect(text) else []


def _finds(text: bytes, finders: list[_Finder], check_time: CheckTime) -> list[Edit]:
    finds = []
    for finder, mark in finders:
        for start, end in finder.spans(text):
            check_time()
            if end > start:
                finds.append((start, end, mark))
    return finds


class _SourceFinds:
    """Collects the finds of all views as spans of the source, and judges those that start in an escape."""

    def __init__(self, views: list[DecodedText]) -> None:
        self._views = views
        self.certain: list[Edit] = []
        """The finds that do not start inside an escape."""
        self._doubtful: list[tuple[int, Edit]] = []
        """The other finds, each with the end of the escape, or of what looks like one, in which it starts."""

    def add(self, depth: int, find: Edit, *, is_secret: bool) -> None:
        start, end, mark = find
        in_source = (*self._views[depth].to_source(start, end), mark)
        for view in self._views[depth + 1 :]:
            if escape := view.escape_around(start):
                if is_secret or self._may_be_plain_text(view, escape, mark):
                    assert view.parent
                    self._doubtful.append((view.parent.to_source(*escape)[1], in_source))
                return
            start, end = view.from_parent(start, end)
            if start >= end:
                break
        self.certain.append(in_source)

    def _may_be_plain_text(self, view: DecodedText, escape: Span, mark: bytes) -> bool:
        """Whether a find that starts inside this escape counts, because the escape may not be one.

        A secret may follow the backslash in a Windows path, as in `C:\\token1234`. That does not hold for the
        built-in detectors: `\\n@app.route` is a line of code, and no address.
        """
        if view.encoding is BACKSLASH and escape[1] - escape[0] == 2 and mark == _MARK:
            return view is not self._views[1] or not self._source_is_json
        return view.encoding.is_ambiguous

    @functools.cached_property
    def _source_is_json(self) -> bool:
        return is_json(self._views[0].text)

    def all(self) -> list[Edit]:
        """Where something was also found just after a doubtful escape, the escape is not replaced."""
        starts = {start for start, _, _ in self.certain} if self._doubtful else set()
        return self.certain + [
            (after if after in starts and after < end else start, end, mark)
            for after, (start, end, mark) in self._doubtful
        ]
