"""MCP Apps behind prefixes: a page calls its backend's tools by their bare names."""

import asyncio

from tests.catalog.extended import extended_backend

SHOWS_PAGES = {"extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}}


def tool(name, **ui):
    return {"name": name, "inputSchema": {"type": "object"}, "_meta": {"ui": ui}}


def app(name, *tools, settings=None, **offer):
    """Its page is not among its listed resources, which the extension allows."""
    page = f"ui://{name}/page.html"
    tools = [tool(f"show-{name}", resourceUri=page), *tools]
    return extended_backend(settings, name=name, tools=tools, files={page: f"<p>{name}"}, **offer)


async def tools_of(client):
    return {each["name"]: each for each in (await client.rpc("tools/list")).result["tools"]}


async def test_a_bare_name_reaches_only_the_one_allowed_tool_that_a_page_can_mean(start, era):
    backends = {
        "clock": app("clock", tool("tick", visibility=["app"]), tool("save"), tool("reset"), tool("both")),
        "map": app("map", tool("save"), tool("both"), tool("plan", visibility=["model"])),
        "plain": extended_backend(name="plain", tools=[tool("tick"), tool("alone")]),
        "hidden": app("hidden", tool("tick")),
    }
    policies = {
        "clock": {"tools": {"save": "deny", "reset": "deny", "*": "allow"}, "resources": {"*": "allow"}},
        "hidden": {"tools": {"tick": "allow"}},
    }
    gateway = await start(backends, policies)
    client = await gateway.client(era, capabilities=SHOWS_PAGES)
    assert (await client.call("tick")).text == "clock tick"
    assert (await gateway.audited(tool="clock_tick"))["backend"] == "clock"
    assert (await client.call("show-map")).text == "map show-map"
    for name in ("reset", "plan", "alone", "show-hidden"):
        assert (await client.call(name)).error["message"] == f"Unknown tool: {name}"
    assert "Call clock_both or map_both." in (await client.call("both")).error["message"]
    # The clock's page may be the one that asks, and its `save` is denied.
    assert "Call map_save." in (await client.call("save")).error["message"]

    listed = await tools_of(client)
    bare = {name: each["_meta"]["ui"] for name, each in listed.items() if "_" not in name}
    assert bare == {name: {"visibility": ["app"]} for name in ("show-clock", "tick", "show-map")}
    assert all("_" in name for name in await tools_of(await gateway.client(era)))
    for name in ("clock", "map"):
        page = listed[f"{name}_show-{name}"]["_meta"]["ui"]["resourceUri"]
        assert (await client.rpc("resources/read", {"uri": page})).result["contents"][0][
            "text"
        ] == f"<p>{name}"


async def test_a_page_is_withheld_if_its_calls_would_reach_a_backend_with_no_prefix(start):
    backends = {
        "clock": app("clock", tool("tick")),
        "map": app("map", tool("pan"), tool("zoom")),
        "plain": extended_backend({"prefix": ""}, name="plain", tools=[tool("tick"), tool("zoom")]),
    }
    gateway = await start(backends, {"plain": {"tools": {"tick": "allow"}}})
    client = await gateway.client(capabilities=SHOWS_PAGES)
    listed = await tools_of(client)
    assert listed["clock_show-clock"]["_meta"]["ui"] == {}
    assert "resourceUri" in listed["map_show-map"]["_meta"]["ui"]
    assert (await client.call("tick")).text == "plain tick"
    await gateway.logged("its calls of tick would reach another tool")

    # A tool that the policy denies does not hold its name against a page.
    assert listed["zoom"]["_meta"]["ui"] == {"visibility": ["app"]}
    assert (await client.call("zoom")).text == "map zoom"
    assert (await (await gateway.client()).call("zoom")).error["message"] == "Unknown tool: zoom"

    # A model may still have a disabled tool in its list, and its call must not run another.
    assert (await asyncio.to_thread(gateway.run, "disable", "tick", "--backend", "plain")).returncode == 0
    assert (await client.call("tick")).error["message"] == "Unknown tool: tick"


async def test_a_page_comes_whole_and_unframed_or_not_at_all(start):
    large = {"ui://clock/large.html": 30_000, "test://large": 30_000}
    grant = {"output_size": "10KiB", "untrusted": True}
    policy = {"tools": {"*": grant}, "resources": {"*": grant}}
    client = await (await start({"clock": app("clock", large=large)}, {"clock": policy})).client()

    async def read(uri):
        return await client.rpc("resources/read", {"uri": uri})

    assert (await read("ui://clock/page.html")).result["contents"][0]["text"] == "<p>clock"
    assert "raise `output_size`" in (await read("ui://clock/large.html")).error["message"]
    assert "Output truncated" in (await read("test://large")).result["contents"][0]["text"]
    embedded = {"type": "resource", "resource": {"uri": "ui://clock/inline", "text": "<p>" * 10_000}}
    assert "cannot be cut" in (await client.call("clock_show-clock", {"content": [embedded]})).failure
