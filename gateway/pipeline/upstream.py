"""A backend as the pipeline sees it: with its credentials, its secrets and its catalog."""

import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from gateway.auth.broker import Broker
from gateway.backends.backend import Backend
from gateway.backends.call import Call, Owner
from gateway.backends.parking import Parking
from gateway.base.cache import Cache
from gateway.base.pacing import Paced
from gateway.base.principal import Principal
from gateway.config.settings import Settings
from gateway.config.template import SECRET_FILE_SECONDS, MissingSecret
from gateway.pipeline.catalog import Catalog
from gateway.pipeline.listings import ListReader
from gateway.pipeline.request import Request
from gateway.policy.detectors import Detector
from gateway.policy.given_secrets import secrets_of
from gateway.policy.redaction import Redactor, redactor
from gateway.protocol.errors import RpcError
from gateway.protocol.messages import LIST_CHANGES, Json
from gateway.store.interface import Store

if TYPE_CHECKING:
    from gateway.accounts.accounts import Accounts
    from gateway.pipeline.ownership import Ownership

MAX_REMEMBERED_SECRETS = 64


class Upstream:
    def __init__(self, name: str, settings: Settings, store: Store, broker: Broker, parking: Parking) -> None:
        self.name = name
        self.backend = Backend(name, settings, parking, self)
        self.settings = own = self.backend.settings
        self.prefix = own.prefix_as(name)
        self.ownership: Ownership | None = None
        self.accounts: Accounts | None = None
        """Set if each user connects an account of their own."""
        self._announce = Paced(self._tell_listeners)
        reader = ListReader(name, self.prefix, settings.server.message_size, self._list)
        self.catalog = Catalog(self.backend, reader, self._announce)
        self._store = store
        self._broker = broker
        self._varies = bool(own.auth or own.names - {"data"})
        self._has_files = any(part.path for template in own.templates for part in template.parts)
        self._secrets: Cache[str, tuple[float, dict[str, str], frozenset[str]]] = Cache(20_000)
        self._fixed_redactor: Redactor | None = None

    def serves(self, caller: Principal) -> bool:
        """Whoever lacks a secret's file does not see the backend."""
        try:
            if self._has_files:
                self.settings.require_secrets(caller)
        except MissingSecret:
            return False
        return True

    async def connected(self, caller: Principal) -> bool:
        """Raises Failure if the store cannot say."""
        return not self.accounts or bool(await self.accounts.connection(self.name, self.settings, caller))

    def forget(self, tenant: str, user: str) -> None:
        """All that came from a user's account, since the next may be another."""
        self.backend.stop_where(lambda owner: (owner.tenant, owner.user) == (tenant, user), "account")
        self.catalog.forget(tenant, user)
        for kind in LIST_CHANGES.values():
            self._announce(Owner(tenant, user), kind)

    async def prepare(self, request: Request, owner: Owner, method: str, params: Json) -> Call:
        credentials = {}
        if self.settings.auth:
            credentials = await self._broker.headers(
                self.name, self.settings, request.caller, request.authorization
            )
        return Call(owner, request.caller, method, params, request.limits, credentials)

    def run(self, call: Call) -> Awaitable[Json]:
        running = self.ownership.call(self, call) if self.ownership else self.backend.call(call)
        return self._minding_credential(running, call) if self.settings.auth else running

    async def _minding_credential(self, running: Awaitable[Json], call: Call) -> Json:
        try:
            return await running
        except RpcError as error:
            if error.reason == "backend_auth":
                self._broker.rejected(self.name, call.caller)
                if self.accounts and error.detail == "HTTP 401":
                    await self.accounts.refused(self.name, self.settings, call.caller, call.credentials)
            raise

    async def _list(self, request: Request, owner: Owner, method: str, params: Json) -> Json:
        call = await self.prepare(request, owner, method, params)
        try:
            result = await self.run(call)
        except RpcError as error:
            if error.reason != "token_renewed":
                raise
            call = await self.prepare(request, owner, method, params)
            result = await self.run(call)
        return self.redactor(call.caller, call.credentials).json(result)

    def redactor(
        self, caller: Principal, credentials: dict[str, str], detectors: tuple[Detector, ...] = ()
    ) -> Redactor:
        if self._varies or detectors:
            return redactor(self._secrets_given(caller, credentials), detectors)
        if self._fixed_redactor is None:
            self._fixed_redactor = redactor(self._secrets_given(caller, credentials), ())
        return self._fixed_redactor

    def _secrets_given(self, caller: Principal, credentials: dict[str, str]) -> frozenset[str]:
        """Earlier ones too: a running child still holds a secret whose file has been replaced."""
        key = caller.key if self.backend.tells_users_apart else caller.tenant if self.settings.names else ""
        checked_at, last_credentials, secrets = self._secrets.get(key) or (0, {}, frozenset())
        now = time.monotonic()
        if now - checked_at > SECRET_FILE_SECONDS or credentials != last_credentials or self._has_files:
            try:
                current = secrets_of(self.settings, caller, credentials)
            except MissingSecret:
                return secrets
            if self.accounts:
                current |= self.accounts.secrets(self.name, caller)
            secrets = current | secrets if len(secrets) < MAX_REMEMBERED_SECRETS else current
            self._secrets.put(key, (now, credentials, secrets), self.settings.idle + 3600)
        return secrets

    def redact(self, caller: Principal) -> Callable[[str], str]:
        return self.redactor(caller, {}).text

    def to_session(self, session: str, message: Json) -> None:
        self._store.publish("session", {"session": session, "deliver": message})

    def needs_owner(self, owner: Owner) -> bool:
        """Whether only one replica may have this instance."""
        return not (owner.is_spare or self.backend.stateless or self.settings.replicate)

    def changed(self, owner: Owner, change: str) -> None:
        self.changed_here(owner, change)
        if self.ownership and self.needs_owner(owner):
            self.ownership.changed(self.name, owner, change)

    def changed_here(self, owner: Owner, change: str) -> None:
        """Each replica has its own catalog, and tells its own listeners."""
        for kind in self.catalog.changed(owner, change):
            self._announce(Owner(owner.tenant, owner.user) if owner.is_spare else owner, kind)

    def _tell_listeners(self, owner: Owner, kind: str) -> None:
        self._store.publish("lists", {"backend": self.name, "owner": owner, "kind": kind}, everywhere=False)
