"""The search tool."""

import itertools
from contextlib import closing

from benchmarks.client import Client, expect
from benchmarks.company import tools
from benchmarks.company.site import OPERATOR, PEOPLE, Site, company_row
from benchmarks.company.timing import Stopwatch, milliseconds_of
from benchmarks.run import Run
from tests.interop.company import making

SIZES = ((2, 100), (20, 1000), (20, 10_000))
"""Backends, and their tools in all."""
QUERIES = 200


async def search(run: Run) -> None:
    note = "The policy gives the people four different sets of tools. The first search builds an index."
    for backends, count in SIZES:
        with company_row(run, f"Tool search, {count:,} tools", note) as site:
            entries = tools.write_backends(site.rig.new_folder(), backends, count)
            async with site.serve(entries, making.POLICY, endpoints={"all": {"search": True}}) as watch:
                await _searches(site, watch, count)


async def _searches(site: Site, watch: Stopwatch, count: int) -> None:
    # Starting the backends and reading their lists is no part of a search.
    expect(len((await site.client(OPERATOR).rpc("tools/list", {}))["tools"]), count)
    client, queries = site.client(OPERATOR, "all"), tools.queries(count, QUERIES)
    in_turn = itertools.cycle(queries)
    await watch.time("a search", lambda: _find(client, next(in_turn)), QUERIES)
    # The better of two tries, so that the slowest is a hard query and not a hiccup of the host.
    worst = 0.0
    for query in queries:
        tries = [await milliseconds_of(lambda query=query: _find(client, query)) for _ in range(2)]
        worst = max(worst, min(tries))
    site.table.goal(f"ms for the hardest of {len(queries)} queries", worst, "under", 5)

    others = [site.client(person, "all") for person in range(1, PEOPLE)]

    async def as_newcomer() -> None:
        with closing(others.pop()) as newcomer:
            await _find(newcomer, "return a string")

    await watch.time("each other person's first search", as_newcomer, 40, len(others) - 1)


async def _find(client: Client, query: str) -> None:
    found = (await client.call("find_tools", query=query))["structuredContent"]["tools"]
    expect(bool(found) or query, True)
