"""Lists that outlast a restart of the gateway, so that a backend which starts slowly is in the first list."""

import hashlib
import logging
import zlib
from asyncio import to_thread
from typing import Any

import msgspec

from gateway.backends.restart_file import RestartFile
from gateway.base.sealing import Sealer
from gateway.catalog.items import Definitions
from gateway.catalog.listings import SERVER, Listing
from gateway.cluster.store import Store, StoreDown
from gateway.config.backends import BackendSettings
from gateway.protocol.large_json import Piece, encode_in_pieces
from gateway.protocol.messages import Json
from gateway.workers.in_flight import Owner
from gateway.workers.pacing import encoded_list
from gateway.workers.unparsed import Unparsed

log = logging.getLogger(__name__)

SAVED_KINDS = (SERVER, "tools", "prompts")
"""Resources are data, and are never written down."""
KEEP_SECONDS = 30 * 86400
MAX_SAVED_LISTS = 300
"""For each backend. That is the lists of 100 tenants, if they differ by tenant."""
MAX_SAVED_SIZE = 2**20
"""Bytes of one list, once compressed."""


class SavedList(msgspec.Struct):
    """One list as it is stored."""

    version: int
    capabilities: Json
    instructions: str
    definitions: Any


class SavedLists:
    """Saves and loads lists. A saved list opens only while its backend is launched in the same way.

    They are a cache, so a list that cannot be saved or loaded is simply read from its backend.
    """

    def __init__(self, storage: Store | RestartFile, sealer: Sealer) -> None:
        self._storage = storage
        self._sealer = sealer

    async def save(
        self, backend: str, settings: BackendSettings, tenant: str, kind: str, listing: Listing
    ) -> None:
        definitions = [item.definition for item in listing.items.values()]
        encoded = await encoded_list(Owner(tenant, ""), definitions, listing.largest_size)
        saved = SavedList(1, listing.capabilities, listing.instructions, encoded)
        packed = await to_thread(_compressed, encode_in_pieces(saved))
        if len(packed) > MAX_SAVED_SIZE:
            return
        key = f"{kind}/{tenant}"
        sealed = self._sealer.seal(packed, "list", backend, key, _launch_digest(settings))
        try:
            await self._storage.put(f"lists/{backend}", key, sealed, KEEP_SECONDS, MAX_SAVED_LISTS)
        except StoreDown as down:
            log.debug("backend %s: its %s list was not saved: %s", backend, kind, down.detail)

    async def load(self, backend: str, settings: BackendSettings, tenant: str, kind: str) -> Unparsed | None:
        """Returns the text for `read_saved_list`."""
        key = f"{kind}/{tenant}"
        try:
            sealed = await self._storage.get(f"lists/{backend}", key)
        except StoreDown:
            return None
        packed = self._sealer.open(sealed or b"", "list", backend, key, _launch_digest(settings))
        return None if packed is None else Unparsed(await to_thread(zlib.decompress, packed))


def read_saved_list(text: Unparsed) -> tuple[Json, str, Definitions] | None:
    """A job for `workers.run_if_slow`. Returns the capabilities, the instructions and the definitions."""
    parsed = text.parse()
    if parsed["version"] != 1:
        return None
    saved = msgspec.convert(parsed, SavedList)
    return saved.capabilities, saved.instructions, Definitions.of(saved.definitions)


def _compressed(pieces: list[Piece]) -> bytes:
    compressor = zlib.compressobj()
    return b"".join(map(compressor.compress, pieces)) + compressor.flush()


def _launch_digest(settings: BackendSettings) -> str:
    """Covers what decides which server answers, and what is redacted from its lists."""
    described = (
        settings.command,
        str(settings.cwd),
        [*settings.env, *settings.headers],
        [template.parts for template in settings.templates],
        settings.isolation,
        settings.secrets,
    )
    return hashlib.sha256(msgspec.json.encode(described, order="sorted")).hexdigest()
