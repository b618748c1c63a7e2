"""What a policy's `redact` can name: a kind of sensitive text, or the operator's own pattern."""

import ipaddress
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Self

import msgspec
import re2

from gateway.config.reader import nearest
from gateway.output.redaction.folded_numbers import FOLDED_PATTERNS, folded_spans
from gateway.output.redaction.patterns import compiled

OWN_PATTERN = "pattern"
FILE_ENDINGS = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".avif", ".service")
AT_VERSION = r"@\d+\.\d+\.\d+[.-]"

_ANCHOR = re.compile(r"(?<!\[)\^|\$|\\[Az]")
_SPACE_IN_PATTERN = re.compile(r" |\\s|\\x20|:space:|:blank:")
_AT_VERSION = re.compile(AT_VERSION)
_ADDED_DATE = re.compile(r"\+(?:19|20)\d\d-(?:0\d|1[0-2])-[0-3]\d(?!\d)")
_FRAME_IN_CODE = re.compile(r"""-----[^-]+-----\s*["'`]""")
_PART_OF_KEY = re.compile(r"[A-Za-z0-9+/]{32}")
_UNDERSCORE = ord("_")
_APOSTROPHE_ENDS = b"'\x99"  # The last byte of the straight one and of the curly one.

# The first digits of each scheme's numbers, and the lengths that it issues.
_CARD_SCHEMES = {
    "Visa": ("4", (16, 19)),
    "Mastercard": ("5[1-5]|222[1-9]|22[3-9]|2[3-6]|27[01]|2720", (16,)),
    "American Express": ("3[47]", (15,)),
    "Diners Club": ("30[0-59]|3[689]", (14, 16)),
    "JCB": ("352[89]|35[3-8]", (16, 19)),
    "Mir": ("220[0-4]", (16, 19)),
    "UnionPay": ("62", (16, 17, 18, 19)),
    "Discover, Maestro, RuPay and others": ("5[06-8]|6", (16, 19)),
}
_CARD_NUMBER = re.compile(
    "|".join(
        f"(?={start})[0-9]{{{length}}}" for start, lengths in _CARD_SCHEMES.values() for length in lengths
    )
)
_DOUBLED = str.maketrans("0123456789", "0246813579")
# A form writes a space as a plus, and a page as a no-break space.
_SPACE = r" +\x{a0}\x{202f}"
_LAST_GROUP = re.compile(rb"(?:[ +]|\xc2\xa0|\xe2\x80\xaf)[0-9A-Z]*\Z")


def _is_card(text: str) -> bool:
    # A program that holds the number as a float may print it as 4.111111111111111e+15.
    digits = f"{Decimal(text):f}" if "." in text and text[-1].isdigit() else re.sub("[^0-9]", "", text)
    if not _CARD_NUMBER.fullmatch(digits):
        return False
    return sum(map(int, digits[-1::-2] + digits[-2::-2].translate(_DOUBLED))) % 10 == 0


def _is_iban(text: str) -> bool:
    text = re.sub("[^0-9A-Z]", "", text)
    return len(text) >= 15 and int("".join(str(int(sign, 36)) for sign in text[4:] + text[:4])) % 97 == 1


def _is_email(text: str) -> bool:
    """`logo@2x.png` and `react@18.2.0.patch` are the names of files."""
    return not text.endswith(FILE_ENDINGS) and not _AT_VERSION.search(text)


def _is_phone(text: str) -> bool:
    """In a diff, `+2026-01-15` is a line that was added."""
    return not _ADDED_DATE.match(text)


def _is_private_key(text: str) -> bool:
    """A program that reads keys has their first and last lines as strings, with only code between them."""
    return not _FRAME_IN_CODE.match(text) or _PART_OF_KEY.search(text) is not None


def _is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _address_in(data: bytes, start: int, end: int) -> tuple[int, int]:
    """The address in a match. The span is empty for `+@app.route` in a diff, and for `git@host.com:a/b`."""
    if data[start - 1] in _APOSTROPHE_ENDS and start > 1:
        start = _start_of_name(data, start, end)
    while data[start] in b"+-.":
        start += 1
    is_remote = data.startswith(b"git@", start) and _REMOTE_PATH.match(data, end)
    return (end if is_remote or data.startswith(b"@", start) else start), end


def _start_of_name(data: bytes, start: int, end: int) -> int:
    """Where an address starts whose name has an apostrophe. `start` is that of `brien@` in `o'brien@`."""
    if not data[start - 2 : start - 1].isalpha() and data[start - 2 : start] not in (b"''", b"\x80\x99"):
        return start
    before = data[max(start - 64, 0) : start].decode(errors="ignore")
    name = _BEFORE_APOSTROPHE.search(before)
    if name is None or _STRING_PREFIX.fullmatch(name[1]):
        return start
    if data[end : end + 1] == b"'" and not before[: name.start()].endswith("'"):
        return start  # The apostrophe opens a string, as in LIKE'ann@example.com'.
    return start - len(name[0].encode())


_REMOTE_PATH = re.compile(rb"[:/][\w~]")
_BEFORE_APOSTROPHE = re.compile(r"([A-Za-z\u00c0-\u024f0-9_.+-]*[A-Za-z])(?:''?|\u2019)\Z")
_STRING_PREFIX = re.compile(r"[bfrtu]|[bf]r|r[bf]|[BELN]")  # As in Python's b'...' and SQL's N'...'.

# These scripts put no space between words, so an address in Latin letters may touch the text around it.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\x{30fc}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Hangul}"
_OTHER_SCRIPTS = (
    r"\p{Cyrillic}\p{Greek}\p{Armenian}\p{Georgian}\p{Hebrew}\x{620}-\x{669}\x{66e}-\x{6d3}\p{Ethiopic}"
    r"\x{900}-\x{963}\x{966}-\x{dff}"  # The scripts of India and Sri Lanka, without their full stops.
)
_LETTERS = rf"\p{{Latin}}\x{{300}}-\x{{36f}}{_OTHER_SCRIPTS}"
_LABELS = rf"(?:[{_LETTERS}\d-]+\.|[{_UNSPACED}\d-]+\.)+"
_UNSPACED_TOP_LEVEL = "中国|中國|香港|台灣|台湾|新加坡|公司|网络|网址|在线|한국|コム|みんな|ไทย"
_EMAIL = (
    rf"[{_LETTERS}\d_.+-]+@(?:{_LABELS}(?:xn--[a-z0-9-]+|[A-Za-z]{{2,}}|{_UNSPACED_TOP_LEVEL})"
    rf"|(?:[{_OTHER_SCRIPTS}\d-]+\.)+[{_OTHER_SCRIPTS}]{{2,}})"
    # In those scripts a mention such as @john.doe touches the word before it, so fewer endings count.
    rf"|[{_UNSPACED}\d_.+-]+@{_LABELS}(?:(?:com|net|org|edu|gov|[a-z]{{2}})\b|{_UNSPACED_TOP_LEVEL})"
)
# To `\b` an underscore is part of a word, but `w2_078-05-1120.pdf` holds a number all the same.
_EDGE = r"(?:\b|_)"
# YAML and pprint may break the line at any space.
_KEY_FRAME = r"-----{} (?:[A-Z0-9]+ ){{0,4}}PRIVATE KEY(?: BLOCK)?-----".replace(" ", r"[\s+\\']+")
# A key whose end was cut off. Its lines may follow a line number, a file's name or the sign of a diff.
_NEXT_LINE = r'\r?\n[^\n",]*'
_KEY_HEADERS = rf'(?:{_NEXT_LINE}(?:Proc-Type|DEK-Info|Version|Comment): [^\n"]*)*{_NEXT_LINE}'
_START_OF_KEY = rf"(?:{_KEY_HEADERS})?(?:{_NEXT_LINE}[A-Za-z0-9+/=]{{60,}}|\s+[A-Za-z0-9+/=]{{16,}})+"
_API_KEYS = (
    rf"(?:AKIA|ASIA)[A-Z0-9]{{16}}{_EDGE}",
    r"gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{22,}|glpat-[\w-]{20,}",
    r"sk-(?:ant|proj|svcacct|admin)-[\w-]{20,}|sk-[A-Za-z0-9]{20,}",
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}",
    r"xox[abeprs]-[A-Za-z0-9-]{10,}",
    r"AIza[\w-]{35}",
    r"(?:npm|hf|ntn)_[A-Za-z0-9]{30,}",
    r"SG\.[\w-]{22}\.[\w-]{43}",
)
# Where a pattern has a group, that is the find and the rest is context.
_PATTERNS = {
    "email": _EMAIL,
    "credit_card": r"(?:^\.?|[^0-9A-Za-z.]|\D\.)([2-6]\.\d{12,18}[eE]\+?1[3-8]|[2-6]\d{3}(?:\d{10,15}"
    rf"|(?:[{_SPACE}-]\d{{4}}){{3}}(?:[{_SPACE}]\d{{3}})?|[{_SPACE}-]\d{{6}}[{_SPACE}-]\d{{4,5}}))"
    rf"(?:[eE][+-]?0+)?{_EDGE}",
    "phone": r"(?:\+[1-9](?:[ \x{a0}\x{202f}.-]?\(?\d\)?){7,14}|(?:\B|_)\+[1-9](?:[+.-]?\(?\d\)?){7,14}"
    rf"|(?:\([2-9]\d\d\)[{_SPACE}]?|{_EDGE}[2-9]\d\d[.-])\d{{3}}[.-]\d{{4}}){_EDGE}",
    "ssn": rf"{_EDGE}\d{{3}}-\d{{2}}-\d{{4}}{_EDGE}",
    "iban": rf"{_EDGE}[A-Z]{{2}}\d\d(?:[{_SPACE}]?[A-Z0-9]{{4}}){{2,7}}"
    rf"(?:[{_SPACE}]?[A-Z0-9]{{1,3}})?{_EDGE}",
    "ip_address": _EDGE
    + r"(?:\d{1,3}(?:\.\d{1,3}){3}|(?i:[23f][0-9a-f]{3}(?::[0-9a-f]{0,4}){1,6}:[0-9a-f]{1,4}))"
    + _EDGE,
    "jwt": _EDGE + r"eyJ[\w-]{8,}\.[\w-]*(?:\.[\w-]*){1,3}\w",
    "private_key": _KEY_FRAME.format("BEGIN")
    + rf"(?:(?:-?[^-])*-?{_KEY_FRAME.format('END')}|{_START_OF_KEY})",
    "api_key": rf"{_EDGE}(?:{'|'.join(_API_KEYS)})",
}
ESCAPE = r"[\\%&][\w\\%&#;{}]*"
"""Matches any run of escapes, apart from the punctuation in one such as `\\.`, and much else."""
_GAP = r"(?:[ +.()-]|\xc2\xa0|\xe2\x80\xaf)"
_ESCAPE_START = r'(?:[%&][\w#\\%&]|\\+[^"nrt\\])'  # Of any but a quote, a line break or a tab.
_ESCAPE_IN_NUMBER = rf"\d{_GAP}*(?:%\d|\\+{_GAP}|{_ESCAPE_START}(?:[\w\\%&#;{{}}]|{_GAP})*\d)"
# A clue counts only digits of any kind, and stops counting at an escape. Otherwise RE2 has to follow so many
# possible matches at once that some texts take it a hundred times as long.
CLUES = {
    # An escaped @. A bare one is left to the caller.
    "email": r"%40|(?:[\\%#][xXuU]|\{)0*40|#0*64|commat",
    "credit_card": rf"\d{{14}}|\d\.\d{{12}}|\d{{4}}{_GAP}(?:\d{{4}}{_GAP}\d{{4}}|\d{{6}}){_GAP}\d{{4}}"
    rf"|{_ESCAPE_IN_NUMBER}",
    "phone": rf"(?:\+|{ESCAPE})\d(?:{_GAP}*\d){{7}}|\d{{3}}{_GAP}+\d{{3}}[.-]\d{{4}}|{_ESCAPE_IN_NUMBER}",
    "ssn": rf"\d{{3}}-\d\d-\d{{4}}|{_ESCAPE_IN_NUMBER}",
    "iban": rf"[A-Z]{{2}}\d\d{_GAP}?(?:[A-Z0-9]{{4}}{_GAP}?(?:[A-Z0-9]{{4}}|[\\%&])|[\\%&])",
    "ip_address": rf"\d(?:\.\d{{1,3}}){{3}}|{_ESCAPE_IN_NUMBER}"
    rf"|(?i:[0-9a-f]{{4}}(?::[0-9a-f]{{0,4}}:|(?::[0-9a-f]{{0,4}})?{_ESCAPE_START}))",
    "jwt": "eyJ",
    "api_key": r"A[KS]IA|AIza|(?:gh[pousr]|github|glpat|[sr]k|xox[a-z]|npm|hf|ntn|SG)"
    + _ESCAPE_START
    + r"|(?:gh[pousr]|npm|hf|ntn)_[A-Za-z0-9]|github_pat|glpat-|xox[a-z]-|SG\.|[sr]k_(?:live|test)"
    r"|sk-(?:ant|proj|svcacct|admin|[A-Za-z0-9]{20})",
}
"""Patterns of bytes. Each find shows its detector's clue, however its punctuation is escaped, as long as its
letters and digits are not."""
PRIVATE_KEY_CLUE = b"PRIVATE"
_CHECKS: dict[str, Callable[[str], bool]] = {
    "email": _is_email,
    "credit_card": _is_card,
    "phone": _is_phone,
    "iban": _is_iban,
    "private_key": _is_private_key,
    "ip_address": _is_ip_address,
}


class Detector(msgspec.Struct, frozen=True, order=True):
    """One entry of a policy's `redact`."""

    name: str
    pattern: str

    @classmethod
    def parse(cls, text: str) -> Self:
        if len(text) < 3 or text[0] != "/" or text[-1] != "/":
            if text not in _PATTERNS:
                raise ValueError(f"{text!r} is neither a /pattern/ nor a detector{nearest(text, _PATTERNS)}")
            return cls(text, _PATTERNS[text])
        try:
            if compiled(text[1:-1], groups=False).search(b""):
                raise ValueError(f"{text} matches the empty text")
        except re2.error as error:
            raise ValueError(
                f"{text} is not an RE2 pattern: {error.args[0].decode(errors='replace')}"
            ) from None
        return cls(OWN_PATTERN, text[1:-1])

    @property
    def may_be_anchored(self) -> bool:
        """Whether an operator's pattern may match only at the start or the end of a value."""
        return self.name == OWN_PATTERN and _ANCHOR.search(self.pattern) is not None

    @property
    def reads_plus_as_space(self) -> bool:
        """A form writes a space as a plus. The built-in patterns allow for that themselves."""
        return self.name == OWN_PATTERN and _SPACE_IN_PATTERN.search(self.pattern) is not None

    def spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Its finds in UTF-8 text. A near miss gives an empty span, so that the caller can check the time."""
        yield from self._spans(data)
        if self.reads_plus_as_space and b"+" in data:
            yield from self._spans(data.replace(b"+", b" "))
        if self.name in FOLDED_PATTERNS and b"\n" in data:
            yield from folded_spans(self.name, data, self._spans)

    def _spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        pattern, check = compiled(self.pattern, groups=self.name != OWN_PATTERN), _CHECKS.get(self.name)
        group, is_email = pattern.groups, self.name == "email"
        position = 0
        while position < len(data):
            for match in pattern.finditer(data, position):
                start, end = match.span(group)
                matched_until = match.end() if group else end
                if is_email:
                    start, end = _address_in(data, start, end)
                elif self.name != OWN_PATTERN:
                    start, end = self._without_underscores(data, start, end)
                # A number in groups may be followed by a group that is no part of it.
                while check and end > start and not check(data[start:end].decode()):
                    last_group = _LAST_GROUP.search(data, start, end)
                    end = last_group.start() if last_group else start
                yield start, end
                if not is_email and end != matched_until:
                    position = max(end, start + 1)  # Another find may start in what was given back.
                    break
            else:
                return

    def _without_underscores(self, data: bytes, start: int, end: int) -> tuple[int, int]:
        """Gives back the underscores that `_EDGE` matched. A token may end in one of its own."""
        if data[start] == _UNDERSCORE:
            start += 1
        if data[end - 1] == _UNDERSCORE:
            is_token = self.name in ("jwt", "api_key") and not data.startswith((b"AKIA", b"ASIA"), start)
            if not is_token:
                end -= 1
        return start, end


def any_of(detectors: tuple[Detector, ...]) -> Callable[[bytes], bool]:
    """Returns a function that says whether any of them could find something in a text."""
    if not detectors:
        return lambda data: False
    if any(r"\Q" in each.pattern for each in detectors):  # It may quote the patterns that follow.
        return lambda data: True
    patterns = [each.pattern for each in detectors]
    patterns += [FOLDED_PATTERNS[each.name] for each in detectors if each.name in FOLDED_PATTERNS]
    try:
        search = compiled("|".join(f"(?:{pattern})" for pattern in patterns), groups=False).search
    except re2.error:  # Patterns that are valid alone may be too large together.
        return lambda data: True
    if any(each.reads_plus_as_space for each in detectors):
        return lambda data: bool(search(data) or (b"+" in data and search(data.replace(b"+", b" "))))
    return lambda data: search(data) is not None
