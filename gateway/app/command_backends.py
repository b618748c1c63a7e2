"""Puts together the backends for a command that runs with no server, as `assembly` does for `serve`."""

import asyncio

from gateway.auth.context import CallerContext
from gateway.auth.credentials.accounts import Accounts
from gateway.auth.credentials.broker import Broker
from gateway.auth.tokens.authenticator import Authenticator
from gateway.backends.backend import Backend
from gateway.backends.capacity import Capacity
from gateway.backends.legacy.parking import Parking
from gateway.backends.pool import InstancePool, SharedByPools
from gateway.base.principal import Principal
from gateway.catalog.catalog import BackendCatalog
from gateway.cluster.memory import MemoryStore
from gateway.cluster.opening import open_store
from gateway.config.settings import Settings
from gateway.ops.inventory import Inventories, Inventory, InventoryFailure, read_inventory
from gateway.sandbox.packages.fetching import PackageSource
from gateway.telemetry.auditor import AuditEntry
from gateway.workers.pool import workers

MAX_DOWNLOADS = 4


async def fetch_inventories(settings: Settings, caller: Principal) -> Inventories:
    """Starts every backend, asks it what it offers to this caller, and stops it again."""
    store = await open_store(settings) if settings.has_accounts else MemoryStore()
    broker, accounts = Broker(settings), None
    if settings.has_accounts:
        accounts = Accounts(lambda: settings, store, Authenticator(settings, store))
    shared = SharedByPools(store, Parking(), Capacity(settings.server.instance_memory), lambda caller: False)
    context = CallerContext(caller, settings.limits, AuditEntry.unwritten(), None, "")

    downloads = asyncio.Semaphore(MAX_DOWNLOADS)

    async def fetch(name: str) -> Inventory | InventoryFailure:
        # A slow download must not count against `start_timeout`: it would end when this command does.
        if source := PackageSource.of(name, settings, settings.backends[name]):
            try:
                async with downloads:
                    await source.get()
            except (OSError, ValueError) as error:
                return InventoryFailure("backend_down", str(error))
        backend = Backend(InstancePool(name, settings, shared), broker, accounts)
        backend.pool.transports.lists_only = True
        catalog = BackendCatalog(backend, settings.server.message_size, store.events)
        try:
            return await read_inventory(backend, catalog, context)
        finally:
            await backend.pool.close()

    try:
        answers = await asyncio.gather(*map(fetch, settings.backends))
        return dict(zip(settings.backends, answers, strict=True))
    finally:
        if accounts:
            await accounts.close()
        await workers.close()
        await broker.close()
        await store.close()
