"""A gateway at which a company's people sign in, with the tests' identity provider and browser."""

import itertools
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import httpx2

from benchmarks.backend import Json
from benchmarks.client import Client, Failure
from benchmarks.company.timing import NOTE, Stopwatch
from benchmarks.report import Table
from benchmarks.rig import ALL_CORES, ALLOW_ALL, Rig, stdio_backend
from benchmarks.run import Run
from tests.auth.providers import OpenIdProvider
from tests.console.browsing import Browser, text_of
from tests.interop.company import making
from tests.sign_in.app import URL, Network

PEOPLE = 400
OPERATOR = 0
"""The number of a person in the group `platform`, who may use every tool, approve, and open the console."""


class Site:
    """The gateway of one row. People are known by their numbers."""

    def __init__(self, rig: Rig, table: Table, provider: OpenIdProvider, seconds: float) -> None:
        self.rig, self.table, self.provider = rig, table, provider
        self.data_dir = rig.new_folder()
        self._seconds = seconds
        self._browsers: dict[int, Browser] = {}

    @asynccontextmanager
    async def serve(
        self, backends: dict[str, Json], policy: Json, **settings: object
    ) -> AsyncIterator[Stopwatch]:
        """Starts the gateway, which may use all cores, and the other tenant."""
        usual = {
            "url": URL,
            "data_dir": str(self.data_dir),
            "issuers": [self.provider.entry(sign_in="gateway"), {"issuer": "local", "tenant": "quiet"}],
            "console": {"operators": [{"tenant": "acme", "groups": ["platform"], "all_tenants": True}]},
            "server": {"address_rate": "1000000/second"},
        }
        policy = {"defaults": {"tenants": ["acme"]}} | policy
        backends = backends | {"quiet": stdio_backend("modern")}
        self.config = self.rig.configure(backends, policy, **usual | settings)
        self.rig.write_policy(self.config, "quiet", {"defaults": {"tenants": ["quiet"]}} | ALLOW_ALL)
        self.gateway = await self.rig.serve(self.config, ALL_CORES)
        async with Stopwatch(self.gateway, self.table, self._seconds) as watch:
            yield watch

    def urls(self) -> Iterator[str]:
        """Tells `Network` where the gateway is."""
        return itertools.repeat(f"http://127.0.0.1:{self.gateway.port}/mcp")

    def client(self, person: int, endpoint: str = "") -> Client:
        """It has a token of the provider's, which nobody has used yet."""
        claims = making.person(person) | {"azp": making.CLIENTS[person % 4], "aud": URL, "org": None}
        path = f"/mcp/{endpoint}".removesuffix("/")
        return Client(self.gateway.port, "modern", self.provider.token(**claims), path=path)

    def sit_at_provider(self, person: int, **claims: object) -> None:
        """Makes this the person whom the provider signs in."""
        claims = making.person(person) | claims
        self.provider.users[claims["sub"]], self.provider.current = claims, claims["sub"]

    def browser(self, person: int) -> Browser:
        self.sit_at_provider(person)
        if person not in self._browsers:
            self._browsers[person] = Browser(URL, transport=Network(self))
        return self._browsers[person]

    async def open(self, person: int, path: str, shows: str) -> httpx2.Response:
        """`shows` is a pattern that the page must have."""
        page = await self.browser(person).get(path)
        if page.status_code != 200 or not re.search(shows, page.text.rpartition("</style>")[2]):
            raise Failure(f"HTTP {page.status_code}, with no {shows!r}: {text_of(page):.400}")
        return page


@contextmanager
def company_row(run: Run, title: str, note: str = "") -> Iterator[Site]:
    with run.row(title, f"{NOTE} {note}".strip()) as (rig, table), OpenIdProvider() as provider:
        yield Site(rig, table, provider, run.seconds / 8)
