"""Finds and removes characters that a model reads and a person does not see.

Unicode's tag characters can spell a whole instruction, and so can a run of zero-width characters or of
variation selectors. A few of these characters are needed by emoji and by scripts such as Persian and Hindi,
but only one or two at a time, and next to a character of their own kind. Those stay.
"""

import re
from typing import Any

import re2

from gateway.protocol.budget import budget
from gateway.protocol.messages import encode

# Unicode's Default_Ignorable_Code_Point property, and the marks of interlinear annotations.
_INVISIBLE = (
    "[\u00ad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f\u3164"
    "\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufffb\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
)
_FLAGS = "|".join(
    "".join(chr(0xE0000 + ord(letter)) for letter in region) for region in ("gbeng", "gbsct", "gbwls")
)
_NEEDED = "|".join(
    (
        # One joiner, mark of direction or variation selector, after a character that is not ASCII.
        "(?<=[^\x00-\x7f])(?:\ufe0f\u200d|[\u061c\u180b-\u180f\u200c-\u200f\ufe00-\ufe0f])",
        "(?<=[0-9#*])\ufe0f(?=\u20e3)",  # A keycap emoji.
        # A variant form of an ideograph.
        "(?<=[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff])[\U000e0100-\U000e01ef]",
        f"(?<=\U0001f3f4)(?:{_FLAGS})\U000e007f",  # The flags of England, Scotland and Wales.
    )
)
_ANY = re.compile(_INVISIBLE)
_ANY_IN_UTF8 = re2.compile(_INVISIBLE.encode())
"""Several times quicker over a long text."""
# A run stays or goes as a whole, so what is left never joins into a new one.
_HIDDEN_RUN = re.compile(f"(?={_INVISIBLE})(?<!{_INVISIBLE})(?!(?:{_NEEDED})(?!{_INVISIBLE})){_INVISIBLE}+")

_WHOLE_FLAG = re.compile(f"\U0001f3f4(?:{_FLAGS})\U000e007f")
_MEANS_OF_HIDING = {
    "Unicode tag characters": re.compile("[\U000e0000-\U000e007f]"),
    "a bidirectional override": re.compile("[\u202d\u202e]"),
    "a long run of invisible characters": re.compile(f"{_INVISIBLE}{{8}}"),
}

_DATA_KEYS = ("structuredContent", "data")


def is_invisible(character: str) -> bool:
    return _ANY.match(character) is not None


def visible_text(text: str) -> str:
    """Returns the text without its hidden characters. It equals `text` if there are none."""
    if text.isascii() or not _ANY.search(text):
        return text
    return _HIDDEN_RUN.sub("", text)


def invisible_text_in(text: str) -> str | None:
    """Names what could hide an instruction in the text, if anything could.

    A definition is withheld for that, so this passes stray characters that `visible_text` would remove.
    """
    if text.isascii() or not _ANY.search(text):
        return None
    text = _WHOLE_FLAG.sub(" ", text)
    return next((name for name, pattern in _MEANS_OF_HIDING.items() if pattern.search(text)), None)


def visible_json(value: Any, is_data: bool = False) -> Any:
    """Returns the value, or a copy in which each string has lost its hidden characters.

    Within data, such as `structuredContent`, keys lose them too. Elsewhere a member with such a key is left
    out, since it could otherwise turn into a field of the protocol that has not been checked.
    """
    json = encode(value)
    if json.isascii() or not _ANY_IN_UTF8.search(json):
        return value
    return _visible_copy(value, is_data)


def _visible_copy(value: Any, is_data: bool) -> Any:
    if type(value) is str:
        return visible_text(value)
    if type(value) is list:
        return [_visible_copy(item, is_data) for item in value]
    if type(value) is not dict:
        return value
    budget.check()
    members = {}
    for key, item in value.items():
        visible = visible_text(key)
        if visible == key or (is_data and visible not in value):
            members[visible] = _visible_copy(item, is_data or key in _DATA_KEYS)
    return members
