"""Takes credentials, and what a policy's detectors find, out of what a backend sends."""

import binascii
import functools
import operator
import re
import time
from decimal import Decimal
from typing import Any, TypeVar

import msgspec

from gateway.output.content import holds_base64, texts_of, with_note, with_parsed_structure
from gateway.output.redaction.detectors import OWN_PATTERN, Detector
from gateway.output.redaction.escapes import ESCAPED_LETTER, may_have_escapes, views_of
from gateway.output.redaction.general_search import MARK as MARK
from gateway.output.redaction.general_search import GeneralSearch
from gateway.output.redaction.patterns import compiled_for_bytes
from gateway.output.redaction.secret_finder import BESIDE
from gateway.output.redaction.text_search import SecretSet, TextSearch
from gateway.protocol.budget import budget
from gateway.protocol.errors import Failure
from gateway.protocol.messages import Json, decode, encode, without
from gateway.protocol.schemas import Schema

T = TypeVar("T")

MAX_SECONDS = 3.0
"""Processor time for one message. Each find costs microseconds, and a message may hold millions."""
MAX_REDACTORS = 1024
SECONDS_BETWEEN_CHECKS = 0.001

_WITHHELD = (
    "The tool did run, but its structured result was withheld: once redacted, it does not fit its schema."
)
# Under these keys the backend's own data begins, and nothing is the protocol's.
_PAYLOADS = {"structuredContent", "data", "input", "arguments"}
_PROTOCOL_IDS = {"taskId", "elicitationId", "progressToken", "toolUseId"}
# An operator's pattern could match the protocol's own words. No built-in detector does.
_PROTOCOL_FIELDS = {
    *("jsonrpc", "method", "resultType", "type", "mimeType", "role", "audience", "level", "mode", "format"),
    *("status", "cacheScope", "createdAt", "lastUpdatedAt", "lastModified"),
    *_PROTOCOL_IDS,
}
_USUAL_WORDS = ("content", "type", "text", "resultType", "complete", "isError", "structuredContent")
_PROTOCOL_KEY = re.compile(r"[A-Za-z_$]{1,32}|io\.modelcontextprotocol/[A-Za-z-]{1,32}")
_PROTOCOL_VALUE = re.compile(r"[\w.:;=/+-]{1,128}")
_DATA_URI = re.compile(r"data:[^,]{0,128};base64,")
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a]")
# A call to RE2 costs more than all else for a short value, whose escapes are mostly quotes and line breaks.
_SHORT_VALUE = 256
_ESCAPED_CODE = re.compile(rb"[%&]|\\[uUxe0-2]|\xc2\x9b")
_MARK_IN_URI = r'"uri":"(?:[^"\\]|\\.)*\[redacted'
_LONG_TEXT = 1024
_NUMBERS = (int, float, Decimal)
_SMALL_NUMBER = 10**7
"""Only an operator's pattern can match a number up to this one."""
_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Redactor:
    """Redacts JSON values and texts. What it returns depends on its arguments alone."""

    def __init__(self, secrets: frozenset[str], detectors: tuple[Detector, ...]) -> None:
        self.given = secrets
        """The secrets as text."""
        self.secrets = SecretSet(secrets)
        self.has_short_secrets = any(BESIDE in secret for secret in secrets)
        self.detectors = detectors
        built_in = [each for each in detectors if each.name != OWN_PATTERN]
        self.has_own_patterns = len(built_in) < len(detectors)
        self.everything = TextSearch(self.secrets, detectors)
        self.all_but_own_patterns = TextSearch(self.secrets, built_in)
        self.secrets_only = TextSearch(self.secrets, ())
        self.own_patterns_only = GeneralSearch((), [each for each in detectors if each.name == OWN_PATTERN])
        self.needs_single_values = self.has_short_secrets or any(each.may_be_anchored for each in detectors)
        """An operator's pattern may be anchored to a value's ends, and a short secret is known by its key."""
        self.clean_words = {
            word for word in _USUAL_WORDS if not self.secrets.show_in(word.encode(), has_escapes=False)
        }
        """The protocol's own words that need no search."""
        self.knows_text_blocks = {"type", "text"} <= self.clean_words and not self.has_short_secrets
        """Whether a text block can hold something only in its text."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker makes its own, and keeps it for the next job."""
        return redactor, (self.given, self.detectors)

    def json(self, value: T) -> T:
        """The same object if nothing is found. Raises Failure if it takes over MAX_SECONDS."""
        if self.is_plainly_clean(value):
            return value
        redacted: T = _MessageWalk(self).value(value, protocol=True)
        return redacted

    def data(self, value: T) -> T:
        """Like `json`, for a value in which no key is a protocol field, such as a call's arguments."""
        if self.is_plainly_clean(value):
            return value
        redacted: T = _MessageWalk(self).value(value, protocol=False)
        return redacted

    def is_plainly_clean(self, value: Any) -> bool:
        """A quick test. Base64 and escaped letters could hide a secret, so they fail it."""
        if self.detectors or not self.given:
            return not self.detectors
        text = encode(value)
        if _may_hold_base64(text):
            return False
        has_escapes = may_have_escapes(text)
        may_have_codes = has_escapes and (len(text) > _SHORT_VALUE or _ESCAPED_CODE.search(text))
        if may_have_codes and compiled_for_bytes(ESCAPED_LETTER).search(text):
            return False
        return not self.secrets.show_in(text, has_escapes=has_escapes)

    def text(self, text: str) -> str:
        try:
            return _MessageWalk(self).text(text, self.everything)
        except Failure:
            return MARK

    def counted(self, result: Json, *, may_stay_encoded: bool = False) -> tuple[Json, int]:
        """Like `json`, and says how many values were redacted.

        With `may_stay_encoded`, the members of `structuredContent` may come back as JSON text, which spares
        parsing them and encoding them again. `with_parsed_structure` undoes that.
        """
        if self.is_plainly_clean(result):
            return result, 0
        walk = _MessageWalk(self, result.get("structuredContent") if may_stay_encoded else None)
        redacted = walk.value(result, protocol=True)
        return redacted, walk.marks

    def tool_result(self, result: Json, output_schema: Schema | None) -> tuple[Json, int]:
        """Like `counted` with `may_stay_encoded`. It withholds data that no longer fits its schema."""
        redacted, count = self.counted(result, may_stay_encoded=True)
        if not output_schema or redacted.get("structuredContent") is result.get("structuredContent"):
            return redacted, count
        structured = with_parsed_structure(redacted).get("structuredContent")
        if output_schema.surely_accepts(structured):
            return redacted, count
        if not texts_of(redacted):
            redacted = with_note(redacted, encode(structured).decode())
        return with_note(without(redacted, "structuredContent"), _WITHHELD) | {"isError": True}, count


@functools.lru_cache(MAX_REDACTORS)
def redactor(secrets: frozenset[str], detectors: tuple[Detector, ...]) -> Redactor:
    return Redactor(secrets, detectors)


def _may_hold_base64(json: bytes) -> bool:
    return (
        json.find(b'"blob":') >= 0
        or (json.find(b'"mimeType":') >= 0 and json.find(b'"data":') >= 0)
        or (0x3B in json and json.find(b";base64,") >= 0)
    )


def _is_worth_encoding(value: Any) -> bool:
    """Not so for `{"result": TEXT}`, in which SDKs repeat a tool's text. Encoding adds a layer of escapes."""
    if type(value) is dict:
        return len(value) > 1 or str not in map(type, value.values())
    return type(value) is list


class _MessageWalk:
    """One walk over one message. Each step returns the object it was given if it finds nothing."""

    def __init__(self, redactor: Redactor, may_stay_encoded: Any = None) -> None:
        self.marks = 0
        """How many have been put in so far."""
        self._redactor = redactor
        self._may_stay_encoded = may_stay_encoded
        # Reading processor time is a system call, so a quick walk never does.
        self._next_check = time.monotonic() + SECONDS_BETWEEN_CHECKS
        self._deadline = 0.0
        self._clean_keys: set[str] = set()
        self._seen: dict[str | int, tuple[str, str, int]] = {}
        """Strings, each with its redacted form and its number of marks."""
        self._may_search_whole = not redactor.needs_single_values

    def _check_time(self) -> None:
        now = time.monotonic()
        if now < self._next_check:
            return
        self._next_check = now + SECONDS_BETWEEN_CHECKS
        budget.check()
        spent = time.thread_time()
        self._deadline = self._deadline or spent + MAX_SECONDS
        if spent >= self._deadline:
            raise Failure("redaction", "The backend did answer, but with too much to redact. Ask for less.")

    def value(self, value: Any, *, protocol: bool) -> Any:
        if type(value) is str:
            return self._string(value)
        if protocol and type(value) is dict and len(value) == 2 and self._redactor.knows_text_blocks:
            text = value.get("text")
            if type(text) is str and value.get("type") == "text":
                redacted = self._string(text)
                return value if redacted is text else {**value, "text": redacted}
        self._check_time()
        if not self._redactor.detectors and self._redactor.is_plainly_clean(value):
            return value
        if not protocol and self._may_search_whole and _is_worth_encoding(value):
            return self._whole(value)
        if type(value) is dict:
            return self._object(value, protocol)
        if type(value) is list:
            items = [self.value(item, protocol=protocol) for item in value]
            if self._redactor.has_short_secrets:  # As in ["--password", "admin"].
                for position in range(1, len(value)):
                    if self._is_short_secret(value[position - 1], value[position]):
                        self.marks += items[position] is value[position]
                        items[position] = MARK
            return value if all(map(operator.is_, items, value)) else items
        return self._number(value, protocol) if type(value) in _NUMBERS else value

    def _string(self, text: str) -> str:
        # Hashing a long text takes a good part of the time of searching it.
        key = text if len(text) < _LONG_TEXT else len(text)
        seen = self._seen.get(key)
        if seen and seen[0] == text:
            self.marks += seen[2]
            return text if seen[1] is seen[0] else seen[1]
        marks_before, uri = self.marks, _DATA_URI.match(text)
        redacted = self._base64(text, uri.end()) if uri else self.text(text, self._redactor.everything)
        self._seen[key] = (text, redacted, self.marks - marks_before)
        return redacted

    def _whole(self, data: Any) -> Any:
        """Searches a backend's own data as one JSON text, which is ten times quicker than value by value."""
        text, search = encode(data), self._redactor.all_but_own_patterns
        plain_length = search.plain_length(text)
        is_plain = plain_length == len(text)
        if not is_plain and _may_hold_base64(text):
            return self._value_by_value(data)
        if self._redactor.has_own_patterns and self._own_pattern_may_match(text):
            return self._value_by_value(data)
        redacted, marks = search.redacted(text, self._check_time, plain_length)
        if not marks:
            return data
        if not is_plain and (
            # A key that held a mark already would replace one that has got the same mark.
            text.find(b"[redacted") >= 0
            or (text.find(b'"uri":') >= 0 and compiled_for_bytes(_MARK_IN_URI).search(redacted))
        ):
            return self._value_by_value(data)
        if self._redactor.everything.shows_private_key(text):  # Its pattern could span two values.
            return self._value_by_value(data)
        self.marks += marks
        if data is self._may_stay_encoded and type(data) is dict:
            return _split_object(redacted)
        return decode(redacted)

    def _own_pattern_may_match(self, json: bytes) -> bool:
        """A match here may span two values, so it shows only that they need a search one by one."""
        views = views_of(json, self._check_time)
        if any(view.text.find(b'\\"') >= 0 for view in views[1:]):
            return True  # A backslash that ends a value would be decoded with the quote after it.
        return self._redactor.own_patterns_only.may_find(views)

    def _value_by_value(self, data: Any) -> Any:
        """No part of it is tried as a whole, since that would take quadratic time."""
        self._may_search_whole = False
        redacted = self.value(data, protocol=False)
        self._may_search_whole = True
        return redacted

    def _number(self, number: int | float | Decimal, protocol: bool) -> Any:
        """A number that holds a find becomes a string."""
        if -_SMALL_NUMBER <= number <= _SMALL_NUMBER and (protocol or not self._redactor.has_own_patterns):
            return number
        written = encode(number).decode()
        redacted = self.text(written, self._redactor.everything)
        return number if redacted is written else redacted[redacted.index("[") : redacted.index("]") + 1]

    def _object(self, value: Json, protocol: bool) -> Json:
        copy: Json = {}
        changed = False
        clean_keys = self._redactor.clean_words if protocol else self._clean_keys
        for key, item in value.items():
            new_key = key if key in clean_keys else self._key(key, protocol)
            new_item = self._field(value, key, protocol)
            changed = changed or new_key is not key or new_item is not item
            # Two keys may have become the same mark.
            copy[f"{new_key} {len(copy)}" if new_key in copy else new_key] = new_item
        return copy if changed else value

    def _key(self, key: str, protocol: bool) -> str:
        if key in self._clean_keys:
            return key
        detect = not (protocol and _PROTOCOL_KEY.fullmatch(key))
        redacted = self.text(key, self._redactor.everything if detect else self._redactor.secrets_only)
        if detect and redacted is key:
            self._clean_keys.add(key)
        return redacted

    def _field(self, parent: Json, key: str, protocol: bool) -> Any:
        item = parent[key]
        if self._redactor.has_short_secrets:
            # As in {"DB_PASSWORD": "admin"} and in {"name": "DB_PASSWORD", "value": "admin"}.
            names = [key, *parent.values()] if key in ("value", "Value") else [key]
            if any(self._is_short_secret(name, item) for name in names):
                self.marks += 1
                return MARK
        if type(item) is not str:
            if protocol and key == "audience" and item in (["user"], ["assistant"], ["user", "assistant"]):
                return item
            return self.value(item, protocol=protocol and key not in _PAYLOADS)
        if protocol and key in _PROTOCOL_FIELDS and item in self._redactor.clean_words:
            return item
        if holds_base64(parent, key):
            redacted = self._base64(item, 0)
            if protocol and ("uri" in parent or parent.get("type") in ("image", "audio")):
                return redacted
            # Anywhere else the key proves nothing, and a card number is valid base64 too.
            return self.text(redacted, self._redactor.everything)
        if protocol and key in _PROTOCOL_FIELDS and _PROTOCOL_VALUE.fullmatch(item):
            if key in _PROTOCOL_IDS or (len(item) < 16 and item.isalpha()):
                return self.text(item, self._redactor.secrets_only)
            return self.text(item, self._redactor.all_but_own_patterns)
        redacted = self._string(item)
        # Clients parse a URI, and a bracket may not stand in most of its parts.
        if key == "uri" and redacted is not item:
            return re.sub(r"\[(redacted)[:\w]*\]", r"\1", redacted)
        return redacted

    def _is_short_secret(self, name: object, value: object) -> bool:
        if type(name) is not str or type(value) not in (str, int):
            return False
        text = str(value)
        return len(text) < 16 and f"{name}{BESIDE}{text}" in self._redactor.given

    def _base64(self, text: str, start: int) -> str:
        """Detectors see it only if it holds text. Secrets are taken out of anything."""
        try:
            data = binascii.a2b_base64(text[start:].replace("\n", "").replace("\r", ""), strict_mode=True)
        except ValueError:
            return self.text(text, self._redactor.everything)
        redacted, marks = data, 0
        if not data.startswith(b"%PDF") and not _CONTROL_BYTE.search(data):
            redacted, marks = self._redactor.everything.redacted(data, self._check_time)
        elif self._redactor.secrets.show_in(data, has_escapes=True):
            # Any large binary has what looks like an escaped letter, so that alone is no reason to search.
            redacted, marks = self._redactor.secrets_only.redacted(data, self._check_time)
        if marks:
            self.marks += marks
            text = text[:start] + binascii.b2a_base64(redacted, newline=False).decode()
        return self.text(text, self._redactor.secrets_only)

    def text(self, text: str, search: TextSearch) -> str:
        self._check_time()
        redacted, marks = search.redacted(text.encode(), self._check_time)
        self.marks += marks
        return redacted.decode(errors="replace") if marks else text
