"""One configured backend, as the catalog and the pipeline use it."""

from collections.abc import Awaitable

from gateway.auth.context import CallerContext
from gateway.auth.credentials.accounts import Accounts
from gateway.auth.credentials.broker import Broker
from gateway.backends.call import Call
from gateway.backends.pool import InstancePool
from gateway.backends.replicas.leases import Leases
from gateway.base.instance_key import InstanceKey
from gateway.base.principal import Principal
from gateway.config.settings import Settings
from gateway.config.template import MissingSecret
from gateway.protocol.apps import APPS_CAPABILITY
from gateway.protocol.errors import Failure, RpcError
from gateway.protocol.messages import Json


class Backend:
    """Adds the backend's credential to a call, and sends it to the replica and instance that serve it.

    The pool and everything below it never see the client's token: `new_call` is where it is left behind.
    """

    def __init__(
        self, pool: InstancePool, broker: Broker, accounts: Accounts | None, leases: Leases | None = None
    ) -> None:
        self.name = pool.name
        self.pool = pool
        self.secrets = pool.secrets
        self.settings = settings = pool.settings
        self.prefix = settings.prefix_as(self.name)
        self.accounts = accounts if settings.needs_account else None
        """Set if each user connects an account of their own."""
        self._has_user_secrets = bool(settings.user_secrets)
        self._broker = broker
        self._leases = leases
        if self.accounts:
            self.secrets.account_secrets = self._account_secrets

    def reconfigure(self, settings: Settings) -> None:
        """Takes up settings that launch the backend in the same way, and keeps its instances."""
        self.pool.reconfigure(settings)
        self.settings = self.pool.settings
        self.prefix = self.settings.prefix_as(self.name)

    def serves(self, caller: Principal) -> bool:
        """False if the backend needs a secret from a file of the caller's, and they have no such file."""
        try:
            if self.secrets.can_rotate:
                self.settings.require_secrets(caller)
        except MissingSecret:
            return False
        return True

    async def is_connected(self, caller: Principal) -> bool:
        """Whether the caller has the account that the backend needs, if any. Raises Failure if unknown."""
        return not self.accounts or bool(await self.accounts.connection(self.name, self.settings, caller))

    async def new_call(
        self, context: CallerContext, instance_key: InstanceKey, method: str, params: Json
    ) -> Call:
        caller = context.caller
        credentials: dict[str, str] = {}
        if self.accounts and self._has_user_secrets:
            credentials = await self.accounts.user_secrets(self.name, self.settings, caller)
        if self.settings.auth:
            if self.accounts and not self._has_user_secrets:
                credentials = await self.accounts.headers(self.name, self.settings, caller)
            else:
                credentials |= await self._broker.headers(
                    self.name, self.settings, caller, context.authorization
                )
        return Call(instance_key, caller, method, params, context.limits, credentials)

    def send(self, call: Call) -> Awaitable[Json]:
        """Not a coroutine, so that a call with no credential does not pay for one more."""
        sending = self._leases.call(self.pool, call) if self._leases else self.pool.call(call)
        if self.settings.auth or self.accounts:
            return self._renew_credential_if_refused(sending, call)
        return sending

    async def _renew_credential_if_refused(self, sending: Awaitable[Json], call: Call) -> Json:
        try:
            return await sending
        except RpcError as error:
            if error.reason == "backend_auth":
                self._broker.rejected(self.name, call.caller)
                if self._has_user_secrets and error.backend_status == 401:
                    message = f"{self.name} refused the user's key. To enter another, connect again."
                    raise Failure("backend_auth", message, detail=error.detail) from None
                if self.accounts and error.backend_status == 401:
                    await self.accounts.refused(self.name, self.settings, call.caller, call.credentials)
            raise

    async def read_page(
        self, context: CallerContext, instance_key: InstanceKey, method: str, params: Json
    ) -> Json:
        """One page of a list, with secrets redacted. Reading is harmless, so a refused token gets a retry."""

        async def new_call() -> Call:
            call = await self.new_call(context, instance_key, method, params)
            # All clients share this list, and some servers mention pages only to a client that shows them.
            call.capabilities = {"extensions": APPS_CAPABILITY}
            return call

        call = await new_call()
        try:
            result = await self.send(call)
        except RpcError as error:
            if error.reason != "token_renewed":
                raise
            call = await new_call()
            result = await self.send(call)
        return await self.secrets.redact_list(call.caller, call.credentials, result)

    def _account_secrets(self, caller: Principal) -> set[str]:
        assert self.accounts
        return self.accounts.secrets(self.name, caller)
