"""The composition root: the only place where the parts of a running gateway are made and joined.

Each part is given the others that it uses. None of them knows this module.
"""

import functools
from typing import TYPE_CHECKING

from gateway.app.oauth_server import add_oauth_server
from gateway.app.operations import Administration
from gateway.app.routes import PAGE_METHODS, mcp_paths, public_routes
from gateway.auth.credentials.accounts import Accounts
from gateway.auth.credentials.broker import Broker
from gateway.auth.tokens.authenticator import Authenticator
from gateway.backends.capacity import Capacity
from gateway.backends.legacy.parking import Parking
from gateway.backends.pool import SharedByPools
from gateway.backends.registry import BackendRegistry
from gateway.backends.replicas.leases import Leases
from gateway.backends.replicas.listeners import ReplicaListeners
from gateway.backends.restart_file import RestartFile
from gateway.base.tasks import supervise
from gateway.catalog.catalog import Catalog
from gateway.catalog.items import KINDS
from gateway.catalog.preloading import Preloader
from gateway.catalog.replication import CatalogReplication
from gateway.catalog.routing import Router
from gateway.catalog.saved import SavedLists
from gateway.catalog.subscriptions import BackendSubscriptions
from gateway.catalog.view import Views
from gateway.clients.endpoint import McpEndpoint
from gateway.clients.legacy.adapter import LEGACY_METHODS, LegacyClientAdapter
from gateway.clients.legacy.sessions import Sessions
from gateway.clients.modern import ModernClientAdapter
from gateway.cluster.opening import make_sealer
from gateway.cluster.store import SharedStore, Store
from gateway.config.settings import Settings
from gateway.ops.signed_in_clients import SignedInClients
from gateway.pipeline.approvals.announcing import Announcer
from gateway.pipeline.approvals.queue import ApprovalQueue
from gateway.pipeline.builtin.accounts import AccountTools
from gateway.pipeline.builtin.read_more import ReadMore
from gateway.pipeline.builtin.registry import BuiltinTool, BuiltinTools
from gateway.pipeline.builtin.search import SearchTools
from gateway.pipeline.checks.asking import OutsideChecks
from gateway.pipeline.completions import Completions
from gateway.pipeline.flows.tracker import FlowTracker
from gateway.pipeline.listen import listen
from gateway.pipeline.lists import Lists
from gateway.pipeline.pages import PageStore
from gateway.pipeline.pipeline import Pipeline
from gateway.pipeline.posting import Poster
from gateway.pipeline.request import Handler
from gateway.pipeline.request_state import RequestStates
from gateway.pipeline.sending import Sender
from gateway.pipeline.skills import Skills
from gateway.pipeline.steps.order import CallRunner
from gateway.pipeline.steps.step import StepServices
from gateway.pipeline.streams import StreamHub
from gateway.pipeline.task_ids import TaskIds
from gateway.pipeline.tasks import Tasks
from gateway.policy.live_config import LiveConfig
from gateway.policy.policies import Policies
from gateway.protocol.errors import UNAVAILABLE, Failure
from gateway.protocol.messages import LISTEN, TASK_METHODS
from gateway.protocol.skills import GET_SKILL, READ_DIRECTORY
from gateway.telemetry.audit import AuditLog
from gateway.telemetry.auditor import Auditor
from gateway.telemetry.metrics import REQUESTS_OPEN, SESSIONS, STREAMS
from gateway.telemetry.request_metrics import RequestMetrics
from gateway.web.bodies import BodyReader
from gateway.workers.pool import workers

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer


class Gateway:
    """All of a running gateway but its ports and its signals, which `serve` adds."""

    def __init__(
        self, config: LiveConfig, store: Store, audit_log: AuditLog, tracer: "Tracer | None"
    ) -> None:
        settings, events = config.settings, store.events
        self.config = config
        self.store = store
        self.sealer = sealer = make_sealer(settings)
        self.metrics = RequestMetrics(settings.metrics.by_tenant)
        self._audit_log = audit_log

        # Who is calling, and which credentials backends get.
        self._authenticator = authenticator = Authenticator(settings, store)
        self.oauth_server = add_oauth_server(lambda: config.settings, store, authenticator)
        self._broker = Broker(settings, self.oauth_server)
        self._accounts = accounts = Accounts(lambda: config.settings, store, authenticator)

        # The backends, what they offer, and which of it a caller sees.
        saved_lists = SavedLists(store if settings.redis else RestartFile(settings.data_dir, "lists"), sealer)
        self._catalog = catalog = Catalog(settings.server.message_size, events, saved_lists)
        self._preloader = Preloader(config, catalog)
        leases = None
        if isinstance(store, SharedStore):
            leases = Leases(store, config.limits_for)
            ReplicaListeners(store, settings).start()
            CatalogReplication(catalog, store, leases).start()
        shared = SharedByPools(
            store, Parking(), Capacity(settings.server.instance_memory), authenticator.is_revoked
        )
        self._backends = BackendRegistry(shared, self._broker, accounts, leases)
        self._configure_backends(settings)
        views = Views(config, catalog)
        router = Router(views, authenticator.resource, settings.server.list_timeout)

        # What is done for each method.
        result_pages = PageStore(store, sealer)
        states = RequestStates(store, sealer)
        self._poster = Poster()
        self._announcer = Announcer(config, self._poster)
        self._approvals = approvals = ApprovalQueue(config, store, sealer, authenticator, self._announcer)
        checks = OutsideChecks(config, self._poster)
        task_ids = TaskIds(sealer, router)
        self.flows = flows = FlowTracker(config, store)
        sender = _sender(result_pages, checks, flows, tracer)
        calls = CallRunner(
            StepServices(config, store, router, states, sender, task_ids, checks, approvals, flows)
        )
        own_tools: list[BuiltinTool] = [
            ReadMore(views, router, result_pages, flows),
            AccountTools(views, router, states, accounts),
        ]
        builtin_tools = BuiltinTools(own_tools, calls.run)
        lists, skills = Lists(views, builtin_tools, flows), Skills(views, router, sender, store, flows)
        self.streams = StreamHub(
            views, router, BackendSubscriptions(catalog), task_ids, result_pages, checks, flows, events
        )
        handlers: dict[str, Handler] = {
            "server/discover": lists.discover,
            **{kind.method: lists.list_items for kind in KINDS.values()},
            "tools/call": SearchTools(views, builtin_tools).call,
            "prompts/get": calls.run,
            "resources/read": calls.run,
            "completion/complete": Completions(config, router, sender).complete,
            GET_SKILL: skills.get,
            READ_DIRECTORY: skills.read_directory,
            LISTEN: functools.partial(listen, self.streams),
            **dict.fromkeys(TASK_METHODS, Tasks(task_ids, sender).forward),
        }

        # The way in.
        known_methods = frozenset({"", *handlers, *LEGACY_METHODS, *PAGE_METHODS})
        auditor = Auditor(audit_log, self.metrics, known_methods)
        self._pipeline = pipeline = _pipeline(store, authenticator, tracer, known_methods)
        self._sessions = Sessions(config, store, sealer)
        modern = ModernClientAdapter(pipeline, handlers)
        legacy = LegacyClientAdapter(pipeline, handlers, self._sessions, self.streams, store, auditor)
        self._mcp_endpoint = endpoint = McpEndpoint(
            config, authenticator, auditor, pipeline, modern, legacy, BodyReader()
        )

        # What operators can ask.
        self.administration = Administration(
            config,
            store,
            audit_log,
            revocations=authenticator.revocations,
            registry=self._backends,
            catalog=catalog,
            pipeline=pipeline,
            streams=self.streams,
            approvals=approvals,
            flows=flows,
            failures=auditor.failures,
            signed_in_clients=SignedInClients(self.oauth_server),
            is_ready=lambda: self.can_serve,
        )
        self.operations = self.administration.operations
        self.routes = public_routes(
            config,
            endpoint,
            auditor,
            authenticator,
            accounts,
            approvals,
            self.oauth_server,
            catalog,
            self.operations,
            flows,
        )

    async def start(self) -> None:
        REQUESTS_OPEN.set_function(lambda: len(self._pipeline.open_requests))
        SESSIONS.set_function(self._sessions.count)
        STREAMS.set_function(self.streams.count)
        await self._authenticator.start()
        await self.flows.start()
        await self.administration.start()
        if self.oauth_server:
            self.oauth_server.start()
        supervise("sessions", self._sessions.renew_busy_sessions)
        supervise("approvals", self._approvals.sweep_forever)

    def preload_lists(self) -> None:
        """Returns at once. The lists are read in the background."""
        self._preloader.start()

    @property
    def can_serve(self) -> bool:
        knows_guards = self._authenticator.revocations.known and self.administration.switch_list.known
        return knows_guards and not self._audit_log.refuses_calls

    def reload(self, settings: Settings, policies: Policies) -> None:
        """Nothing here waits, so a request sees either the old config or the new one."""
        settings = self.config.with_reloaded_keys(settings)
        self._configure_backends(settings)
        self.config.replace(settings, policies)
        self.flows.follow_reload()
        self._authenticator.resource.configure(settings)
        self.routes.direct.clear()
        self.routes.direct.update(mcp_paths(self.config, self._mcp_endpoint))
        self.metrics.by_tenant = settings.metrics.by_tenant
        self.streams.announce_reload()
        self.preload_lists()

    def _configure_backends(self, settings: Settings) -> None:
        self._backends.configure(settings)
        self._catalog.configure(self._backends.backends)
        if settings.has_accounts:
            self._accounts.start()

    def end_calls(self) -> None:
        """For a shutdown that can wait no longer."""
        self._backends.stop_all_instances()
        message = "The gateway is stopping. The call may have partly run, so check before you repeat it."
        self._pipeline.interrupt_all(Failure("shutdown", message, code=UNAVAILABLE))

    async def close(self, grace: float) -> None:
        """The calls that other replicas have forwarded to this one have `grace` seconds to finish."""
        self._preloader.stop()
        self.administration.stop()
        await self._backends.close(grace)
        if self._accounts.is_started:
            await self._accounts.close()
        await workers.close()
        if self.oauth_server:
            await self.oauth_server.close()
        self._announcer.stop()
        await self._poster.close()
        await self._broker.close()
        await self._authenticator.close()
        await self.flows.close()
        await self.store.close()


def _sender(pages: PageStore, checks: OutsideChecks, flows: FlowTracker, tracer: "Tracer | None") -> Sender:
    if tracer is None:
        return Sender(pages, checks, flows)
    from gateway.pipeline.traced import TracedSender  # OpenTelemetry is an optional dependency.

    return TracedSender(pages, checks, flows, tracer)


def _pipeline(
    store: Store, authenticator: Authenticator, tracer: "Tracer | None", methods: frozenset[str]
) -> Pipeline:
    if tracer is None:
        return Pipeline(store, authenticator)
    from gateway.pipeline.traced import TracedPipeline

    return TracedPipeline(store, authenticator, tracer, methods)
