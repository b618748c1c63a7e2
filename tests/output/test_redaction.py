"""What counts as a secret, what the detectors find, and what is left alone."""

import base64
import copy
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.base.principal import Principal
from gateway.config.backends import BackendSettings
from gateway.config.reader import read_text
from gateway.output.redaction import redactor as redaction
from gateway.output.redaction.detectors import Detector
from gateway.output.redaction.given_secrets import secrets_of
from gateway.output.redaction.redactor import MARK, redactor
from gateway.protocol.budget import OverBudget, budget
from gateway.protocol.errors import Failure
from gateway.protocol.schemas import compile_schema

CALLER = Principal(tenant="7f3c9a1e5b2d4f6a8c0e7f3c9a1e5b2d", user="alice")
SECRET = "Zq81hT4xw0LmN7vB2cY5kD9s"
NAMES = ("email", "credit_card", "phone", "ssn", "iban", "ip_address", "jwt", "private_key", "api_key")
KEY = "-----BEGIN RSA PRIVATE KEY-----\n" + "QUJD" * 16 + "\nRUY=\n-----END RSA PRIVATE KEY-----"


def b64(data):
    return base64.b64encode(data).decode()


def detecting(*names):
    return redactor(frozenset(), tuple(map(Detector.parse, names)))


@pytest.fixture
def given_to(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTSIDE", SECRET)
    (tmp_path / "alice").write_text(SECRET + "\n")

    def secrets(entry, credentials=None):
        remote = "url" in entry or "headers" in entry
        entry = ({"url": "https://crm.test/mcp"} if remote else {"command": "server"}) | entry
        backend = read_text(json.dumps(entry), tmp_path / "gateway.yaml", BackendSettings)
        return secrets_of(backend, CALLER, credentials or {})

    return secrets


@pytest.mark.parametrize(
    "entry",
    [
        *({"env": {name: SECRET}} for name in ("GITHUB_TOKEN", "PGPASSWORD", "apiKey", "DB_PASS", "ADO_PAT")),
        {"env": {"AWS_SECRET_ACCESS_KEY": "${OUTSIDE}"}},
        {"env": {"API_TOKEN": "${file:{user}}"}},
        {"env": {"DATABASE_URL": f"postgres://app:{SECRET}@db/app"}},
        {"env": {"CACHE": f"redis://:{SECRET}@cache"}},
        {"env": {"SENTRY_DSN": f"https://{SECRET}@errors.test/1"}},
        {"env": {"CONNECTION": f"Server=db;Password={SECRET};Port=1"}},
        {"env": {"OPENAPI_HEADERS": json.dumps({"Authorization": f"Bearer {SECRET}", "Version": "1"})}},
        {"env": {"SLACK_WEBHOOK_URL": f"https://hooks.test/services/T1/{SECRET}"}},
        {"args": ["--api-key", SECRET]},
        {"args": [f"Password={SECRET};Server=db"]},
        {"args": [f"--access-token={SECRET}"]},
        {"args": ["-e", f"GITHUB_TOKEN={SECRET}"]},
        {"args": ["--header", f"Authorization:Bearer {SECRET}"]},
        {"args": ["--header", f"X-Api-Key: {SECRET}"]},
        {"args": [f"postgres://app:{SECRET}@db/app"]},
        {"headers": {"Authorization": f"Bearer {SECRET}"}},
        {"headers": {"Authorization": "Custom id=1, proof=${OUTSIDE}"}},
        {"headers": {"Authorization": "Basic " + b64(f"app:{SECRET}".encode())}},
        {"headers": {"X-Odd": f"Bearer {SECRET}"}},
        {"headers": {"Cookie": f"theme=dark; sid={SECRET}"}},
        {"url": f"https://crm.test/mcp?version=1&api_key={SECRET}"},
        {"url": f"https://crm.test/s/{SECRET}/mcp"},
    ],
    ids=lambda entry: json.dumps(entry).replace(SECRET, "S"),
)
def test_a_secret_is_found_wherever_it_was_given(given_to, entry):
    assert redactor(given_to(entry), ()).text(f"it is {SECRET}.") == f"it is {MARK}."


def test_credentials_and_keys_of_a_known_form_are_secrets_under_any_name(given_to):
    assert given_to({}, {"X-Proof": f"Bearer {SECRET}"}) == {SECRET, f"Bearer {SECRET}"}
    assert given_to({"env": {"GH": "ghp_" + "a1" * 18}}) == {"ghp_" + "a1" * 18}
    assert given_to({"env": {"AWS_SECRET": "/" + SECRET}}) == {"/" + SECRET}


def test_ordinary_settings_are_no_secrets(given_to):
    env = {
        "TOKEN_LIMIT": "100",
        "MAX_TOKENS": "100000000",
        "AUTH_ENABLED": "true",
        "AUTH": "false",
        "KEY_FILE": "/etc/keys/one.pem",
        "GOOGLE_APPLICATION_CREDENTIALS": "/etc/keys/two.json",
        "TOKEN_URL": "https://id.test/oauth2/token",
        "SECRET_NAME": "production-2",
        "API_KEY": "",
        "KEYBOARD": "english-101",
        "AUTHOR": "Someone Else 2",
        "TOKENIZER": "cl100k_base",
        "CACHE_KEY": "{tenant}",
        "TOKEN_STORE": "{data}/tokens",
        "PWD": "/srv",
        "REGION": "${OUTSIDE}",
    }
    assert given_to({"env": env, "args": ["--no-auth", "server-name-2", "--token", "--verbose"]}) == set()
    assert (
        given_to({"url": "https://crm.test/{tenant}/mcp?v=20260101", "headers": {"X-V": "2026-01"}}) == set()
    )


def test_a_secret_that_is_an_ordinary_word_goes_only_beside_its_name(given_to):
    env = {"PGPASSWORD": "postgres", "SORT_KEY": "customer_id", "DB": "mysql://root:root@db"}
    redact = redactor(given_to({"env": env, "args": ["--password", "admin"]}), ())
    prose = "The root admin sorts postgres by customer_id."
    assert redact.text(prose) is prose
    assert redact.text("PGPASSWORD=postgres --password admin") == f"PGPASSWORD={MARK} --password {MARK}"
    hidden = {"PGPASSWORD": MARK, "SORT_KEY": "customer_id", "DB": f"mysql://root:{MARK}@db"}
    assert redact.json(env) == json.loads(redact.text(json.dumps(env))) == hidden


SPELLINGS = [
    str,
    quote_plus,
    lambda text: quote(quote(text, safe=""), safe=""),
    lambda text: json.dumps(text)[1:-1].replace("/", "\\/").replace("&", "\\u0026"),
    lambda text: json.dumps(json.dumps(text, ensure_ascii=False)[1:-1])[1:-1],
]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.text('aB3 /+=&"\\\n\t%é😀.*(', max_size=12))
def test_a_secret_is_found_however_it_is_escaped(middle):
    redact = redactor(frozenset({secret := f"k{middle}9"}), ())
    for spell in SPELLINGS:
        assert redact.json({"x": [f"<{spell(secret)}>"]}) == {"x": [f"<{MARK}>"]}


def test_keys_and_overlaps_are_redacted_and_the_input_is_kept():
    redact = redactor(frozenset({"abcdef12", "ef123456"}), ())
    value = {"abcdef12": 1, "ef123456": ["abcdef123456"], "clean": {"a": [None, 1.5]}}
    before = copy.deepcopy(value)
    assert redact.json(value) == {MARK: 1, f"{MARK} 1": [MARK], "clean": {"a": [None, 1.5]}}
    assert value == before
    for each in (redact, detecting(*NAMES), detecting()):
        assert each.json(value["clean"]) is value["clean"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("email", text) for text in ("a.b+c@mail.example.com", "josé@example.es", "a%40example.com")),
        *(("email", text) for text in ("иван@example.com", "иван.p@пример.рф", "a@example.xn--p1ai")),
        *(("email", text) for text in ("张三@example.com", "用户@例子.中国", "राम@डाटामेल.भारत")),
        *(("email", text) for text in ("o'brien@example.com", "josé.d\u2019arcy@example.com")),
        ("email", "jose\u0301@example.es"),
        *(("credit_card", text) for text in ("4111111111111111", "5555-5555-5555-4444", "3782 822463 10005")),
        *(("phone", text) for text in ("+44 20 7946 0958", "+1 (415) 555-0132", "(415) 555-0132")),
        ("ssn", "078-05-1120"),
        *(("iban", text) for text in ("GB82 WEST 1234 5698 7654 32", "DE89370400440532013000")),
        *(("ip_address", text) for text in ("192.0.2.1", "2001:db8::8a2e:370:7334")),
        ("jwt", "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl-_"),
        ("private_key", KEY),
        ("private_key", KEY.partition("\nRUY")[0]),
        *(("api_key", text) for text in ("AKIA" + "A1" * 8, "ghp_" + "a1" * 18, "sk-ant-" + "a1" * 12)),
    ],
)
def test_a_detector_finds_its_kind_in_prose_and_in_json_text(name, text):
    redact, mark = detecting(name), f"[redacted:{name}]"
    assert redact.text(f"é {text}, then.\n{text}.") == f"é {mark}, then.\n{mark}."
    assert json.loads(redact.text(json.dumps({"a": f"one\n{text}"}, ensure_ascii=False))) == {
        "a": f"one\n{mark}"
    }


@pytest.mark.parametrize(
    "around",
    ["请联系{}获取", "'{}'", "b'{} wrote'", "N'{}'", "LIKE'{}'", "'to'+'{}'", "\u2018{}\u2019", "{}.Далее"],
)
def test_the_text_that_touches_an_address_stays(around):
    assert detecting("email").text(around.format("ann@example.com")) == around.format("[redacted:email]")


def test_an_apostrophe_inside_a_quoted_address():
    for text in ("'o'brien@example.com'", "'o''brien@example.com'"):
        assert detecting("email").text(text) == "'[redacted:email]'"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ssn", "078-05-1120"),
        ("credit_card", "4111111111111111"),
        ("phone", "415-555-0132"),
        ("phone", "+442079460958"),
        ("iban", "DE89370400440532013000"),
        ("ip_address", "192.0.2.1"),
        ("api_key", "AKIA" + "A1" * 8),
        ("api_key", "ghp_" + "a1" * 18),
    ],
)
def test_a_value_beside_an_underscore_is_found(name, text):
    for around in ("w2_{0}.pdf", "_{0}_", "{0}_receipt.pdf", "__{0}_{0}__"):
        assert detecting(name).text(around.format(text)) == around.format(f"[redacted:{name}]")


def test_no_detector_alters_look_alikes():
    text = (
        "4111111111111112 0.4111111111111111 1767225600000 2026-01-01 12:30:45 pkg@1.2.3 999.1.1.1 v1.2.3 "
        "std::vector a[::2] 550e8400-e29b-41d4-a716-446655440000 GB82WEST12345698765433 sk-learn 100 200 3000"
        " 请@john.doe 转发@张三.你好"
    )
    assert detecting(*NAMES).text(text) is text


@pytest.mark.parametrize("before", [".", "\\.", "see."])
def test_a_card_after_a_full_stop_is_found_however_its_value_is_searched(before):
    text, hidden = f"{before}4111111111111111", f"{before}[redacted:credit_card]"
    redact = detecting("credit_card")
    assert redact.text(text) == hidden
    assert redact.data({"result": text}) == {"result": hidden}
    assert redact.data([text, 1]) == [hidden, 1]


def test_a_number_is_found_among_other_numbers():
    redact, card = detecting("credit_card", "iban"), "[redacted:credit_card]"
    assert redact.text("2026 4111 1111 1111 1111 123") == f"2026 {card} 123"
    assert redact.text("BE68 5390 0754 7034 EUR") == "[redacted:iban] EUR"
    value = {"a": 4111111111111111, "b": 'a ", 4111111111111111, b', "c": [4111111111111111] * 2}
    hidden = {"a": card, "b": f'a ", {card}, b', "c": [card, card]}
    assert redact.json(value) == json.loads(redact.text(json.dumps(value))) == hidden


def test_an_operators_pattern():
    redact = detecting(r"/(?i)\b(emp)-\d+/")
    assert redact.text(r'EMP-12 temp-1 "a\nemp-3"') == rf'{MARK} temp-1 "a\n{MARK}"'
    assert detecting(r"/\Qa.b/", r"/\Qc.d\E/").text("a.b c.d") == f"{MARK} {MARK}"
    assert len({Detector.parse("/a/"), Detector.parse("/a/"), Detector.parse("email")}) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [("creditcard", "did you mean 'credit_card'"), ("/(?=a)/", "not an RE2"), ("/a*/", "empty text")],
)
def test_a_bad_detector_names_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        Detector.parse(text)


def test_binaries_and_protocol_fields_are_no_text():
    png = b64(b"\x89PNG\0\0 a@example.com")
    image = {"type": "image", "mimeType": "image/png", "data": png, "annotations": {"audience": ["user"]}}
    result = {
        "resultType": "complete",
        "content": [image],
        "icons": [{"src": f"data:image/png;base64,{png}"}],
    }
    assert detecting("/[A-Za-z]{3}/", "email").json(result) is result
    own = {"structuredContent": {"type": "abc", "data": "abc"}}
    assert detecting("/abc/").json(own) == {"structuredContent": {"type": MARK, "data": MARK}}
    link = detecting("email").json({"uri": "https://a@example.com/"})
    assert link == {"uri": "https://redacted/"}


def test_text_in_a_blob_is_text():
    blob = {"contents": [{"uri": "x:y", "blob": b64(f"a@example.com {SECRET}".encode())}]}
    for detectors, start in [((), "a@example.com"), ((Detector.parse("email"),), "[redacted:email]")]:
        redacted = redactor(frozenset({SECRET}), detectors).json(blob)
        assert base64.b64decode(redacted["contents"][0]["blob"]).decode() == f"{start} {MARK}"
    assert detecting("email").json({"blob": "a@example.com"}) == {"blob": "[redacted:email]"}


def test_a_key_that_is_named_like_a_binary_hides_nothing():
    def payload(card):
        return {"blob": card, "uri": "x:y", "a": {"type": "image", "mimeType": "text/plain", "data": card}}

    redact, card, mark = detecting("credit_card"), "4111111111111111", "[redacted:credit_card]"
    assert redact.data(payload(card)) == payload(mark)
    assert redact.json({"structuredContent": payload(card)}) == {"structuredContent": payload(mark)}
    assert redact.json({"_meta": {"blob": card}}) == {"_meta": {"blob": mark}}
    assert redact.data({"blob": b64(card.encode())}) == {"blob": b64(mark.encode())}


@pytest.mark.parametrize("rule", [{"format": "email"}, {"pattern": "@"}, {"maxLength": 14}])
def test_structured_content_that_redaction_breaks_is_withheld(rule):
    result, redact = {"content": [], "structuredContent": {"to": "a@example.com"}}, detecting("email")
    withheld, _ = redact.tool_result(result, compile_schema({"properties": {"to": rule}}))
    assert withheld["isError"] and "structuredContent" not in withheld
    assert withheld["content"][0]["text"] == '{"to":"[redacted:email]"}'
    assert "did run" in withheld["content"][1]["text"]
    kept, _ = redact.tool_result(result, compile_schema({"required": ["to"]}))
    assert kept == {"content": [], "structuredContent": {"to": "[redacted:email]"}}


def test_what_takes_too_long_to_redact_is_not_sent(monkeypatch):
    monkeypatch.setattr(redaction, "MAX_SECONDS", 0)
    monkeypatch.setattr(redaction, "SECONDS_BETWEEN_CHECKS", 0)
    with pytest.raises(Failure, match="too much to redact"):
        detecting("email").json(["a@example.com"] * 10_000)
    assert detecting("email").text("a@example.com " * 10_000) == MARK


def test_data_has_no_protocol_fields():
    value = {"type": "078-05-1120", "rows": [{"status": "078-05-1120"}]}
    assert detecting("ssn").data(value) == {"type": "[redacted:ssn]", "rows": [{"status": "[redacted:ssn]"}]}


def test_a_long_text_is_not_scanned_on_the_event_loop():
    text = "word " * 8000 + "a@example.com"
    with pytest.raises(OverBudget):
        budget.run(detecting("email").data, (text,))
    assert detecting("email").data(text).endswith("word [redacted:email]")
