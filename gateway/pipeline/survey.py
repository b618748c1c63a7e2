"""Asks the live backends what they offer, for the commands that run without a server."""

import asyncio
import time
from datetime import UTC, datetime
from typing import NamedTuple

from gateway.auth.broker import Broker
from gateway.backends.parking import Parking
from gateway.base.principal import Principal
from gateway.config.settings import Settings
from gateway.pipeline.catalog import SERVER
from gateway.pipeline.items import KINDS
from gateway.pipeline.request import Request
from gateway.pipeline.routing import listing_of
from gateway.pipeline.upstream import Upstream
from gateway.protocol.errors import RpcError
from gateway.protocol.messages import Json
from gateway.store.memory import MemoryStore
from gateway.telemetry.record import Record


class Survey(NamedTuple):
    """The backend's own definitions, exactly as the running gateway would hold them."""

    instructions: str
    tools: list[Json]
    prompts: list[Json]
    resources: list[Json]
    templates: list[Json]


async def survey(settings: Settings, caller: Principal) -> dict[str, Survey | RpcError]:
    store, parking = MemoryStore(), Parking()
    broker = Broker(settings, store)
    request = Request(Record(datetime.now(UTC), ""), time.monotonic(), settings.limits, caller)

    async def ask(name: str) -> Survey | RpcError:
        upstream = Upstream(name, settings, store, broker, parking)
        try:
            server = await listing_of(upstream, request, SERVER)
            listings = [await listing_of(upstream, request, kind) for kind in KINDS]
        except RpcError as error:
            return error
        finally:
            await upstream.backend.close()
        return Survey(
            server.instructions, *([item.definition for item in each.items.values()] for each in listings)
        )

    try:
        return dict(zip(settings.backends, await asyncio.gather(*map(ask, settings.backends)), strict=True))
    finally:
        await broker.close()
