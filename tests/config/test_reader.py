from pathlib import Path
from typing import Literal

import pytest

from gateway.config.reader import ConfigError, Located, Section, read_file, read_text
from gateway.config.template import JsonTemplate
from gateway.config.units import Address, Count, Duration, Rate, Size


class Inner(Section, frozen=True, kw_only=True):
    name: str
    size: Size = Size(1)


class Sample(Section, frozen=True, kw_only=True):
    text: str = ""
    flag: bool = False
    count: int = 0
    mode: Literal["fast", "safe"] = "safe"
    path: Path | None = None
    words: tuple[str, ...] = ()
    table: dict[str, Located[Inner]] | None = None
    json: JsonTemplate | None = None


def read(text):
    return read_text(text, Path("/etc/a.yaml"), Sample)


@pytest.mark.parametrize("text", ["no", "1.10", "010", "1e3", "2030-01-01", "12:30", "=", "é"])
def test_text_stays_as_it_was_typed(text):
    assert read(f"text: {text}").text == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(encoding, newline):
    text = "---\n# note\ntext: é  \nwords:\n- a\n\nflag: Yes\n...\n".replace("\n", newline)
    assert read(text.encode(encoding)) == Sample(text="é", words=("a",), flag=True)


@pytest.mark.parametrize("text", ["", "# nothing", "---\n", "words:"])
def test_empty_files(text):
    assert read(text) == Sample()


def test_anchors_merges_lines_and_relative_paths():
    sample = read(
        "x-base: &base {name: a, size: 2}\npath: b\nwords: one\ntable:\n  on:\n    <<: *base\n    size: 3"
    )
    assert sample.path == Path("/etc/b")
    assert sample.words == ("one",)
    assert sample.table["on"].value == Inner(name="a", size=3)
    assert sample.table["on"].where.line == 6


def test_json_values():
    value = read("json: [no, 1, '1', 1.5, 010, true, null, {a: []}]").json.render()
    assert value == ["no", 1, "1", 1.5, "010", True, None, {"a": []}]


LAUGHS = (
    "x-0: &a0 [a]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 9)) + "json: *a8"
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\ntxet: a", ":2: unknown key 'txet'; did you mean 'text'?"),
        ("text: a\ntext: b", ":2: the key 'text' is repeated; it is on line 1 too"),
        ("table:\n  a: {size: 1}", ":2: table.a: `name` is missing"),
        ("table:\n  a: {name: b, size: big}", ":2: table.a.size: 'big' is not a size"),
        ("table:\n\ta: b", "indent with spaces"),
        ("table:\n  a: b\n\tc: d", "indent with spaces"),
        ("text: Note: this", "put the value in quotes"),
        ("text:a\nflag: no", "the space after each colon"),
        ("flag: no\ntext:a\ncount: 1", "a colon and a space"),
        ("table:\n  a: b\n c: d", "check the indentation"),
        ('text: "^\\w+$"', "in single quotes"),
        ('text: "a\nflag: no', "quote is not closed"),
        ("words: [@scope/name]", "in quotes"),
        ("text: {tenant}", "in quotes"),
        ("words: [/a/{tenant}]", "in quotes"),
        ("words: admins, editors", ":1: words: write several values as [a, b]"),
        ("text:", ":1: text: has no value"),
        ("flag: maybe", "neither true nor false"),
        ("count: 1.5", "not a whole number"),
        ("mode: Fast", "did you mean 'fast'"),
        ("text: !secret a", "tag !secret is not supported"),
        ("text: a\n---\ntext: b", ":2: expected a single document"),
        ("- a", "expected keys and values, found a list"),
        ("json: &a [*a]", "alias contains itself"),
        pytest.param("json: " + "[" * 2000 + "]" * 2000, "nest", id="deep"),
        ("text: \u201cquoted\u201d", ":1: text: has typographic quotes"),
        ("words: [a,\xa0b]", ":1: words: has a no-break space"),
        ("text:\xa0a\nflag: no", "line 1 has a no-break space"),
        ("```yaml\ntext: a\n```", "remove the ``` on line 1"),
        ("text: é".encode("latin-1"), "is not UTF-8 text"),
    ],
)
def test_errors_name_file_line_and_cause(text, message):
    with pytest.raises(ConfigError) as raised:
        read(text)
    assert str(raised.value).startswith("/etc/a.yaml") and message in str(raised.value)


def test_aliases_cannot_grow_without_bound(monkeypatch):
    monkeypatch.setattr("gateway.config.reader.MAX_NODES", 10_000)
    with pytest.raises(ConfigError, match="more than 10000 values"):
        read(LAUGHS)


def test_a_missing_file(tmp_path):
    with pytest.raises(ConfigError, match="cannot be read: No such file"):
        read_file(tmp_path / "a.yaml", Sample)


@pytest.mark.parametrize(
    ("unit", "good", "bad"),
    [
        (Size, {"10 MB": 10**7, "64kib": 65536, "1.5KiB": 1536, "7": 7}, ["0", "-1", "1,5 MB", "10M", "MB"]),
        (Duration, {"30s": 30, "2 minutes": 120, "500ms": 0.5, "1d": 86400}, ["30", "0s", "1h30m", "soon"]),
        (Count, {"3": 3}, ["0", "1.5", "1,000"]),
        (
            Rate,
            {"60/min": Rate(60, 60), "5 per 10s": Rate(5, 10), "1 / Day": Rate(1, 86400)},
            ["60", "0/s", "/s"],
        ),
        (Address, {"[::1]:80": Address("::1", 80)}, ["80", "a:70000", "a:", "http://a:80"]),
    ],
)
def test_units(unit, good, bad):
    assert {text: unit.parse(text) for text in good} == good
    for text in bad:
        with pytest.raises(ValueError, match="is not a"):
            unit.parse(text)
