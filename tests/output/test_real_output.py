"""Redaction of text that real programs and libraries have written."""

import ast
import csv
import html
import io
import itertools
import json
import pprint
import re
import shlex
import sqlite3
import subprocess
import textwrap
from contextlib import closing
from urllib.parse import urlencode

import pytest
import yaml

from gateway.output.redaction.detectors import Detector
from gateway.output.redaction.redactor import MARK, redactor
from gateway.output.redaction.secret_finder import BESIDE
from tests.output.test_redaction import detecting

BEGIN, END = "-----BEGIN RSA PRIVATE KEY-----", "-----END RSA PRIVATE KEY-----"
LINE = "QUJD+/Ef" * 8
KEY_MARK = "[redacted:private_key]"


def as_csv(text):
    csv.writer(output := io.StringIO()).writerow([text, 1])
    return output.getvalue()


def as_sql(text):
    with closing(sqlite3.connect(":memory:")) as database:
        return database.execute("select quote(?)", (text,)).fetchone()[0]


def by_bash(script, text):
    return subprocess.run(["bash", "-c", script, "bash", text], capture_output=True, text=True).stdout


# Each writer, with a reader that gives back what was written.
QUOTINGS = {
    "csv": (as_csv, lambda text: next(csv.reader([text]))[0]),
    "sql": (as_sql, yaml.safe_load),
    "yaml": (lambda text: yaml.dump(text, default_style="'"), yaml.safe_load),
    "shlex": (shlex.quote, lambda text: shlex.split(text)[0]),
    "printf": (lambda text: by_bash('printf %q "$1"', text), lambda text: shlex.split(text)[0]),
    "set": (lambda text: by_bash('echo "${1@Q}"', text), lambda text: shlex.split(text)[0]),
    "sql in json": (lambda text: json.dumps(as_sql(text)), lambda text: yaml.safe_load(json.loads(text))),
}


@pytest.mark.parametrize("quoting", QUOTINGS)
@pytest.mark.parametrize("secret", ["Zq81'hT4xw", 'Zq81"hT4xw', "Zq81 hT4xw", "Z'q\" 81''hT4xw"])
def test_a_secret_is_found_however_its_quotes_and_spaces_are_written(quoting, secret):
    write, read = QUOTINGS[quoting]
    assert read(redactor(frozenset({secret}), ()).text(write(f"is {secret}."))) == f"is {MARK}."


def test_a_short_password_with_a_quote_is_found_beside_its_name():
    redact = redactor(frozenset({f"password{BESIDE}it's"}), ())
    assert redact.text("PASSWORD 'it''s'; it's") == f"PASSWORD '{MARK}'; it's"


@pytest.mark.parametrize(
    ("write", "read"),
    [
        (yaml.dump, yaml.safe_load),
        (lambda data: yaml.dump(data, default_style='"'), yaml.safe_load),
        (pprint.pformat, ast.literal_eval),
    ],
)
def test_a_secret_or_a_key_is_found_wherever_a_writer_folds_the_line(write, read):
    secrets = ["Zq81 hT4xw", "Zq81 horse battery staple", "Zq81\u00e9\u20achT4xw0LmN7vB2cY5"]
    redact = redactor(frozenset(secrets), (Detector.parse("private_key"),))
    for value in [*secrets, f"{BEGIN}\n{LINE}\n{END}"]:
        for width in range(40, 80):
            redacted = redact.text(write({"note": f"{'w' * width} {value} and more"}))
            assert "Zq81" not in redacted and "QUJD" not in redacted
            assert read(redacted)["note"].endswith("] and more")


def as_mail(text, **options):
    return textwrap.fill(text, 72, break_long_words=False, **options).replace("\n", "\r\n")


# Each writer folds long lines, and its reader gives back the text.
FOLDINGS = {
    "yaml": (lambda text: yaml.dump({"a": [{"b": text}]}), lambda text: yaml.safe_load(text)["a"][0]["b"]),
    "yaml in quotes": (lambda text: yaml.dump([text], default_style='"'), lambda t: yaml.safe_load(t)[0]),
    "yaml in brackets": (
        lambda text: yaml.dump([text], default_flow_style=True),
        lambda t: yaml.safe_load(t)[0],
    ),
    "pprint": (pprint.pformat, ast.literal_eval),
    "mail": (as_mail, str),
    "quoted mail": (lambda text: as_mail(text, subsequent_indent="> > "), lambda text: text.replace(">", "")),
}
CARRIERS = {"plain": (str, str), "json": (json.dumps, json.loads), "html": (html.escape, html.unescape)}
NUMBERS_IN_GROUPS = [
    ("credit_card", "4111 1111 1111 1111"),
    ("credit_card", "3782 822463 10005"),
    ("credit_card", "6200 0000 0000 0000 000"),
    ("iban", "GB82 WEST 1234 5698 7654 32"),
    ("iban", "DE89 3704 0044 0532 0130 00"),
    ("phone", "+1 415 555 0132"),
    ("phone", "+1 (415) 555-0132"),
    ("phone", "(415) 555-0132"),
]


@pytest.mark.parametrize("folding", FOLDINGS)
@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_number_in_groups_is_found_wherever_a_writer_folds_the_line(folding, carrier):
    (write, read), (pack, unpack) = FOLDINGS[folding], CARRIERS[carrier]
    for (name, number), width, start in itertools.product(NUMBERS_IN_GROUPS, range(35, 80), ["so", "it's"]):
        words = f"{start} {'w' * width}"
        written = write(f"{words} {number} was given to us, and 2 more")
        for redact in (detecting(name), detecting("credit_card", "email", "iban", "phone")):
            redacted = unpack(redact.text(pack(written)))
            assert redacted.count("\n") == written.count("\n")
            text = re.sub(r"(?:\S*\[redacted:\w+\]\s+)+", "MARK ", read(redacted))
            assert text.split() == f"{words} MARK was given to us, and 2 more".split(), written


@pytest.mark.parametrize(
    "text",
    [
        "4111\n1111\n1111\n1111\n",
        "ids:\n  4111\n  1111\n  1111\n  1111\n",
        "in out\n4111 1111\n1111 1111\n",
        "the sums are 4111 1111\n1111 1112",
        "the sums are 4111 1111\n\n1111 1111",
        "@@ -1 +1,2 @@\n+12 34\n 56 78 90",
        "the score rose by +5\n2026-01-15 12:00 done",
        "offset +1.5\n1700000000 17",
        "2026-01-15 12:00:00 INFO queue +12 340\n2026-01-15 12:00:01 INFO done\n",
        "12:00:00 queue +12 340 17\n12:00:01 done\n",
        "1700000000 200 delta +5\n1700000060 200 delta +7\n",
        "2026-01-13 web 3891 4584 8530\n2026-01-14 web 4373 1352 7818",
        "day\tin out\n1\t4111 1111\n1111 1111\n",
    ],
)
def test_figures_on_separate_lines_are_not_taken_for_a_folded_number(text):
    redact = detecting("credit_card", "iban", "phone")
    assert redact.text(text) == text
    assert redact.data([text, 1]) == [text, 1]


@pytest.mark.parametrize(
    "before", ["note:\t", 'note: "order 1042\\\n  \\ came 2 days late. Card: ', "item 12\\, 3 paid by "]
)
@pytest.mark.parametrize("fold", ["\n", "\\\n  \\ "])
def test_a_folded_number_is_found_whatever_words_precede_it(before, fold):
    mark = "[redacted:credit_card]"
    redacted = detecting("credit_card").text(f"{before}4111 1111{fold}1111 1111 today")
    assert redacted == f"{before}{mark}{fold}{mark} today"


def test_a_number_that_ends_its_line_does_not_take_a_figure_from_the_next():
    assert detecting("phone").text("1. Ann +1 415 555 0132\n2. Bob") == "1. Ann [redacted:phone]\n2. Bob"


@pytest.mark.parametrize("rest", ["wrote", "- the owner", "bob@example.com"])
def test_yaml_parses_when_a_value_is_folded_just_after_a_mark(rest):
    document = [{"k" * 70: f"ann@example.com {rest}", "next": 1}]
    redacted = yaml.safe_load(detecting("email").text(yaml.dump(document)))
    assert redacted == json.loads(detecting("email").text(json.dumps(document)))


@pytest.mark.parametrize(
    "before", ["!!str", "&a !!str", "!!str &a", "!<tag:yaml.org,2002:str>", "!!str\n ", "!!str # c\n "]
)
@pytest.mark.parametrize("form", ["to: {}\nnext: 1\n", "- {}\n- 1\n", "to: [{}]\nnext: 1\n", "--- {}\n"])
def test_a_yaml_value_with_a_tag_is_still_a_string(before, form):
    document = form.format(f"{before} ann@example.com")
    expected = yaml.safe_load(form.format("'[redacted:email]'"))
    assert yaml.safe_load(detecting("email").text(document)) == expected


@pytest.mark.parametrize("number", [4111111111111111, 4111111111111111.0])
@pytest.mark.parametrize("style", [{"default_style": '"'}, {"default_style": "|"}, {"canonical": True}])
def test_a_yaml_number_with_a_tag_becomes_a_string(number, style):
    redacted = yaml.safe_load(detecting("credit_card").text(yaml.dump({"card": number, "n": 1}, **style)))
    assert redacted["card"].startswith("[redacted:credit_card]")
    assert redacted["n"] == 1


@pytest.mark.parametrize("before", ["!!int", "&a !!int", "!!int &a", "!<tag:yaml.org,2002:int>"])
def test_a_yaml_number_with_a_tag_and_no_quotes_becomes_a_string(before):
    redacted = detecting("credit_card").text(f"card: {before} 4111111111111111\nn: !!int 1\n")
    assert yaml.safe_load(redacted) == {"card": "[redacted:credit_card]", "n": 1}


def test_a_number_in_groups_is_found_after_a_shell_has_escaped_its_spaces():
    text = by_bash('printf %q "$1"', "pay 4111 1111 1111 1111 now")
    assert detecting("credit_card").text(text) == r"pay\ [redacted:credit_card]\ now"


def test_an_operators_pattern_reads_a_plus_as_a_space():
    redact, query = detecting(r"/Project Falcon/", r"/EMP\s\d+/"), urlencode({"q": "on Project Falcon EMP 7"})
    assert redact.text(query) == f"q=on+{MARK}+{MARK}"
    assert redact.data([query, "1+1"]) == [f"q=on+{MARK}+{MARK}", "1+1"]


@pytest.mark.parametrize("prefix", ["", "+", "-", "    12\t", "12\u2192", "keys/a.pem-12-", "> "])
@pytest.mark.parametrize("headers", ["", "\n", "Proc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,0A1B\n\n"])
def test_a_key_whose_end_was_cut_off_is_found_in_a_listing(prefix, headers):
    text = textwrap.indent(f"{BEGIN}\n{headers}{LINE}\n{LINE}\n", prefix, lambda _: True) + "(cut here)"
    redact, expected = detecting("private_key"), f"{prefix}{KEY_MARK}\n(cut here)"
    assert redact.text(text) == expected
    assert json.loads(redact.text(json.dumps([text, "a" * 64]))) == [expected, "a" * 64]


def test_code_that_names_a_keys_frame_stays_and_a_key_in_code_goes():
    redact, code = detecting("private_key"), f'START = b"{BEGIN}"\nROUNDS = 16\nSTOP = b"{END}"\n'
    assert redact.text(code) is code
    for around in ("KEY = ({})", "KEY = (\n  {}\n)", "key =\n  {};"):
        strings = f'"{BEGIN}"\n  "{LINE}"\n  "{END}"'
        assert redact.text(around.format(strings)) == around.format(f'"{KEY_MARK}"')


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("@@ -1 +1 @@\n-@app.route('/')\n+@pytest.fixture\n+2026-01-15 12 rows\n", None),
        ("-ann@example.com\n+bob@example.com\n", "-[redacted:email]\n+[redacted:email]\n"),
        ("origin git@example.com:acme/app.git ssh://git@example.com/acme/app", None),
        ("Ann <git@example.com>: hello", "Ann <[redacted:email]>: hello"),
        ("patches/react@18.2.0.patch core@7.0.0-beta.rc getty@tty1.service", None),
        ("ann@163.com +20 10 1234 5678", "[redacted:email] [redacted:phone]"),
    ],
)
def test_what_git_and_package_managers_print_is_no_address_or_phone(text, expected):
    redact = detecting("email", "phone")
    assert redact.text(text) == (expected or text)
    assert redact.data([text, 1]) == [expected or text, 1]
