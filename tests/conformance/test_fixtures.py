"""The fixture backends with no gateway: each conforms to its own era and refuses the other."""

import pytest
from mcp import Client, MCPError, StdioServerParameters

from tests.conformance.suite import REVISIONS, backend_command, http_backend, run_suite, scenarios, shortfalls


@pytest.mark.parametrize("era", REVISIONS)
async def test_a_fixture_passes_every_scenario_of_its_era(era, tmp_path):
    async with http_backend(era) as url:
        results = await run_suite(url, era, tmp_path)
    assert shortfalls(results, scenarios(era)) == {}


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize("era", REVISIONS)
async def test_a_fixture_refuses_the_other_era(era, transport):
    command, *args = backend_command(era, "stdio")
    async with http_backend(era) as url:
        server = url if transport == "http" else StdioServerParameters(command=command, args=args)
        with pytest.RaisesGroup(MCPError, flatten_subgroups=True, allow_unwrapped=True):
            async with Client(server, mode="legacy" if era == "modern" else REVISIONS["modern"]) as client:
                await client.list_tools()
