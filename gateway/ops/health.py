"""Probes the backends, and says which of them this replica finds well.

A probe goes to an instance that is already running. If none is, the gateway connects to an HTTP backend, or
starts one spare child unless the last one ended well and its files are unchanged. It starts nothing for a
backend that must be told a tenant or a user, and never keeps an instance from ending when idle.
"""

import asyncio
import time
from contextlib import suppress

import msgspec

from gateway.auth.context import CallerContext
from gateway.backends.adapter import Adapter
from gateway.backends.backend import Backend
from gateway.backends.call import Call
from gateway.backends.instance import Activity, Instance
from gateway.backends.registry import BackendRegistry
from gateway.backends.transports.interface import NotSent, backend_down
from gateway.base.principal import Principal
from gateway.base.tasks import spawn
from gateway.ops.reports import BackendStatus, HealthState
from gateway.ops.subjects import is_in_use
from gateway.policy.live_config import LiveConfig
from gateway.protocol.errors import Failure, RpcError
from gateway.sandbox.denials import DENIALS, Denial
from gateway.sandbox.launch_files import last_change
from gateway.telemetry.auditor import AuditEntry
from gateway.telemetry.failures import CREDENTIAL_OUTCOMES, BackendError, CallFailures
from gateway.telemetry.metrics import BACKEND_UP

PROBE_EVERY_SECONDS = 10
PING_SECONDS = 3
LIST_SECONDS = 5
CONNECT_SECONDS = 15
ERRORS_IN_A_ROW = 3
MAX_REFUSALS = 10
STALE_SECONDS = 30
FORGET_SECONDS = 300
"""A failure that nothing has confirmed for this long no longer decides a backend's state."""

_NOBODY = Principal(tenant="", user="")
_NO_VERDICT = ("instances", "backend_busy", "store_down", "moved")
"""These say nothing of the backend: the probe never reached it."""


class _Probes:
    """What the probes of one backend have found."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.answered = 0.0
        self.error: BackendError | None = None
        self.missing_file: BackendError | None = None
        """Set for as long as no new child could start."""
        self.files_changed = 0.0
        """When the backend's program or script was last changed."""
        self.running: asyncio.Task[None] | None = None


class Health:
    """Combines the probes, the starts and ends of instances, and the outcomes of calls."""

    def __init__(self, config: LiveConfig, registry: BackendRegistry, failures: CallFailures) -> None:
        self._config = config
        self._registry = registry
        self._failures = failures
        self._probes: dict[str, _Probes] = {}

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(PROBE_EVERY_SECONDS)
                self._begin_probes()
        finally:
            for probes in self._probes.values():
                if probes.running:
                    probes.running.cancel()

    async def probe_now(self, seconds: float) -> None:
        """Probes that take longer go on in the background."""
        if running := self._begin_probes(is_requested=True):
            await asyncio.wait(running, timeout=seconds)

    def _begin_probes(self, is_requested: bool = False) -> list[asyncio.Task[None]]:
        running = []
        for name, probes in self._current().items():
            if self._is_disabled(name, None) or not is_in_use(self._config.policies, name):
                _report(name, "unknown")
                continue
            if probes.running is None or probes.running.done():
                probes.running = spawn(self._probe(probes, is_requested))
            running.append(probes.running)
        return running

    def _current(self) -> dict[str, _Probes]:
        """A backend that a reload has replaced starts with a clean record."""
        backends = self._registry.backends
        for name, probes in list(self._probes.items()):
            if backends.get(name) is not probes.backend:
                del self._probes[name]
                self._failures.forget(name)
                _report(name, "unknown")
        for name in backends.keys() - self._probes.keys():
            self._probes[name] = _Probes(backends[name])
        return self._probes

    async def _probe(self, probes: _Probes, is_requested: bool) -> None:
        backend, pool = probes.backend, probes.backend.pool
        if backend.settings.command:
            await self._look_at_files(probes)
        started = [each for each in pool.instances() if each.adapter and not each.adapter.connection.failure]
        instance = min(started, key=lambda each: (bool(each.key.user), each.activity), default=None)
        try:
            if instance:
                if await self._answers(backend, instance):
                    probes.answered = time.time()
            elif self._may_start(probes, is_requested):
                await self._start_spare(backend)
                probes.answered = time.time()
        except RpcError as error:
            failure = BackendError.of(error, instance.key.tenant if instance else "")
            # The pool knows why a child failed to start. This error may say only that it is being put off.
            is_on_record = not instance and backend.settings.command and pool.last_failure
            if error.reason not in _NO_VERDICT and not is_on_record:
                probes.error = failure
        if self._probes.get(backend.name) is probes:
            _report(backend.name, self._state(probes))

    async def _look_at_files(self, probes: _Probes) -> None:
        settings, name = self._config.settings, probes.backend.name
        if name not in settings.backends:
            return  # A reload has just removed it.
        try:
            probes.files_changed = await asyncio.to_thread(last_change, settings, name)
            probes.missing_file = None
        except OSError as error:
            probes.missing_file = BackendError(f"no new child can start: {error}", time.time(), "")

    def _may_start(self, probes: _Probes, is_requested: bool) -> bool:
        """A child that ended well is started again only for a reason, or `idle` would free no memory."""
        backend = probes.backend
        if not backend.pool.lists_alike_for_all:
            return False
        if backend.settings.url or self._state(probes) in ("failing", "unknown"):
            return True
        if backend.pool.last_start and backend.pool.last_start.time < probes.files_changed <= time.time():
            return True
        return is_requested and self._last_answer(probes) < time.time() - STALE_SECONDS

    async def _new_call(self, backend: Backend) -> Call:
        context = CallerContext(_NOBODY, self._config.settings.limits, AuditEntry.unwritten(), None, "")
        return await backend.new_call(context, backend.pool.listing_key_for(_NOBODY), "server/discover", {})

    async def _start_spare(self, backend: Backend) -> None:
        # A child may have a package to download first, so only its `start_timeout` bounds it.
        try:
            async with asyncio.timeout(CONNECT_SECONDS if backend.settings.url else None):
                await backend.send(await self._new_call(backend))
        except TimeoutError:
            raise backend_down(f"it has not answered within {CONNECT_SECONDS} s") from None

    async def _answers(self, backend: Backend, instance: Instance) -> bool:
        """Returns False if that cannot be told. Raises RpcError if the instance is unwell."""
        adapter = instance.adapter
        assert adapter
        if backend.pool.lists_alike_for_all:
            call = await self._new_call(backend)
        else:
            caller = Principal(tenant=instance.key.tenant, user=instance.key.user)
            credentials = adapter.connection.transport.credentials
            call = Call(instance.key, caller, "", {}, self._config.settings.limits, credentials)
        last_used, received = instance.last_used, adapter.connection.messages_received
        try:
            await _ask_anything(adapter, call)
        except TimeoutError:
            # A server with one thread is silent for as long as it works on a call.
            has_worked = instance.activity == Activity.WORKING or instance.last_used != last_used
            if adapter.connection.messages_received != received:
                return True
            if backend.settings.command and has_worked:
                return False
            raise backend_down(f"it has not answered within {PING_SECONDS + LIST_SECONDS} s") from None
        except NotSent:
            return False  # The instance is replaced, and the next probe tries the new one.
        except Failure as failure:
            if instance not in backend.pool.instances():
                return False  # It was stopped meanwhile. If it failed, the pool has a record of that.
            # The credential of someone's last call may have expired since. The refusal is an answer.
            if failure.reason != "backend_auth" or backend.pool.lists_alike_for_all:
                raise
        except RpcError:
            pass  # A server need not know the method. Its error is an answer.
        return True

    def _is_disabled(self, backend: str, tenant: str | None) -> bool:
        return bool(self._config.disabled and self._config.disabled.covers(backend, None, tenant))

    def _last_answer(self, probes: _Probes) -> float:
        start = probes.backend.pool.last_start
        return max(probes.answered, start.time if start else 0)

    def _counts(self, backend: Backend, error: BackendError) -> bool:
        """One user's refused credential does not make a backend unwell."""
        return not (error.outcome in CREDENTIAL_OUTCOMES and backend.pool.tells_users_apart)

    def _last_silence(self, probes: _Probes) -> BackendError | None:
        """Returns the latest failure of a probe or an instance."""
        if probes.missing_file:
            return probes.missing_file
        errors = filter(None, (probes.error, probes.backend.pool.last_failure))
        counted = (error for error in errors if self._counts(probes.backend, error))
        return max(counted, key=lambda error: error.time, default=None)

    def _state(self, probes: _Probes) -> HealthState:
        name, recent = probes.backend.name, time.time() - FORGET_SECONDS
        silence, answered = self._last_silence(probes), self._last_answer(probes)
        if probes.missing_file:
            return "failing"
        if silence and silence.time > answered:
            return "failing" if silence.time > recent else "unknown"
        error = self._failures.latest.get(name)
        if error and self._failures.in_a_row.get(name, 0) >= ERRORS_IN_A_ROW:
            # Calls that got no answer at all say nothing once the backend answers again.
            is_outdated = error.time < recent or (error.outcome == "backend_down" and error.time < answered)
            if not is_outdated and self._counts(probes.backend, error):
                return "erroring"
        return "ok" if answered else "unknown"

    def status_of(self, name: str, tenant: str | None) -> BackendStatus:
        """With a tenant, it leaves out what belongs to others."""
        probes = self._current()[name]
        pool, state, silence = probes.backend.pool, self._state(probes), self._last_silence(probes)
        errors = [silence] if state == "failing" else [silence, self._failures.latest.get(name)]
        status = BackendStatus(
            name=name,
            transport="stdio" if pool.settings.command else "http",
            state="disabled" if self._is_disabled(name, tenant) else state,
            checked=max(self._last_answer(probes), silence.time if silence else 0) or None,
            instances=sum(tenant in (None, instance.key.tenant) for instance in pool.instances()),
        )
        if tenant is None:  # The sandbox does not record whose child it has refused something.
            status = msgspec.structs.replace(status, refused_connections=_sandbox_refusals(name))
        if start := pool.last_start:
            status = msgspec.structs.replace(status, era=start.era)
            if tenant is None or start.tenant in ("", tenant):
                status = msgspec.structs.replace(status, server=start.server, version=start.version)
        if error := max(filter(None, errors), key=lambda error: error.time, default=None):
            is_shown = tenant is None or error.tenant in ("", tenant)
            text = error.text if is_shown else "it has failed for another tenant"
            status = msgspec.structs.replace(status, last_error=text, last_error_time=error.time)
        return status


async def _ask_anything(adapter: Adapter, call: Call) -> None:
    """Some servers ignore a ping, so silence is followed by a request for a list. Raises TimeoutError."""
    with suppress(TimeoutError):
        async with asyncio.timeout(PING_SECONDS):
            await adapter.ping(call)
            return
    kind = next((kind for kind in ("tools", "prompts") if kind in adapter.capabilities), "resources")
    async with asyncio.timeout(LIST_SECONDS):
        await adapter.call(msgspec.structs.replace(call.then(f"{kind}/list", {}), is_probe=True))


def _sandbox_refusals(backend: str) -> list[str]:
    records = sorted((each for each in DENIALS.all() if each.backend == backend), key=lambda each: -each.last)
    return [
        str(Denial(each.kind, each.target, each.key, each.value, each.advice))
        for each in records[:MAX_REFUSALS]
    ]


def _report(backend: str, state: HealthState) -> None:
    """A backend of which nothing is known has no sample."""
    if state == "unknown":
        BACKEND_UP.remove(backend)
    else:
        BACKEND_UP.labels(backend).set(state != "failing")
