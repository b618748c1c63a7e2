"""Numbers keep their digits, and rules judge the number that is sent."""

import gc
import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.protocol.messages import as_text, canonical, decode, encode
from gateway.protocol.mirrors import Mirror
from gateway.protocol.schemas import compile_schema
from tests.support.waiting import eventually

LONG = ["99999999999999.99", "12345678901234567.89", "0.10000000000000001", "9007199254740993e0", "1e-399"]
FILLERS = ["", '"' + "text " * 400 + '",', "0.25," * 400, "0.30000000000000004, 1e-05, " * 200]
NUMBER = r"-?(0|[1-9][0-9]{0,24})(\.[0-9]{1,25})?([eE][-+]?[0-3]?[0-6]?[0-9])?"


def exactly(data):
    return json.loads(data, parse_float=Decimal)


@pytest.mark.parametrize("filler", FILLERS, ids=range(len(FILLERS)))
@pytest.mark.parametrize("number", [*LONG, "1e400", "-2.5E+399", "4e-324", "1" * 60])
def test_a_number_keeps_its_digits_in_a_message_of_any_shape(number, filler):
    data = f'[{filler}{{"n": {number}}}]'.encode()
    for write in (encode, canonical, as_text):
        assert exactly(write(decode(data))) == exactly(data)


def test_the_check_of_depth_does_not_look_inside_a_decimal(monkeypatch):
    """On Python 3.13 that would never end."""
    looked_into = []

    def watched(*values):
        looked_into.extend(map(type, values))
        return gc.get_referents(*(value for value in values if type(value) is not Decimal))

    monkeypatch.setattr("gateway.protocol.messages.get_referents", watched)
    assert decode(b'["%b", [%b]]' % (b"x" * 5000, LONG[0].encode()))[1] == [Decimal(LONG[0])]
    assert set(looked_into) == {list, str}


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.from_regex(NUMBER, fullmatch=True), min_size=1, max_size=4), st.sampled_from(FILLERS))
def test_generated_numbers_survive_and_are_decimals_only_where_needed(numbers, filler):
    data = f"[{filler}{', '.join(numbers)}]".encode()
    values = decode(data)
    assert exactly(encode(values)) == exactly(data)
    assert not any(type(value) is Decimal and Decimal(repr(float(value))) == value for value in values)


@pytest.mark.parametrize("number", ["1e401", "1e-401", "1e" + "9" * 30, "0." + "1" * 4400, "1" * 4400])
@pytest.mark.parametrize("filler", FILLERS, ids=range(len(FILLERS)))
def test_a_number_past_the_bounds_is_refused(number, filler):
    with pytest.raises(ValueError, match=r"exponent|digits|range"):
        decode(f"[{filler}{number}]".encode())


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ('{"maximum": 99999999999999.98}', "99999999999999.98", "99999999999999.99"),
        ('{"enum": [99999999999999.99]}', "99999999999999.990", "99999999999999.98"),
        ('{"enum": [12345678901234567891]}', "12345678901234567891.0", "12345678901234567892.0"),
        ('{"enum": [1e23]}', "1" + "0" * 23, "99999999999999991611392"),
        ('{"type": "integer"}', "12345678901234567891.0", "1.00000000000000000001"),
        ('{"uniqueItems": true}', "[0.1, 0.10000000000000001]", "[1e-399, 10e-400]"),
    ],
)
def test_a_schema_judges_every_digit(schema, good, bad):
    compiled = compile_schema(decode(schema.encode()))
    assert compiled.problem(decode(good.encode())) is None
    assert compiled.problem(decode(bad.encode()))


@pytest.mark.parametrize(
    "cents", [{"multipleOf": 0.01}, {"anyOf": [{"multipleOf": 0.01}, {"type": "string"}]}]
)
def test_a_float_with_surplus_digits_is_a_multiple_to_a_backends_schema(cents):
    compiled = compile_schema({"items": cents})
    printed = decode(f"[{0.1:.17g}, {19.99:.17g}, {0.07:.25g}, 3, 0.25]".encode())
    assert compiled.problem(printed) is None
    assert not compiled.surely_accepts(printed)
    for bad in (f"{0.105:.17g}", "0.1000000000000000000001", "0.001", "1e-399"):
        assert compiled.problem([*printed, decode(bad.encode())])


def test_the_arithmetic_of_one_schema_check_is_bounded():
    compiled = compile_schema({"items": {"minimum": 0}})
    assert compiled.problem([Decimal("1e-399")] * 100) is None
    assert "takes too long" in compiled.problem([Decimal("1e-399")] * 20_000)


@pytest.mark.parametrize(
    ("number", "header"),
    [("12345678901234567891.0", "12345678901234567891"), ("1e23", "1" + "0" * 23), (LONG[0], LONG[0])],
)
def test_a_mirrored_header_has_the_digits_of_the_body(number, header):
    assert Mirror("Mcp-Param-N", ("n",)).value_in({"n": decode(number.encode())}) == header


async def test_a_number_keeps_its_digits_to_the_backend_and_back(backend, start, era):
    server = await backend()
    received = server.folder / "received"
    command = [server.config["command"], *server.config["args"]]
    copying = {"command": "sh", "args": ["-c", 'tee -a "$0" | "$@"', str(received), *command]}
    server.config |= copying
    policy = {"tools": {"*": {"redact": ["email"]}}}
    client = await (await start({"b": server}, {"b": policy})).client(era)
    numbers = "[99999999999999.99,12345678901234567.89]"

    message = client.message("tools/call", {"name": "echo", "arguments": {"n": "NUMBERS"}})
    body = json.dumps(message).replace('"NUMBERS"', numbers).encode()
    assert (await (await client.send(body, client.headers_for(message)))).value["n"]
    await eventually(lambda: numbers in received.read_text())

    # The address makes redaction rewrite the data that holds the numbers.
    result = f'{{"content":[],"structuredContent":{{"to":"ann@example.com","n":{numbers}}}}}'
    answer = await client.call("emit", {"messages": [f'{{"jsonrpc":"2.0","id":ID,"result":{result}}}']})
    assert f'{{"to":"[redacted:email]","n":{numbers}}}'.encode() in answer.raw
