"""The process: its two ports, its signals, and an orderly end."""

import asyncio
import logging
import math
import signal
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import TYPE_CHECKING, TypeAlias

import uvloop
from prometheus_client import REGISTRY

from gateway.app.assembly import Gateway
from gateway.app.redis_servers import RedisServers
from gateway.app.reloading import Reloader, fingerprint
from gateway.app.routes import admin_routes
from gateway.app.tuning import collect_garbage, raise_descriptor_limit, tune_process
from gateway.base.allocator import share_one_heap
from gateway.base.tasks import supervise
from gateway.cluster.opening import open_store
from gateway.cluster.store import SharedStore, Store
from gateway.config.reader import ConfigError
from gateway.config.settings import ServerSettings, Settings
from gateway.config.units import Address
from gateway.ops.presence import announce_running
from gateway.policy.live_config import LiveConfig
from gateway.policy.policies import Policies
from gateway.sandbox.host_support import confinement_warning
from gateway.sandbox.network.reserved import RESERVED
from gateway.telemetry.audit import AuditLog
from gateway.telemetry.history.writing import HistoryWriter
from gateway.telemetry.journal import FILE_SIZE
from gateway.telemetry.logs import background_logging
from gateway.telemetry.metrics import CONNECTIONS, TASKS
from gateway.telemetry.traces import CannotTrace, tracing
from gateway.web.server import HttpServer
from gateway.web.tls import Certificate

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

log = logging.getLogger(__name__)

MAX_ADMIN_CONNECTIONS = 32

OnReady: TypeAlias = Callable[[Gateway], Awaitable[None]]


def run(settings: Settings, on_ready: OnReady | None = None) -> None:
    share_one_heap()
    try:
        with (
            background_logging(),
            closing(_open_audit_log(settings)) as audit_log,
            announce_running(settings.data_dir),
            tracing() as tracer,
        ):
            uvloop.run(_serve(settings, audit_log, tracer, on_ready))
    except (OSError, CannotTrace) as error:
        raise ConfigError(settings.file, str(error)) from None


def _open_audit_log(settings: Settings) -> AuditLog:
    history = None if settings.history == "off" else HistoryWriter(settings.data_dir, settings.history)
    refuse = settings.on_audit_failure == "refuse"
    try:
        return AuditLog(settings.audit, settings.data_dir, refuse_on_failure=refuse, history=history)
    except OSError as error:
        advice = f"`data_dir` must be writable, with room for a journal of {FILE_SIZE // 2**20 + 1} MiB"
        raise ConfigError(settings.file, f"the audit log cannot be opened: {error} ({advice})") from None


def _client_capacity(settings: Settings) -> int:
    """Clients get half of the descriptors, so that no flood can keep us from reading a file or a pipe."""
    descriptors = raise_descriptor_limit()
    capacity = min(settings.server.connections, descriptors // 2)
    if capacity < settings.server.connections:
        message = "the limit of %d open files allows %d client connections; raise `ulimit -n` for more"
        log.info(message, descriptors, capacity)
    return capacity


async def _open_safe_store(settings: Settings) -> Store:
    store = await open_store(settings)
    if not isinstance(store, SharedStore):
        return store
    if store.is_unsafe:
        await store.close()
        raise ConfigError(settings.file, f"redis: {store.problem}")
    RedisServers(store).start()
    return store


async def _serve(
    settings: Settings, audit_log: AuditLog, tracer: "Tracer | None", on_ready: OnReady | None
) -> None:
    loaded_files, policies = fingerprint(settings), Policies.load(settings)
    capacity, drain = _client_capacity(settings), settings.server.drain
    certificate = Certificate(settings.tls) if settings.tls else None
    public_socket, admin_socket = _bind(settings.listen, settings), _bind(settings.admin, settings)
    gateway = Gateway(LiveConfig(settings, policies), await _open_safe_store(settings), audit_log, tracer)
    reloader, stopping = Reloader(gateway), asyncio.Event()

    def is_ready() -> bool:
        return public.started and gateway.can_serve and not stopping.is_set()

    def stop() -> None:
        if stopping.is_set():  # A second signal means that the operator will not wait.
            gateway.end_calls()
        stopping.set()

    lame_duck = math.ceil(settings.server.lame_duck or 0)
    public = HttpServer(gateway.routes, capacity, settings.server, certificate)
    admin_settings = ServerSettings(read_timeout=settings.server.read_timeout, drain=settings.server.drain)
    admin = HttpServer(
        admin_routes(is_ready, gateway.administration.api), MAX_ADMIN_CONNECTIONS, admin_settings
    )
    REGISTRY.register(gateway.metrics)
    CONNECTIONS.set_function(public.count_connections)
    TASKS.set_function(lambda: len(asyncio.all_tasks()))
    if warning := confinement_warning(settings):
        log.warning("%s", warning)
    supervise("reserved_addresses", RESERVED.keep_looking_up)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop)
    loop.add_signal_handler(signal.SIGINT, stop)
    loop.add_signal_handler(signal.SIGHUP, reloader.request)

    await gateway.start()
    await reloader.start(loaded_files)
    serving_public, serving_admin = public.start(public_socket), admin.start(admin_socket)
    supervise("reload", lambda: reloader.follow(loaded_files))
    supervise("garbage_collection", lambda: collect_garbage(gateway.metrics.total))
    tune_process()
    log.info("serving %s on %s; metrics and health on %s", settings.url, settings.listen, settings.admin)
    if on_ready:
        await on_ready(gateway)
    gateway.preload_lists()

    await stopping.wait()
    log.info("stopping; running calls have %g s to finish", drain)
    public.stop()
    deadline = loop.time() + lame_duck + drain
    loop.call_later(lame_duck, gateway.streams.end_streams)
    loop.call_at(deadline, gateway.end_calls)
    try:
        await serving_public
    finally:
        await gateway.close(grace=deadline - loop.time())
        admin.stop()
        await serving_admin


def _bind(address: Address, settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        bound = socket.create_server((address.host, address.port), family=family, backlog=4096)
    except OSError as error:
        raise ConfigError(settings.file, f"cannot listen on {address}: {error.strerror}") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Accepted sockets inherit it: the kernel drops a client that takes none of our bytes for this long.
        bound.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(settings.server.read_timeout * 1000)
        )
    return bound
