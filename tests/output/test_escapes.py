"""Properties of redaction over generated documents and encodings."""

import html
import json
import os
import re
from decimal import Decimal
from urllib.parse import quote, quote_plus, unquote

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gateway.output.redaction import escapes
from gateway.output.redaction.detectors import Detector
from gateway.output.redaction.redactor import MARK, redactor
from gateway.protocol.errors import Failure

SECRET = 'Zq81/hT4+x"w0é\\Lm&N7 vB2'
KINDS = ("email", "credit_card", "phone", "ssn", "iban", "ip_address", "jwt", "private_key", "api_key")
REDACTOR = redactor(frozenset({SECRET}), tuple(map(Detector.parse, (*KINDS, r"/\bEMP-\d{6}\b/"))))
CARD = "[redacted:credit_card]"
SENSITIVE = [
    ("josé.o+x@mail.example.com", "email"),
    ("4111111111111111", "credit_card"),
    ("3782 822463 10005", "credit_card"),
    ("5555-5555-5555-4444", "credit_card"),
    ("+44 20 7946 0958", "phone"),
    ("(415) 555-0132", "phone"),
    ("078-05-1120", "ssn"),
    ("GB82 WEST 1234 5698 7654 32", "iban"),
    ("192.0.2.1", "ip_address"),
    ("2001:db8::8a2e:370:7334", "ip_address"),
    ("eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl", "jwt"),
    ("-----BEGIN PRIVATE KEY-----\n" + "QUJD+/Ef" * 4 + "\n-----END PRIVATE KEY-----", "private_key"),
    ("ghp_" + "a1" * 18, "api_key"),
    ("EMP-123456", r"/\bEMP-\d{6}\b/"),
    (SECRET, ""),
]
MARKS = {text: f"[redacted:{kind}]" if kind in KINDS else MARK for text, kind in SENSITIVE}
PROPERTY = settings(
    derandomize=True, deadline=None, database=None, max_examples=int(os.environ.get("FUZZ_EXAMPLES", 150))
)


def json_escaped(text, **options):
    return json.dumps(text, **options)[1:-1]


def unescaped_json(text):
    return json.loads(f'"{text}"')


def go_escaped(text):
    text = json_escaped(text, ensure_ascii=False).replace("/", "\\/")
    return text.replace("<", "\\u003c").replace(">", "\\u003e").replace("&", "\\u0026")


def each_as_unicode_escape(text):
    return "".join(f"\\u{ord(c):04X}" if ord(c) < 0x10000 else json_escaped(c) for c in text)


def octal_escaped(text):
    return "".join(
        c if c.isascii() and c.isalnum() else "".join(f"\\{b:03o}" for b in c.encode()) for c in text
    )


def unescaped_octal(text):
    return re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), text.encode()).decode()


def javascript_escaped(text):
    units = memoryview(text.encode("utf-16")[2:]).cast("H")
    escaped = (f"%{unit:02X}" if unit < 256 else f"%u{unit:04X}" for unit in units)
    return re.sub("%(3[0-9]|[46][1-9A-F]|[57][0-9A])", lambda match: unquote(match[0]), "".join(escaped))


def unescaped_javascript(text):
    units = re.sub("%u(....)|%(..)", lambda match: chr(int(match[1] or match[2], 16)), text)
    return units.encode("utf-16", "surrogatepass").decode("utf-16")


# Each encoder, with the decoder that a reader would use.
ENCODINGS = [
    (json_escaped, unescaped_json),
    (go_escaped, unescaped_json),
    (each_as_unicode_escape, unescaped_json),
    (lambda text: quote(text, safe=""), unquote),
    (lambda text: "".join(f"%{byte:02x}" for byte in text.encode()), unquote),
    (html.escape, html.unescape),
    (lambda text: "".join(c if c.isalnum() or c < " " else f"&#{ord(c)};" for c in text), html.unescape),
    (lambda text: "".join(c if c < " " else f"&#x{ord(c):X};" for c in text), html.unescape),
    (lambda text: "".join(c if c.isalnum() or c < " " else f"&#{ord(c):09};" for c in text), html.unescape),
    (octal_escaped, unescaped_octal),
    (javascript_escaped, unescaped_javascript),
]
encodings = st.lists(st.sampled_from(ENCODINGS), max_size=3)
WORDS = [
    "order",
    "né",
    "😀",
    '"',
    "\\ ",
    "<td>",
    "a&b",
    "50% off",
    "1767225600000",
    "C:\\dir",
    "{",
    "'",
    "\n",
]
prose = st.lists(st.sampled_from(WORDS), max_size=4).map(" ".join)
separators = st.sampled_from([" ", "\n", "\t", '"', "“", ">", "=", ",", "\xa0", "😀"])
sensitive = st.sampled_from(sorted(MARKS))


def encoded(text, chain):
    for encode, _ in chain:
        text = encode(text)
    return text


def decoded(text, chain):
    for _, decode in reversed(chain):
        text = decode(text)
    return text


@PROPERTY
@given(prose, separators, st.sampled_from(SENSITIVE), separators, prose, encodings)
def test_a_reader_who_decodes_sees_the_mark_and_all_else_as_it_was(before, left, found, right, after, chain):
    value, kind = found
    # Alone too, so that no other detector's clue is what has the text decoded.
    alone = redactor(frozenset(), (Detector.parse(kind),)) if kind else redactor(frozenset({SECRET}), ())
    text = encoded(f"x {before}{left}{value}{right}and {after}", chain)
    for each in (alone, REDACTOR):
        [redacted] = each.json([text])
        assert decoded(redacted, chain) == f"x {before}{left}{MARKS[value]}{right}and {after}"


@PROPERTY
@given(sensitive, st.data(), encodings)
def test_a_value_is_found_when_each_character_is_escaped_in_its_own_way(value, data, chain):
    spellings = [str, json_escaped, quote, html.escape, each_as_unicode_escape, "\x1b[1;31m{}\x1b[m".format]
    # A bare backslash or ampersand would make another text of the escape that follows it.
    choices = (st.sampled_from([quote] if c in "\\&" else spellings) for c in value)
    mixed = "".join(data.draw(choice)(c) for choice, c in zip(choices, value, strict=True))
    redacted = decoded(REDACTOR.json(encoded(f"it is {mixed} now", chain)), chain)
    assert redacted.replace("\x1b[1;31m", "").replace("\x1b[m", "") == f"it is {MARKS[value]} now"


@PROPERTY
@given(prose, encodings)
def test_text_with_nothing_to_hide_is_not_touched(text, chain):
    text = encoded(text, chain)
    assert REDACTOR.text(text) is text


class Number(str):
    """A JSON number as it is written."""


class Nested:
    """A document that is held in a string."""

    def __init__(self, value, style):
        self.value, self.style = value, style


CARD_NUMBERS = ["4111111111111111", "-4111111111111111", "4111111111111111.0", "4.111111111111111e+15"]
CARD_NUMBERS += ["4111111111111111E0", "-4111111111111111.00e-0"]
OTHER_NUMBERS = ["0", "-1.5e-7", "0.4111111111111111", "4111111111111112", "4222222222222", "1E400"]
strings = st.deferred(
    lambda: prose | st.builds("{} {} {}".format, prose, sensitive, st.sampled_from(["", "é", '"']))
)
styles = st.tuples(st.sampled_from([json_escaped, go_escaped]), st.sampled_from(["", " ", "\n  "]))
scalars = st.one_of(strings, st.sampled_from([None, True, *map(Number, CARD_NUMBERS + OTHER_NUMBERS)]))


def containers(members):
    return st.one_of(st.lists(members, max_size=3), st.dictionaries(strings, members, max_size=3))


documents = containers(
    st.recursive(
        scalars, lambda inner: containers(inner) | st.builds(Nested, containers(inner), styles), max_leaves=6
    )
)


def written(value, style):
    escape, space = style
    if isinstance(value, Number):
        return value
    if isinstance(value, Nested):
        return f'"{escape(written(value.value, value.style))}"'
    if isinstance(value, list):
        return "[" + f",{space}".join(written(item, style) for item in value) + "]"
    if isinstance(value, dict):
        pairs = (f'"{escape(key)}":{space}{written(item, style)}' for key, item in value.items())
        return "{" + f",{space}".join(pairs) + "}"
    return f'"{escape(value)}"' if isinstance(value, str) else json.dumps(value)


def parsed(text):
    return json.loads(text, parse_int=Number, parse_float=Number)


def hidden(text):
    for value, mark in MARKS.items():
        text = text.replace(f" {value} ", f" {mark} ")
    return text


def assert_redacted(original, result):
    if isinstance(original, Nested):
        assert_redacted(original.value, parsed(result))
    elif isinstance(original, list):
        for old, new in zip(original, result, strict=True):
            assert_redacted(old, new)
    elif isinstance(original, dict):
        for (old_key, old), (new_key, new) in zip(original.items(), result.items(), strict=True):
            assert new_key == hidden(old_key) or new_key.rpartition(" ")[0] == hidden(old_key)
            assert_redacted(old, new)
    elif isinstance(original, Number):
        assert result == (CARD if original in CARD_NUMBERS else original)
        assert type(result) is (str if original in CARD_NUMBERS else Number)
    else:
        assert result == (hidden(original) if isinstance(original, str) else original)


@PROPERTY
@given(documents, styles, st.sampled_from([[], [], [], ENCODINGS[3:4], ENCODINGS[5:6]]))
@example({"a 192.0.2.1 ": "one", "a 2001:db8::8a2e:370:7334 ": "two"}, (json_escaped, ""), [])
def test_a_document_keeps_its_shape_and_every_other_value(document, style, chain):
    redacted = REDACTOR.text(encoded(written(document, style), chain))
    assert_redacted(document, parsed(decoded(redacted, chain)))


@PROPERTY
@given(st.lists(documents, min_size=2, max_size=3), st.sampled_from(["\n", "\r\n"]))
def test_json_lines_keep_their_shape(lines, line_break):
    text = line_break.join(["Found:", *(written(line, (json_escaped, " ")) for line in lines)])
    assert_redacted(lines, [parsed(line) for line in REDACTOR.text(text).split(line_break)[1:]])


yaml_strings = st.lists(
    st.sampled_from(["bob@example.com", "078-05-1120", "it's", "(work)", "né", "a,b", "#1", "x" * 70]),
    min_size=1,
    max_size=4,
).map(" ".join)
yaml_values = st.recursive(
    yaml_strings,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(yaml_strings, inner, max_size=3),
    max_leaves=6,
)


def assert_redacted_yaml(original, result):
    if isinstance(original, str):
        expected = original.replace("bob@example.com", "[redacted:email]")
        expected = expected.replace("078-05-1120", "[redacted:ssn]")
        assert result in (expected, [expected[1:-1]])  # A mark alone is read as a list.
    else:
        values = (each.values() if isinstance(each, dict) else each for each in (original, result))
        for old, new in zip(*values, strict=True):
            assert_redacted_yaml(old, new)


@PROPERTY
@given(yaml_values, st.sampled_from([False, None]))
def test_yaml_keeps_its_shape(value, flow_style):
    document = {"root": [value], "end": {}}
    text = yaml.safe_dump(document, default_flow_style=flow_style, allow_unicode=True, sort_keys=False)
    redacted = REDACTOR.text(text)
    assert_redacted_yaml(document, yaml.safe_load(redacted))
    assert json.loads(REDACTOR.text(json.dumps([text]))) == [redacted]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("owner: {} (work)\n", "owner: '{} (work)'\n"),
        ("a: 1\nb: &b {} isn't", "a: 1\nb: &b '{} isn''t'"),
        ("{}: admin\n", "'{}': admin\n"),
        ("owner: {}\nnote: ask {} first\n", None),
        ("note: |\n  {} wrote\n", None),
        ("Error: {} is not known", None),
        ("Error: {} is not known\nTry again.", None),
    ],
)
def test_yaml_is_quoted_only_where_it_would_not_parse(text, expected):
    text, expected = (
        text.replace("{}", "bob@example.com"),
        (expected or text).replace("{}", "[redacted:email]"),
    )
    assert REDACTOR.text(text) == expected
    assert REDACTOR.text(json.dumps([text])) == json.dumps([expected])


GREEDY = [r"/\d+/", r"/\S+/", r'/"[^"]*"/', r"/[a-z]{2}/", r"/\\./", r"/(?s).{7}/", r"/:.*/", r"/[0\\]/"]


def assert_same_shape(original, result):
    if isinstance(original, list | dict):
        assert type(result) is type(original)
        values = (each.values() if isinstance(each, dict) else each for each in (original, result))
        for old, new in zip(*values, strict=True):
            assert_same_shape(old, new)
    elif isinstance(original, Nested):
        assert_same_shape(original.value, parsed(result))
    else:
        assert not isinstance(result, list | dict)


@PROPERTY
@given(st.lists(documents, min_size=1, max_size=2), st.sampled_from(GREEDY))
def test_no_pattern_of_an_operators_breaks_a_document(lines, pattern):
    text = "\n".join(written(line, (json_escaped, " ")) for line in lines)
    redacted = redactor(frozenset(), (Detector.parse(pattern),)).text(text)
    assert_same_shape(lines, [parsed(line) for line in redacted.split("\n")])


@PROPERTY
@given(st.lists(st.sampled_from([*'\\"/nubé0\n', "\\\\", "\\u00e9", "\\ud83d", "\\ude00", "\\u005c"])))
def test_the_fast_decoder_agrees_with_the_map_of_offsets(pieces):
    text = "".join(pieces).encode()
    if view := escapes.DecodedText(text, lambda: None).decoded(escapes.BACKSLASH):
        expected = escapes.BACKSLASH.pattern.sub(lambda match: escapes.BACKSLASH.decode(match[1]), text)
        assert view.text == expected
        assert view.to_parent(0, len(view.text)) == (0, len(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r'"card \u201c4111111111111111\u201d"', rf'"card \u201c{CARD}\u201d"'),
        (r"\u003ctd\u003e078-05-1120", r"\u003ctd\u003e[redacted:ssn]"),
        (r'{"to": "jos\u00e9@example.com"}', '{"to": "[redacted:email]"}'),
        ('{"card": 4111111111111111.0}', f'{{"card": "{CARD}"}}'),
        ("card\x1b[31m4111111111111111\x1b[0mends", f"card\x1b[31m{CARD}\x1b[0mends"),
        (r"\033[1m078-05-1120 \e[1m078-05-1120", r"\033[1m[redacted:ssn] \e[1m[redacted:ssn]"),
        ("q=a%20bob%40example.com&r=%20bob@example.com", "q=a%20[redacted:email]&r=%20[redacted:email]"),
        (quote_plus("pay 4111 1111 1111 1111 now"), f"pay+{CARD}+now"),
        ("4111&nbsp;1111&nbsp;1111&nbsp;1111", CARD),
        ("LIKE '%4111111111111111%' OR '%078-05-1120%'", f"LIKE '%{CARD}%' OR '%[redacted:ssn]%'"),
        (r"b'jos\xc3\xa9@example.com' first\_last@example.com", "b'[redacted:email]' [redacted:email]"),
        (r"C:\123-45-6789 C:\378282246310005", rf"C:\[redacted:ssn] C:\{CARD}"),
        ("bob&#64example.com bob&#00000064;example.com", "[redacted:email] [redacted:email]"),
        ("a=1&ghp_" + "a1" * 18 + ";", "a=1&[redacted:api_key];"),
        ("%" + "25" * 300 + "20078-05-1120", "%" + "25" * 300 + "20[redacted:ssn]"),
        ('{"a": NaN, "b": "\\ud800", "c": 4111111111111111}', f'{{"a": NaN, "b": "\\ud800", "c": "{CARD}"}}'),
        ('So:\n{\n  "a": 4111111111111111\n}\nDone', f'So:\n{{\n  "a": "{CARD}"\n}}\nDone'),
        ('{"a":\x1b[0;39m4111111111111111\x1b[0m}', f'{{"a":\x1b[0;39m"{CARD}"\x1b[0m}}'),
        (r'"import app\n@app.route logo@2x.png 4.111111111111112e+15"', None),
    ],
)
def test_text_as_programs_write_it(text, expected):
    assert REDACTOR.text(text) == (expected or text)


@pytest.mark.parametrize(
    "escape",
    [
        *(r"\342\200\234", r"\240", r"\v", r"\a", "%A0", "%93", "%u201c", "&nbsp", "&quot", "&#000000034;"),
        *("\x1b7", "\x1bM", "\x1b]8;;\x1b\\", "\x9b1m", r"\u009b1m", r"\e7", r"\0338"),
    ],
)
def test_a_value_is_found_after_any_escape(escape):
    for value in ("078-05-1120", "4111111111111111", "ghp_" + "a1" * 18):
        assert REDACTOR.text(f"a{escape}{value}") == f"a{escape}{MARKS[value]}"


@pytest.mark.parametrize("middle", [r"\153", "%u006b", "&#107", "&#x00000006b", "k\x9b1m", "k\x1b7"])
def test_a_secret_is_found_with_any_escape_inside(middle):
    assert redactor(frozenset({"tokyo1234"}), ()).json([f"to{middle}yo1234"]) == [MARK]


def test_what_only_looks_like_an_escape_hides_nothing():
    redact = redactor(frozenset({"token1234", "41abcdef9"}), (Detector.parse(r"/temp-\d+/"),))
    assert redact.text(r"C:\token1234\temp-12 %41abcdef9") == rf"C:\{MARK}\{MARK} %{MARK}"
    assert redact.text(r'["\temp-12"]') == r'["\temp-12"]'


def test_a_find_is_placed_rightly_after_very_many_escapes():
    start = "%20" * 140_000
    assert REDACTOR.text(f"{start}078-05-1120%20") == f"{start}[redacted:ssn]%20"


def test_text_that_is_escaped_too_deeply_is_not_sent():
    text = "%41"
    for _ in range(escapes.MAX_LAYERS):
        text = text.replace("%", "&#37;", 1) if text[0] == "%" else text.replace("&", "%26", 1)
    with pytest.raises(Failure, match="too deeply escaped"):
        REDACTOR.json([text])


def test_numbers_in_structured_content():
    cards = [4111111111111111, -4111111111111111, 4111111111111111.0, Decimal("4111111111111111.00")]
    assert REDACTOR.data(cards) == [CARD] * 4
    pins = redactor(frozenset(), (Detector.parse(r"/\b\d{4}\b/"),))
    result = {"ttlMs": 1234, "structuredContent": {"pin": 1234, "n": 12}}
    assert pins.json(result) == {"ttlMs": 1234, "structuredContent": {"pin": MARK, "n": 12}}


def with_check_digit(start, length):
    digits = start.ljust(length - 1, "1")
    total = sum(sum(divmod(int(digit) * (2 - at % 2), 10)) for at, digit in enumerate(reversed(digits)))
    return int(f"{digits}{-total % 10}")


@pytest.mark.parametrize(
    ("start", "lengths"),
    [("4", {16, 19}), ("51", {16}), ("2221", {16}), ("37", {15}), ("36", {14, 16}), ("2026", set())],
)
def test_a_card_has_a_length_that_its_scheme_issues(start, lengths):
    found = {length for length in range(12, 21) if REDACTOR.data(with_check_digit(start, length)) == CARD}
    assert found == lengths


def test_ids_and_timestamps_are_no_cards():
    numbers = [start + n for start in (2 * 10**12, 4 * 10**12, 5 * 10**12, 20260101120000) for n in range(50)]
    assert REDACTOR.data(numbers) is numbers


@pytest.mark.parametrize("path", [r"C:\orders\1000.txt", r"D:\data\100files.zip", r'"C:\\orders\\1000.txt"'])
def test_a_windows_path_is_not_read_as_an_address_with_an_octal_at_sign(path):
    assert redactor(frozenset(), (Detector.parse("email"),)).text(path) == path
