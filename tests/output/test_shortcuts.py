"""The quick ways through redaction give what the general ones do."""

import base64
import html
import itertools
import json
import os
import random
import textwrap
from urllib.parse import quote, quote_plus

import pytest

from gateway.output.content import with_parsed_structure
from gateway.output.redaction import marking, yaml_quoting
from gateway.output.redaction.detectors import Detector
from gateway.output.redaction.escapes import views_of
from gateway.output.redaction.further import FurtherRedactor
from gateway.output.redaction.general_search import GeneralSearch
from gateway.output.redaction.redactor import Redactor
from gateway.pipeline.result_filter import ResultFilter
from gateway.protocol.legacy import legacy_result
from gateway.protocol.messages import decode, encode

SCALE = int(os.environ.get("FUZZ_EXAMPLES", 150)) / 150
DETECTORS = tuple(map(Detector.parse, ["email", "credit_card", "ssn"]))
SECRET = 'Zq81,hT4"x w0LmN7vB2cY5kD9s'
VALUES = {
    "email": ["ann@example.com", "o'brien@example.co.uk", "josé@example.es", "a@example.xn--p1ai", "1@2.de"],
    "credit_card": [
        *("4111111111111111", "3782 822463 10005", "5555-5555-5555-4444", "4.111111111111111e+15"),
        *("36227206271667", "3622\xa0720627\xa01667", "4111\u202f1111+1111 1111"),
    ],
    "phone": ["+44 20 7946 0958", "+1 (415) 555-0132", "(415) 555-0132", "(415)555.0132", "+12345678"],
    "ssn": ["078-05-1120"],
    "iban": ["GB82 WEST 1234 5698 7654 32", "DE89370400440532013000", "NO93 8601 1117 947"],
    "ip_address": ["192.0.2.1", "2001:db8::8a2e:370:7334", "FE80::1"],
    "jwt": ["eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl"],
    "private_key": ['-----BEGIN PRIVATE KEY-----\nProc-Type: 4,"E"\nQUJD\n-----END PRIVATE KEY-----'],
    "api_key": [
        *("AKIA" + "A1" * 8, "AIza" + "a-" * 17 + "b", "xoxb-1-2-3-4-56", "SG." + "a" * 22 + "." + "b" * 43),
        *(start + "a1" * 18 for start in ("ghp_", "github_pat_", "glpat-", "sk-", "sk-ant-", "rk_live_")),
        *(start + "a1" * 18 for start in ("npm_", "hf_", "ntn_")),
    ],
}
PIECES = [
    *["ann@example.com"] * 8,
    *("@", "@", "bob", "x.y", "example.org", "xn--p1ai", "logo@2x.png", "7", "078-05-1120"),
    *" .-_+'\"\\%&#;:,=([{}é中\u2019\uff0c\uff41한\n",
    *("中国", "例子.", "123", "git@example.org", ":a", "@1.2.3."),
    *(r"\"", r"\n", r"\\n", r"\.", r"\u00e9", r"\u{e9}", r"\303\251", r"\a", r"\u0040", r"\x41"),
    *("%20", "%2E", "%C3%A9", "%40", "%22", "&eacute;", "&eacute", "&#233", "&lt;", "&amp;", "&period;"),
    *("\x1b[0m", '\x1b[0"q'),
]
SPELLINGS = [
    lambda c: quote(c, safe="") if not c.isascii() else f"%{ord(c):02X}",
    lambda c: f"\\u{ord(c):04x}",
    lambda c: f"&#{ord(c)};",
    lambda c: f"&#x{ord(c):x};",
    lambda c: "".join(f"\\x{byte:02x}" for byte in c.encode()),
    lambda c: "".join(f"\\{byte:03o}" for byte in c.encode()),
    lambda c: f"\\{c}" if c.isascii() and not c.isalnum() else c,
    lambda c: {".": "&period;", "@": "&commat;", "+": "&plus;", "_": "&lowbar;", ":": "&colon;"}.get(c, c),
]
ENCODERS = [lambda text: json.dumps(text)[1:-1], quote, quote_plus, html.escape]


def no_limit():
    pass


def texts(count):
    randomness = random.Random(1)
    return ["".join(randomness.choices(PIECES, k=randomness.randint(1, 7))) for _ in range(count)]


def escaped_texts(values, count):
    """Each holds one of the values, with some characters escaped, among other pieces."""
    randomness = random.Random(3)
    for _ in range(count):
        letters, others = randomness.choice([0, 0, 0, 0.1]), randomness.choice([0, 0.5, 1])
        value = "".join(
            randomness.choice(SPELLINGS)(c)
            if randomness.random() < (letters if c.isalnum() else others)
            else c
            for c in randomness.choice(values)
        )
        around = ["".join(randomness.choices(PIECES, k=randomness.randrange(4))) for _ in range(2)]
        text = value.join(around)
        for encoder in randomness.choices(ENCODERS, k=randomness.choice([0, 0, 1, 2])):
            text = encoder(text)
        yield text


def documents(count):
    randomness, strings = (
        random.Random(2),
        texts(500) + ["ann@example.com", "bob@example.com", "no one"] * 400,
    )

    def value(depth):
        kind = randomness.randrange(5 if depth else 3)
        if kind < 2:
            return randomness.choice(strings)
        if kind == 2:
            return randomness.choice([None, True, 7, 2.5, 4111111111111111, 1234567890123])
        members = [value(depth - 1) for _ in range(randomness.randrange(4))]
        return members if kind == 3 else {f"key{number}": each for number, each in enumerate(members)}

    return [[value(3), value(3)] for _ in range(count)]


def nested_texts(count):
    """JSON and YAML inside each other, with plain addresses in keys and values."""
    randomness = random.Random(4)
    words = ["ann@example.com", "bob@example.com", "ann@example.com", "to", "[a]", '"', "it's", "a,b"]

    def phrase():
        return " ".join(randomness.choices(words, k=randomness.randint(1, 2)))

    def text(depth):
        if not depth:
            return phrase()
        ending, value = randomness.choice(["", " x", ' "x"']), text(depth - 1)
        keys = randomness.choice([("a", "b"), (f" {words[0]}{ending}", f" {words[1]}{ending}")])
        document = json.dumps({keys[0]: value, keys[1]: 1}, indent=randomness.choice([None, 1]))
        return randomness.choice(
            [
                *(document, document, html.escape(document), quote(document, safe="@ ")),
                *(f"So:\n{document}", f"{document}\n{document}", f"{document}\n---\na: {phrase()}"),
                *(
                    f"a: {phrase()}\nb: 1",
                    f"a: 1\nb: {phrase()}",
                    f"a: [x, {phrase()}]\nb: {{}}\nc: x {phrase()}",
                ),
                f"a: [{phrase()},\n  x {phrase()}\n  ]",
            ]
        )

    return [text(randomness.randint(1, 3)) for _ in range(count)]


def by_the_general_rules(redactor, samples):
    search = GeneralSearch(redactor.secrets.finders, redactor.detectors)
    for text in map(str.encode, samples):
        finds = search.finds(views_of(text, no_limit), no_limit)
        yield (marking.marked(text, finds, no_limit)[0] if finds else text).decode()


def disagreements(redactor, samples):
    general = by_the_general_rules(redactor, samples)
    return [text for text, wanted in zip(samples, general, strict=True) if redactor.text(text) != wanted]


@pytest.fixture
def redactor():
    return Redactor(frozenset(), DETECTORS)


def test_plain_addresses_are_found_as_by_the_general_search(redactor):
    assert disagreements(redactor, texts(int(20_000 * SCALE))) == []


@pytest.mark.parametrize("kind", [*VALUES, "secret"])
def test_an_excerpt_holds_all_that_the_whole_text_does(kind):
    # Alone, so that no other detector's clue is what has a part cut out.
    if kind == "secret":
        redactor, values = Redactor(frozenset({SECRET}), ()), [SECRET]
    else:
        redactor, values = Redactor(frozenset(), (Detector.parse(kind),)), VALUES[kind]
    samples = list(escaped_texts(values, int(600 * SCALE)))
    samples += [f"{before}{value}" for value in values for before in (".", ",.", "x\n'", '"_')]
    assert sum("[redacted" in redactor.text(text) for text in samples[:100]) > 30
    assert disagreements(redactor, samples) == []


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("email", "m@w.nz"),
        ("ssn", "078-05-1120"),
        ("iban", "NO93 8601 1117 947"),
        ("secret", "hunter2-xyzzy"),
    ],
)
def test_an_escape_whose_own_punctuation_is_escaped_is_still_a_clue(kind, value):
    if kind == "secret":
        redactor = Redactor(frozenset({value}), ())
    else:
        redactor = Redactor(frozenset(), (Detector.parse(kind),))
    rarer = [r"\u{{{:x}}}", r"\U{:08x}", "%u{:04X}", "&#{}", "&#x{:X}"]
    spellings = SPELLINGS + [lambda c, form=form: form.format(ord(c)) for form in rarer]
    samples = []
    for (position, character), inner, outer in itertools.product(enumerate(value), spellings, spellings):
        escape = "".join(c if c.isalnum() else outer(c) for c in inner(character))
        samples.append(value[:position] + escape + value[position + 1 :])
    assert disagreements(redactor, samples) == []


def test_a_text_of_many_parts_is_redacted_as_by_the_general_search():
    redactor = Redactor(frozenset(), tuple(map(Detector.parse, VALUES.keys() - {"private_key"})))
    lines = list(escaped_texts([value for values in VALUES.values() for value in values], 400))
    close_together, far_apart = ",".join(["é@,a%40b.cc,a@b.cc"] * 100), f"\n{'x' * 40}\n".join(lines)
    assert disagreements(redactor, [close_together, far_apart]) == []


def test_folded_numbers_among_other_finds_are_found_as_by_the_general_search():
    redactor = Redactor(frozenset(), tuple(map(Detector.parse, ["credit_card", "email", "iban", "phone"])))
    randomness, samples = random.Random(5), []
    words = [*VALUES["credit_card"], *VALUES["iban"], *VALUES["phone"], "a@b.cc", "so,", '"it"', "12", "é"]
    for _ in range(int(600 * SCALE)):
        text = " ".join(randomness.choices(words + ["and then"] * 20, k=randomness.randint(2, 30)))
        text = textwrap.fill(
            text, randomness.randint(20, 80), subsequent_indent=randomness.choice(["", "> "])
        )
        samples.append(randomness.choice([str, *ENCODERS])(text))
    assert disagreements(redactor, samples) == []


def test_addresses_in_documents_are_marked_as_by_the_general_rules(redactor, monkeypatch):
    samples = [encode(document).decode() for document in documents(2000)] + nested_texts(int(1500 * SCALE))
    samples += ['{"ann@example.com [a]": 1, "bob@example.com [a]" : 2}', "[ann@example.com, bob@example.com]"]
    quick = list(map(redactor.text, samples))
    monkeypatch.setattr(yaml_quoting, "_may_break", lambda *_: True)
    monkeypatch.setattr(marking, "may_be_yaml", yaml_quoting.starts_like_yaml)
    general = by_the_general_rules(redactor, samples)
    assert [text for text, got in zip(samples, quick, strict=True) if next(general) != got] == []


def test_data_is_redacted_as_one_text_as_it_is_value_by_value(redactor):
    by_value = Redactor(frozenset(), (*DETECTORS, Detector.parse("/^never found/")))
    blob = base64.b64encode(b"ann@example.com").decode()
    samples = documents(2000) + [
        [{"uri": uri, "mimeType": "text/plain", key: blob, "to": "bob@example.com"}]
        for uri in ("x:y", "x:[a]/ann@example.com", 'x:"/ann@example.com')
        for key in ("name", "data", "blob")
    ]
    samples += [  # Each has one reason alone to be searched value by value.
        [{"data": blob, "mimeType": "text/plain"}],
        [{"blob": blob}],
        [f"data:text/plain;base64,{blob}"],
        [{"uri": "x:/ann@example.com"}],
    ]
    assert [each for each in samples if redactor.data(each) != by_value.data(each)] == []


@pytest.mark.parametrize(
    "pattern",
    [
        r"\bbob\b",
        r"^bob",
        r"7$",
        r"(?m)^x",
        r"\Ax\.y\z",
        r"A\\",
        r"\d{13}",
        r"e16",
        r"7 @",
        r"\s7",
        r'"[^"]+"',
    ],
)
def test_an_operators_pattern_finds_in_data_what_it_does_value_by_value(pattern):
    own = (Detector.parse("email"), Detector.parse(f"/{pattern}/"))
    redactor, by_value = Redactor(frozenset(), own), Redactor(frozenset(), (*own, Detector.parse("/^never/")))
    samples = [[text, 1] for text in texts(int(300 * SCALE))]
    samples += [["%2541%5C"], ["7\x1b[0m@"], ["x.y"], ["a 7"], [1e16], [1234567890123]]
    assert [each for each in samples if redactor.data(each) != by_value.data(each)] == []


def test_no_member_is_lost_beside_a_key_that_holds_a_mark_already(redactor):
    assert list(redactor.data({"ann@example.com": 1, "[redacted:email]": 2}).values()) == [1, 2]


def test_a_private_keys_first_and_last_lines_in_different_values_spare_those_between():
    rows = ["-----BEGIN PRIVATE KEY-----", "an ordinary value", "-----END PRIVATE KEY-----"]
    assert Redactor(frozenset(), (Detector.parse("private_key"),)).data(rows)[1] == "an ordinary value"


def test_long_texts_of_one_length_are_not_taken_for_each_other(redactor):
    first, second = "a" * 2000 + " ann@example.com", "b" * 2000 + " ann at example."
    hidden = "a" * 2000 + " [redacted:email]"
    assert redactor.json([first, second, first]) == [hidden, second, hidden]


def test_redactions_are_counted_wherever_they_are_in_a_result(redactor):
    text = {"type": "text", "text": "[redacted] ann@example.com"}
    blob = {"uri": "x:y", "blob": base64.b64encode(b"ann@example.com bob@example.com").decode()}
    result = {
        "content": [text, text, {"type": "text", "text": "none"}, {"type": "resource", "resource": blob}],
        "structuredContent": {"bob@example.com": [{"to": "cy@example.com"}] * 20, "n": 1},
    }
    assert redactor.counted(result)[1] == 25
    assert FurtherRedactor(redactor, frozenset({"none"})).tool_result(result, None)[1] == 26


def test_data_that_stays_encoded_reads_as_the_parsed_data_does(redactor):
    for rows in documents(300):
        result = {
            "content": [],
            "structuredContent": {"rows": rows, "exact": decode(b"0.12345678901234567891")},
        }
        redacted, _ = redactor.tool_result(result, None)
        assert encode(redacted) == encode(redactor.json(result))
        assert with_parsed_structure(redacted) == redactor.json(result)


@pytest.mark.parametrize("untrusted_from", ["", "crm"])
def test_data_that_stays_encoded_reaches_a_legacy_client_and_can_be_cut(redactor, untrusted_from):
    def filtered(limit):
        result = {"content": [], "structuredContent": {"rows": ["ann@example.com " + "x" * 5000]}}
        options = (limit, "truncate", None, untrusted_from)
        each = ResultFilter(
            "tools/call", redactor, lambda r: legacy_result("tools/call", "2025-11-25", r), *options
        )
        return decode(bytes(each.apply(result).json))["structuredContent"]["rows"][0]

    assert filtered(10_000) == "[redacted:email] " + "x" * 5000
    assert filtered(2000).startswith("[redacted:email] xxx")
    assert len(filtered(2000)) < 2000
