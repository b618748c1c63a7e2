"""A shortcut for the commonest find: email addresses in ASCII, with no escape in or beside them.

A result can hold thousands, and the general search spends microseconds on each, in every decoded view. Such
an address reads the same in all views, and can be found from its `@`. A property test holds the two ways to
the same result.
"""

import re
import string
from itertools import repeat

from gateway.output.redaction.detectors import AT_VERSION, CLUES, ESCAPE, FILE_ENDINGS
from gateway.output.redaction.escapes import ESCAPED_LETTER, CheckTime, Edit
from gateway.output.redaction.patterns import compiled_for_bytes

_MARK = b"[redacted:email]"
_NAME_CHARACTERS = (string.ascii_letters + string.digits + "_.+-").encode()
_DOMAIN = re.compile(rb"@(?<=[\w.+-]@)(?:[A-Za-z0-9-]++\.)+(?:xn--[a-z0-9-]+|[A-Za-z]{2,})")
_CHECK_EVERY = 2**14

# The first bytes of a character that is not ASCII, unless it is Chinese or Japanese. A Latin letter never
# shares a name or a label with one of those.
_OTHER_SCRIPT = r"(?:[\xc0-\xe2\xea-\xee\xf0-\xff]|\xef[\x80-\xbb\xbd-\xbf]|\xef\xbc[\xa1-\xbf])"
NOT_PLAIN = "|".join(
    (
        # The name follows another script, an escape or another @, or it may hold an apostrophe.
        rf"(?:{_OTHER_SCRIPT}[\x80-\xbf]*|{ESCAPE}|@|[\w\\;}}'\x80-\xff]')[\w.+-]*@|[\x80-\xff][0-9_.+-]*@",
        # The domain runs into another script, or into an escape that may continue it.
        rf'@[A-Za-z0-9.-]*(?:{_OTHER_SCRIPT}|[%&]|\\+[^"n\\])|@(?:[A-Za-z0-9.-]*[0-9.-])?[\x80-\xff]',
        rf"@[A-Za-z0-9.-]*(?:{'|'.join(map(re.escape, FILE_ENDINGS))})",
        # It may be a line of a diff, a Git remote or a package's version.
        rf"\B[.+-][\w.+-]*@|\bgit@|{AT_VERSION}",
    )
)
"""A pattern of bytes. It matches each bare @ that takes the general search."""
_TAKES_THE_GENERAL_SEARCH = f"{NOT_PLAIN}|{CLUES['email']}|{ESCAPED_LETTER}"


def are_all_plain(text: bytes) -> bool:
    """Whether the other functions here are right for this text."""
    return compiled_for_bytes(_TAKES_THE_GENERAL_SEARCH).search(text) is None


def plain_addresses(text: bytes, check_time: CheckTime) -> list[Edit]:
    finds, searched, next_check = [], 0, _CHECK_EVERY
    for domain in _DOMAIN.finditer(text):
        at, end = domain.span()
        finds.append((searched + len(text[searched:at].rstrip(_NAME_CHARACTERS)), end, _MARK))
        searched = end
        if end > next_check:
            next_check = end + _CHECK_EVERY
            check_time()
    return finds


def with_plain_addresses_marked(text: bytes) -> tuple[bytes, int]:
    """Also returns their number. It takes no care of JSON or YAML in the text."""
    *before_domains, rest = _DOMAIN.split(text)
    before_names = map(bytes.rstrip, before_domains, repeat(_NAME_CHARACTERS))
    return _MARK.join([*before_names, rest]), len(before_domains)
