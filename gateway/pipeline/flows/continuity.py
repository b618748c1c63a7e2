"""Notices when marks have been lost, since an empty table would otherwise say that nobody has read anything.

The table of marks holds one extra record, its header, with a random id. Each replica notes that id in its
data folder. A header that is missing or has another id shows a loss, and so does a restart of Redis, which
may have come back from an old snapshot.
"""

import logging
import secrets
import time
from contextlib import suppress
from typing import Literal

import msgspec

from gateway.base.sealing import Sealer
from gateway.cluster.store import Store, StoreDown, Table
from gateway.cluster.tables import FileTable
from gateway.pipeline.flows.records import Records

HEADER_KEY = "header"

log = logging.getLogger(__name__)


class Header(msgspec.Struct, frozen=True, kw_only=True):
    """What is known of the table as a whole."""

    version: Literal[1] = 1
    id: str
    epoch: str
    """That of the store, when the header was written."""
    lost_at: float = 0
    """When a loss was last noticed."""
    full_until: dict[str, float] = {}
    """For a tenant that has had too many marked users, when its new users are recorded again."""


class Continuity:
    """Keeps the header. Its coroutines raise StoreDown if the table cannot be used."""

    def __init__(self, store: Store, table: Table, local: FileTable, sealer: Sealer) -> None:
        self._store = store
        self._headers = Records(table, sealer, Header, lambda: self._new_header(is_loss=True))
        self._local = local
        self._known_id: str | None = None
        self.has_dropped_marks = False
        """Set it to have the next check record a loss."""
        self.header = Header(id="", epoch="")
        """As it was last read."""

    async def check(self) -> Header:
        """Returns the header, after recording any loss in it."""
        if self._known_id is None:
            self._known_id = (await self._local.get(HEADER_KEY) or b"").decode(errors="replace")
        has_dropped_marks = self.has_dropped_marks
        header = await self._headers.update(HEADER_KEY, lambda old: self._checked(old, has_dropped_marks))
        assert header is not None
        if has_dropped_marks:
            self.has_dropped_marks = False
        self.header = header
        if header.id != self._known_id:
            if self._known_id:
                log.warning(
                    "flow marks may have been lost, so everyone counts as marked for `flows.memory`; "
                    "`mcp-gateway marks --clear` ends that for one user"
                )
            self._known_id = header.id
            with suppress(StoreDown):  # This process still knows the id.
                await self._local.put_many({HEADER_KEY: header.id.encode()})
        return header

    async def note_full(self, tenants: list[str], until: float, forget_before: float) -> None:
        def noted(old: Header | None) -> Header:
            header = self._checked(old, has_dropped_marks=False)
            recent = {tenant: end for tenant, end in header.full_until.items() if end > forget_before}
            return msgspec.structs.replace(header, full_until=recent | dict.fromkeys(tenants, until))

        await self._headers.update(HEADER_KEY, noted)
        await self.check()

    def _checked(self, header: Header | None, has_dropped_marks: bool) -> Header:
        if header is None:
            return self._new_header(is_loss=bool(self._known_id) or has_dropped_marks)
        # A new replica that finds an emptied table takes it for a new one. So the others must tell.
        is_unnoticed = bool(self._known_id) and header.id != self._known_id and not header.lost_at
        if is_unnoticed or has_dropped_marks or header.epoch != self._store.epoch:
            return self._new_header(is_loss=True)
        return header

    def _new_header(self, is_loss: bool) -> Header:
        return Header(id=secrets.token_hex(8), epoch=self._store.epoch, lost_at=time.time() if is_loss else 0)
