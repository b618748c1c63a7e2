"""`search: true`."""

import json
import re

import pytest

from gateway.catalog import search_index
from gateway.catalog.search_index import SearchIndex
from tests.endpoints.helpers import READS, client_at, found, tool
from tests.ops.helpers import run
from tests.support.calls import YES
from tests.support.clients import EVERYTHING

TOOLS = [
    tool("crm_getCustomerRecord"),
    tool("files_list_directory", "Shows what is in a folder."),
    tool("mail_send", "Delivers messages to recipients."),
    tool("weather_now", "查询指定城市的天气预报"),
    tool("code_readHTTPHeaders", "Works with GitHub."),
    tool("maps_route", "Berechnet die Straßenführung für Fahrräder."),
    tool("db_run", inputSchema={"type": "object", "properties": {"sql": {"description": "A statement."}}}),
]


@pytest.mark.parametrize("max_candidates", [1000, 2])
@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("the customer's records", "crm_getCustomerRecord"),
        ("get_customer_record", "crm_getCustomerRecord"),
        ("listDirectories", "files_list_directory"),
        ("delivering a message", "mail_send"),
        ("北京明天的天气", "weather_now"),
        ("http header", "code_readHTTPHeaders"),
        ("github", "code_readHTTPHeaders"),
        ("fahrrader", "maps_route"),
        ("SQL statements", "db_run"),
        ('mail" OR name:* NEAR(\0 -', "mail_send"),
    ],
)
def test_words_are_found_however_they_are_written(query, best, max_candidates, monkeypatch):
    monkeypatch.setattr(search_index, "MAX_CANDIDATES", max_candidates)
    assert TOOLS[SearchIndex(TOOLS).search(query, 5)[0]]["name"] == best


def test_a_whole_name_comes_first_and_nothing_comes_of_no_words():
    tools = [tool("a_read_read", "Read, read."), tool("a_read")]
    assert SearchIndex(tools).search("a_read", 1) == [1]
    assert SearchIndex(tools).search("? the", 5) == []
    assert SearchIndex([]).search("read", 5) == []


def test_in_a_long_list_common_words_choose_by_names_and_rare_words_outlast_common_ones(monkeypatch):
    monkeypatch.setattr(search_index, "MAX_CANDIDATES", 10)
    common = " ".join(f"word{number}" for number in range(20))
    tools = [tool(f"other{number}", f"Sends mail. {common}") for number in range(50)]
    tools += [tool("mail"), tool("fax", "Sends a telegram.")]
    index = SearchIndex(tools)
    assert index.search("unheard mail", 1) == [50]
    assert index.search(f"{common} telegram", 1) == [51]
    assert len(index.search("word1", 5)) == 5
    assert index.search("unheard", 5) == []


async def test_only_what_the_caller_may_use_here_is_found(backend, start, era):
    schema = {"type": "object", "properties": {"q": {"type": "string"}, "owner": {"type": "string"}}}
    tools = [tool(f"invoice_{name}", inputSchema=schema) for name in ("open", "staff", "denied", "elsewhere")]
    tools.append(tool("invoice_page", _meta={"ui": {"visibility": ["app"]}}))
    grants = {
        "invoice_open": {"arguments": {"owner": {"set": "{user}"}}},
        "invoice_staff": {"groups": ["staff"]},
        "invoice_denied": "deny",
        "*": "allow",
    }
    endpoints = {"s": {"search": True, "tools": ["*open", "*staff", "*denied", "*page", "*add*"]}, "all": {}}
    gateway = await start(
        {"b": await backend(tools=tools, prefix=None)}, {"b": {"tools": grants}}, endpoints=endpoints
    )
    client = await client_at(gateway, "s", era)
    listed = (await client.rpc("tools/list")).result["tools"]
    read_only = {each["name"]: each["annotations"]["readOnlyHint"] for each in listed}
    assert read_only == {"find_tools": True, "call_read_tool": True, "call_tool": False}
    assert len(json.dumps(listed)) < 1500  # No tokenizer makes fewer than three characters a token of this.

    everything = await client_at(gateway, "all", era)
    definition = (await everything.rpc("tools/list")).result["tools"][0]
    assert (await client.call("find_tools", {"query": "invoices"})).value == {"tools": [definition]}
    assert "owner" not in definition["inputSchema"]["properties"]
    staff = await client_at(gateway, "s", era, user="bob", groups=["staff"])
    assert sorted(await found(staff, "invoices")) == ["b_invoice_open", "b_invoice_staff"]
    assert len(await found(staff, "invoices", limit="1")) == 1
    assert "Give `query`" in (await client.call("find_tools")).failure
    assert "pages" in (await client.call("call_tool", {"name": "b_invoice_page"})).failure
    assert (await everything.call("find_tools", {"query": "a"})).error[
        "message"
    ] == "Unknown tool: find_tools"

    await client.call("call_tool", {"name": "b_add_tool", "arguments": {"name": "refund_open"}})
    assert await found(client, "refund") == ["b_refund_open"]
    assert await found(staff, "refund") == []
    await gateway.reloading(lambda: gateway.write_policy("b", {"tools": {"invoice_staff": "allow"}}))
    assert await found(client, "invoices") == ["b_invoice_staff"]
    assert (await run(gateway, "disable", "b_invoice_staff")).exit_code == 0
    assert await found(client, "invoices") == []
    assert (await run(gateway, "enable", "b_invoice_staff")).exit_code == 0
    assert await found(client, "invoices") == ["b_invoice_staff"]


async def test_every_guard_sees_the_real_tool(backend, start, era):
    mirrored = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
    tools = [tool(name, annotations=READS) for name in ("look", "post", "wipe", "asked", "once")]
    tools += [tool("browse", annotations={"readOnlyHint": True}), tool("mirrored", inputSchema=mirrored)]
    grants = {
        "look": {"arguments": {"n": {"maximum": 5}}},
        "post": [{"groups": ["others"], "outbound": True}, "allow"],
        "wipe": {"destructive": True},
        "asked": {"confirm": True},
        "once": {"rate": "1/hour"},
        "big": {"output_size": "2KiB", "overflow": "page"},
        "*": "allow",
    }
    server = await backend("modern", "http", tools=tools)
    gateway = await start({"b": server}, {"b": {"tools": grants}}, endpoints={"s": {"search": True}})
    client = await client_at(gateway, "s", era, capabilities=EVERYTHING)
    client.answerer = lambda question: YES

    async def through(wrapper, name, arguments=None):
        return await client.call(wrapper, {"name": name, "arguments": arguments})

    assert (await through("call_read_tool", "look", '{"n": 5}')).value == {"n": 5}
    assert (await gateway.audited(tool="look", outcome="ok"))["endpoint"] == "s"
    assert "`n`" in (await through("call_read_tool", "look", {"n": 6})).failure
    for name in ("post", "wipe", "browse", "echo"):
        assert "Run it with call_tool" in (await through("call_read_tool", name)).failure
        assert (await gateway.audited(tool=name, outcome="wrong_wrapper"))["decision"] == "deny"
    assert (await through("call_read_tool", "call_tool", {"name": "wipe"})).error["code"] == -32602
    assert "under `arguments`" in (await client.call("call_tool", {"name": "wipe", "only": 1})).failure
    assert server.calls() == ["look"]

    assert (await through("call_tool", "wipe")).value == {}
    assert (await through("call_read_tool", "asked", {"a": 1})).value == {"a": 1}
    assert 'call of "asked"' in client.questions[0]["params"]["message"]
    assert (await through("call_tool", "once")).value == {}
    assert (await through("call_read_tool", "once")).failure
    assert (await through("call_tool", "mirrored", {"region": "eu"})).value == {"region": "eu"}
    assert server.journal()[-1]["headers"]["Mcp-Param-Region"] == "eu"
    large = {"text": "x" * 300_000}
    assert (await through("call_tool", "echo", large)).value == large
    assert (await through("call_read_tool", "asked", {"a": "x" * 60_000})).value == {"a": "x" * 60_000}
    assert "Run it with call_tool" in (await through("call_read_tool", "echo", large)).failure
    assert "Give the `name`" in (await client.call("call_tool", large)).failure

    cut = (await through("call_tool", "big", {"size": 9000})).text
    assert await found(client, "read_more", limit=1) == ["read_more"]
    cursor = re.search(r'cursor "(.*?)"', cut)[1]
    assert (await through("call_read_tool", "read_more", {"cursor": cursor})).text.startswith("xxx")
