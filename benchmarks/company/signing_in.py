"""Signing in through the gateway, and using and refreshing its tokens."""

from benchmarks.backend import Json
from benchmarks.client import Client
from benchmarks.company.site import PEOPLE, Site, company_row
from benchmarks.company.timing import Stopwatch
from benchmarks.rig import ALLOW_ALL, stdio_backend
from benchmarks.run import Run
from benchmarks.work import small_call
from gateway.auth.server.sign_ins import USER_SIGN_INS
from tests.sign_in.app import App

SIZES = ((10, 2), (PEOPLE, 200))
"""People, and the groups of each."""


async def sign_in(run: Run) -> None:
    note = (
        "A sign-in is registration, consent, the provider and the code: seven requests, each on a new"
        " connection. Its time includes the client's and the provider's work, as does that of a refresh."
    )
    for people, groups in SIZES:
        with company_row(run, f"Sign-in, {people} people in {groups} groups each", note) as site:
            backend = stdio_backend("modern") | {"isolation": "shared"}
            async with site.serve({"bench": backend}, ALLOW_ALL) as watch:
                await _steps(site, watch, people, [f"group-{number}" for number in range(groups)])


async def _steps(site: Site, watch: Stopwatch, people: int, groups: list[str]) -> None:
    signed_in: list[tuple[App, Json]] = []
    clients: list[Client] = []

    async def sign_in_as(person: int) -> None:
        site.sit_at_provider(person, groups=groups)
        app = App(site)
        signed_in.append((app, await app.sign_in()))

    async def refresh() -> None:
        app, tokens = signed_in.pop()
        token = (await app.refreshed(tokens))["access_token"]
        clients.append(Client(site.gateway.port, "modern", token))

    await watch.time("a whole sign-in", lambda: sign_in_as(len(signed_in)), people - 1, people - 1)
    await watch.time("a refresh", refresh, 9, people - 1)
    client, tokens = site.client(0), [each.token for each in clients]
    await small_call(client, "bench_echo")  # It starts the backend.
    await watch.time("a call with the provider's token", lambda: small_call(client, "bench_echo"))

    async def with_new_token() -> None:
        client.token = tokens.pop()
        await small_call(client, "bench_echo")

    await watch.time("a call with a new token of the gateway's", with_new_token, most=len(tokens) - 1)
    await watch.time("a call with a known token of the gateway's", lambda: small_call(client, "bench_echo"))
    if people == PEOPLE:
        for _ in range(USER_SIGN_INS):
            await sign_in_as(0)
        await watch.time(f"a sign-in of someone who has {USER_SIGN_INS}", lambda: sign_in_as(0))
