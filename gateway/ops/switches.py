"""Disables and enables backends and tools, on every replica."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from gateway.auth.tokens.replicated import NotTheTenants, poll_forever
from gateway.base.tasks import supervise
from gateway.cluster.questions import Replicas
from gateway.cluster.store import StoreDown
from gateway.config.reader import ConfigError, nearest
from gateway.ops.actions import Actions
from gateway.ops.errors import OperationError
from gateway.ops.operator import Operator, OutOfReach
from gateway.ops.reports import Switched, SwitchRequest
from gateway.ops.subjects import ListedTools, choose_backends, find_tools, is_offered_to, subjects_of
from gateway.ops.switch_list import SwitchList
from gateway.ops.users import has_issuer
from gateway.policy.disabled import Switch
from gateway.policy.live_config import LiveConfig
from gateway.protocol.names import MAX_URI_LENGTH

MAX_SWITCHES = 10_000
MAX_SWITCHES_OF_TENANT = 1000


class Switches:
    """Keeps `config.disabled` in step with the stored list."""

    def __init__(
        self,
        config: LiveConfig,
        stored: SwitchList,
        listed_tools: ListedTools,
        replicas: Replicas,
        actions: Actions,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` ends whatever is under way that is now disabled."""
        self._config = config
        self._stored = stored
        self._listed_tools = listed_tools
        self._actions = actions
        self._on_change = on_change
        self._take_up = replicas.define("switches", bool, bool, self._take_up_here)
        config.disabled = stored.table()
        stored.on_change = self._apply

    async def start(self) -> list[asyncio.Task[None]]:
        """Returns the tasks that follow changes."""
        tasks = [supervise("switches", lambda: poll_forever(self._stored.follow_file))]
        if self._config.settings.redis:
            with suppress(StoreDown, ConfigError):  # The poll tries again, and logs it.
                await self._exchange()
            tasks.append(supervise("shared_switches", lambda: poll_forever(self._exchange)))
        return tasks

    async def _exchange(self) -> None:
        was_known = self._stored.known
        try:
            await self._stored.exchange()
        finally:
            if self._stored.known != was_known:
                self._apply()

    def _apply(self) -> None:
        self._config.disabled = self._stored.table()
        self._on_change()

    async def _take_up_here(self, _: bool) -> bool:
        await self._exchange()
        return True

    async def disable(self, operator: Operator, request: SwitchRequest) -> Switched:
        tenant = operator.confined(request.tenant)
        if tenant is not None and not has_issuer(self._config.settings, tenant):
            raise OperationError(f"No issuer has the tenant {tenant!r}.")
        switch, warnings = self._find(operator, request, tenant)
        same_tenant = [each for each in self._stored.entries if each.tenant == tenant]
        is_full = len(same_tenant) >= (MAX_SWITCHES if operator.tenant is None else MAX_SWITCHES_OF_TENANT)
        if is_full and all(each.target != switch.target for each in same_tenant):
            raise OperationError("Too many tools have been disabled. Deny this one in its policy.")
        return await self._record(operator, switch, warnings)

    async def enable(self, operator: Operator, request: SwitchRequest) -> Switched:
        """A switch can always be named as `status` lists it, even if its backend or its tool is gone."""
        tenant, in_force = operator.confined(request.tenant), self._stored.in_force
        if request.backend is None:
            switch = Switch(backend=request.name, tenant=tenant)
        else:
            switch = Switch(backend=request.backend, tool=request.name, tenant=tenant)
        if all(each.target != switch.target for each in in_force):
            switch, _ = self._find(operator, request, tenant)
        if all(each.target != switch.target for each in in_force):
            if operator.tenant is not None and self._is_off(switch):
                raise OutOfReach("It is not disabled for your tenant alone, so you cannot enable it.")
            raise OperationError(
                f"Nothing was enabled: {switch.describe()} is not disabled as such. See `status`."
            )
        enabled = await self._record(operator, msgspec.structs.replace(switch, lifted=True), [])
        if self._is_off(switch):
            enabled.warnings.append(
                "It is still off, since its whole backend, or it for all tenants, is disabled."
            )
        return enabled

    def _is_off(self, switch: Switch) -> bool:
        table = self._config.disabled
        return bool(table and table.covers(switch.backend, switch.tool, switch.tenant))

    def _find(
        self, operator: Operator, request: SwitchRequest, tenant: str | None
    ) -> tuple[Switch, list[str]]:
        """A misspelt name must be an error, or the operator would believe that the tool is off."""
        settings, policies, name = self._config.settings, self._config.policies, request.name
        backends = choose_backends(settings, policies, operator.tenant, request.backend)
        if request.backend is None and name in backends:
            return Switch(backend=name, tenant=tenant), []
        listed = {backend: self._listed_tools(backend, operator.tenant) for backend in backends}
        known = [
            subject
            for backend in backends
            for subject in subjects_of(settings, policies, backend, listed[backend])
            if subject.kind == "tools" and "*" not in subject.own_name
        ]
        found = [each for each in known if each.own_name == name] if request.backend else []
        found = found or find_tools(settings, policies, listed, name)
        if operator.tenant is not None:
            known = [each for each in known if is_offered_to(each.entry, operator.tenant)]
            found = [each for each in found if is_offered_to(each.entry, operator.tenant)]
        if len(found) > 1:
            owners = ", ".join(each.backend for each in found)
            raise OperationError(f"Several backends have a tool {name!r}. Give --backend: {owners}")
        if found:
            backend, own_name = found[0].backend, found[0].own_name
        elif request.backend and "*" not in name and 0 < len(name) <= MAX_URI_LENGTH:
            backend, own_name = request.backend, name
        else:
            names = [*backends, *(each.shown_name for each in known)]
            hint = nearest(name, names)[:200] if names else ""
            raise OperationError(f"There is no backend or tool {name!r}{hint}")
        is_listed = found and any(tool["name"] == own_name for tool in listed[backend] or ())
        doubt = f"The backend {backend} has not listed a tool {own_name!r}, so check the spelling."
        return Switch(backend=backend, tool=own_name, tenant=tenant), [] if is_listed else [doubt]

    async def _record(self, operator: Operator, switch: Switch, warnings: list[str]) -> Switched:
        switch = msgspec.structs.replace(
            switch,
            by=operator.display_name or operator.name,
            by_tenant=operator.tenant is not None,
            since=f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
        )
        with suppress(StoreDown):  # This entry must come after any that another replica has just made.
            await self._exchange()
        try:
            self._stored.record(switch)
        except NotTheTenants:
            raise OutOfReach(
                "An operator of all tenants has disabled it, so only they can change that."
            ) from None
        except ConfigError as error:
            raise OperationError(f"The change could not be stored: {error}") from None
        action = "enable" if switch.lifted else "disable"
        self._actions.record(operator, action, f"{action}d {switch.describe()}", switch.tenant)
        try:
            await self._exchange()
            _, missing = await self._take_up(True)
        except StoreDown:
            missing = [
                "Redis cannot be reached, so replicas with another `data_dir` get this when it is back."
            ]
        return Switched(switch=switch, everywhere=not missing, warnings=warnings + missing)
