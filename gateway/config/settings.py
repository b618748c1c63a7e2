"""The top level of `gateway.yaml`, and its `limits`, `tenants`, `server` and `metrics` sections."""

from pathlib import Path
from typing import Literal

import msgspec

from gateway.config.approvals import ApprovalSettings
from gateway.config.backends import BackendSettings
from gateway.config.checks import CheckSettings
from gateway.config.console import ConsoleSettings
from gateway.config.credentials import CallerTokenExchange
from gateway.config.endpoints import EndpointSettings, check_endpoint_name
from gateway.config.flows import FlowOverrides, FlowSettings
from gateway.config.groups import GroupSettings, UserLimits
from gateway.config.history import HistorySettings
from gateway.config.issuers import LOCAL, IssuerSettings, check_issuers, may_share_user_ids
from gateway.config.listener import AddressRange, ListenerTls
from gateway.config.oauth_server import OAuthServerSettings
from gateway.config.reader import KeyProblem, Section, Where, read_file
from gateway.config.redis import RedisSettings, RedisUrl
from gateway.config.sandbox import SandboxSettings
from gateway.config.units import Address, Count, DefaultDuration, Duration, Rate, Size
from gateway.config.urls import Origin, SecureUrl

MIN_SECRET_LENGTH = 32


class Limits(Section, frozen=True, kw_only=True, cache_hash=True):
    """What a user or a tenant may use."""

    request_size: Size = Size(4 * 2**20)
    """The largest request body."""
    output_size: Size = Size(16 * 2**20)
    """The largest result, unless a policy sets another size."""
    timeout: Duration = DefaultDuration(120)
    """How long a call may run. Progress restarts the default timeout, but not one that is written here."""
    max_timeout: Duration = Duration(3600)
    """The longest that progress can keep a call running."""
    input_timeout: Duration = Duration(600)
    """How long a backend's question, or a confirmation, waits for the user's answer."""
    user_rate: Rate = Rate(1200, 60)
    """The rate limit for each user, such as 1200/minute."""
    tenant_rate: Rate = Rate(12000, 60)
    """The rate limit for all the users of a tenant together."""
    user_concurrency: Count = Count(64)
    """The most calls that one user may have running."""
    tenant_concurrency: Count = Count(1024)
    """The most calls that one tenant may have running."""
    user_streams: Count = Count(64)
    """The most notification streams that one user may have open."""
    tenant_streams: Count = Count(10_000)
    """The most notification streams that one tenant may have open."""
    user_sessions: Count = Count(64)
    """The most sessions that one user may have. Only clients of MCP's 2025 revisions open them."""
    tenant_sessions: Count = Count(20_000)
    """The most sessions that one tenant may have."""
    user_parked: Count = Count(32)
    """The most calls of one user that may wait for that user to answer a question."""
    session_idle: Duration = Duration(86400)
    """How long an unused session is kept."""


class LimitOverrides(UserLimits, frozen=True, kw_only=True):
    """The limits that are different for one tenant. Each has the same meaning as in `Limits`."""

    tenant_rate: Rate | None = None
    tenant_concurrency: Count | None = None
    tenant_streams: Count | None = None
    tenant_sessions: Count | None = None
    session_idle: Duration | None = None

    def applied_to(self, limits: Limits) -> Limits:
        return msgspec.structs.replace(limits, **self.given())


class TenantSettings(Section, frozen=True, kw_only=True):
    """One entry of `tenants`."""

    limits: LimitOverrides = LimitOverrides()
    """Overrides the top-level `limits` for this tenant."""
    flows: FlowOverrides = FlowOverrides()
    """Overrides the top-level `flows` for this tenant."""
    groups: dict[str, GroupSettings] = {}  # noqa: RUF012 (msgspec makes a new one each time)
    """Settings for the members of this tenant's groups. The first group that sets a limit decides it."""


class ServerSettings(Section, frozen=True, kw_only=True):
    """Limits and timeouts of one gateway process, which do not depend on the caller."""

    connections: Count = Count(20_000)
    """The most client connections that may be open at once."""
    read_timeout: Duration = Duration(30)
    """How long a client may take to send a request's headers, and again its body."""
    idle_timeout: Duration = Duration(75)
    """How long a connection may be idle between requests. A proxy in front must drop it sooner."""
    trusted_proxies: tuple[AddressRange, ...] | None = None
    """The proxies whose X-Forwarded-For names the client. Write [] if clients connect directly."""
    address_rate: Rate = Rate(1200, 60)
    """The rate limit on each address's requests that have no valid token. It needs `trusted_proxies`."""
    keep_alive: Duration = Duration(15)
    """How often a comment is sent to keep a silent stream open."""
    list_timeout: Duration = DefaultDuration(5)
    """How long a list waits for one backend, once another has answered. Unless it is written here, a backend
    whose list is not known yet gets 20 seconds.
    """
    message_size: Size = Size(32 * 2**20)
    """The largest message that is read from a backend."""
    instance_memory: Size | None = None
    """The memory for all child processes together. The default depends on the host or cgroup."""
    lame_duck: Duration | None = None
    """After SIGTERM, how long new requests are still taken, so that a load balancer can see /readyz fail."""
    drain: Duration = Duration(25)
    """After `lame_duck`, how long running calls may take to finish."""


class MetricsSettings(Section, frozen=True, kw_only=True):
    """The `metrics` section."""

    by_tenant: bool = False
    """Labels request counts with the tenant."""


class Settings(Section, frozen=True, kw_only=True):
    """The whole of `gateway.yaml`."""

    where: Where = Where()
    url: SecureUrl
    """The URL that clients use, such as https://mcp.example.com/mcp. Tokens must be made for it."""
    listen: Address = Address("127.0.0.1", 8080)
    """The host and port on which clients are served."""
    tls: ListenerTls | None = None
    """Makes `listen` serve HTTPS instead of plain HTTP."""
    admin: Address = Address("127.0.0.1", 9464)
    """The host and port of /metrics, /healthz and /readyz, which need no token, and of the admin API."""
    origins: frozenset[Origin] = frozenset()
    """The browser origins that may call the gateway, besides that of `url`."""
    policies: Path = Path("policies")
    """The folder of policy files and `tools.lock`."""
    data_dir: Path = Path("data")
    """The folder for keys, revocations, packages and the backends' own data."""
    audit: Path | None = None
    """The file that audit lines are written to. The default is standard output."""
    on_audit_failure: Literal["refuse", "continue"] = "refuse"
    """Whether calls are refused, or run unaudited, while audit lines cannot be written."""
    history: Literal["off"] | HistorySettings = HistorySettings()
    """The copy of recent audit lines in `data_dir`, which `mcp-gateway audit` searches."""
    redis: RedisUrl | RedisSettings | None = None
    """The Redis through which several replicas share their state."""
    secret: tuple[str, ...] = ()
    """Encrypts stored state, and needs 32 characters or more. In a list, the first encrypts and all
    decrypt.
    """
    issuers: tuple[IssuerSettings, ...]
    """The identity providers whose tokens are accepted."""
    oauth: OAuthServerSettings = OAuthServerSettings()
    """The gateway's own authorization server, for issuers with `sign_in: gateway`."""
    server: ServerSettings = ServerSettings()
    """Limits and timeouts of the gateway's process."""
    metrics: MetricsSettings = MetricsSettings()
    """Which labels the Prometheus metrics have."""
    console: ConsoleSettings = ConsoleSettings()
    """Who may open the operator's console by signing in."""
    limits: Limits = Limits()
    """What each user and each tenant may use."""
    flows: FlowSettings = FlowSettings()
    """What happens to a destructive or outbound call once its caller has read untrusted text."""
    tenants: dict[str, TenantSettings] = {}  # noqa: RUF012 (msgspec makes a new one each time)
    """Settings for single tenants, by name. A tenant is an organization, and comes from the token."""
    backends: dict[str, BackendSettings] = {}  # noqa: RUF012
    """The MCP servers behind the gateway, by name. Each offers nothing until it has a policy."""
    checks: dict[str, CheckSettings] = {}  # noqa: RUF012
    """Outside services, by name, that are asked about a call when its policy names them in `checks`."""
    approvals: ApprovalSettings = ApprovalSettings()
    """How calls that need someone's approval are announced, and how long they wait."""
    endpoints: dict[str, EndpointSettings] = {}  # noqa: RUF012
    """Further URLs under `url`, by name. Each serves a part of what the policies allow."""

    def __post_init__(self) -> None:
        for key in self.__struct_fields__:
            try:
                check_paths(getattr(self, key))
            except ValueError as problem:
                raise KeyProblem(key, str(problem)) from None
        if "?" in self.url:
            raise KeyProblem("url", "may hold no query; remove the ? and what follows it")
        if self.admin.port == self.listen.port != 0:
            raise KeyProblem("admin", "needs a port of its own, other than that of `listen`")
        if self.redis and not self.secret:
            raise KeyProblem("redis", "needs `secret`, the same on every replica, to encrypt what they share")
        if any(len(secret) < MIN_SECRET_LENGTH for secret in self.secret):
            raise KeyProblem(
                "secret", f"needs {MIN_SECRET_LENGTH} characters or more; `openssl rand -hex 32` makes one"
            )
        try:
            check_issuers(self.issuers)
        except ValueError as problem:
            raise KeyProblem("issuers", str(problem)) from None
        for name, backend in self.backends.items():
            if not (name.isprintable() and 0 < len(name) <= 64):
                raise KeyProblem("backends", f"{name!r}: a name has 1 to 64 printable characters")
            if may_share_user_ids(self.issuers) and "user" in backend.names and "tenant" not in backend.names:
                message = (
                    f"{name} uses {{user}} without {{tenant}}, but two issuers may each have that user; add "
                    "{tenant} beside it"
                )
                raise KeyProblem("backends", message)
            if isinstance(backend.auth, CallerTokenExchange) and not backend.auth.issuer_among(self.issuers):
                message = f"{name}: `auth.issuer` must name the provider, of `issuers`, that exchanges tokens"
                raise KeyProblem("backends", message)

        self._check_accounts()
        self._check_endpoints()

    def _check_endpoints(self) -> None:
        for name, endpoint in self.endpoints.items():
            try:
                check_endpoint_name(name, self.backends)
            except ValueError as problem:
                raise KeyProblem("endpoints", str(problem)) from None
            if may_share_user_ids(self.issuers) and endpoint.users and endpoint.tenants is None:
                message = f"{name}: `users` needs `tenants`, since two issuers may each have that user"
                raise KeyProblem("endpoints", message)

    def _check_accounts(self) -> None:
        prefixes: dict[str, str] = {}
        logins = [issuer.login for issuer in self.issuers if issuer.issuer != LOCAL]
        for name, backend in self.backends.items():
            if backend.needs_account and not backend.disabled:
                if not (logins and all(logins)):
                    message = f"{name}: to connect accounts, users need `login` on each provider of `issuers`"
                    raise KeyProblem("backends", message)
                if (first := prefixes.setdefault(backend.prefix_as(name), name)) != name:
                    raise KeyProblem(
                        "backends",
                        f"{first} and {name} each need a `prefix` for their `connect`, since both tools "
                        "would have the same name; give them different prefixes",
                    )

    @property
    def has_login(self) -> bool:
        """Whether anyone can sign in with a browser."""
        return any(issuer.login for issuer in self.issuers)

    @property
    def has_accounts(self) -> bool:
        return any(backend.needs_account for backend in self.backends.values())

    @property
    def file(self) -> Path:
        return Path(self.where.file).absolute()


def check_paths(value: object) -> None:
    """Raises ValueError if a path at any depth holds a NUL, which would make every later use of it fail."""
    paths: list[object] = [value] if isinstance(value, Path) else []
    if isinstance(value, SandboxSettings):
        paths = [*value.read, *value.write]
    for path in map(str, paths):
        if "\0" in path:
            raise ValueError(f"the path {path!r} holds a NUL character; remove it")
    if isinstance(value, Section):
        check_paths(msgspec.structs.astuple(value))
    elif isinstance(value, dict | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            check_paths(item)


def load_settings(path: Path, *, backends: bool = True) -> Settings:
    """Reads `gateway.yaml`. With `backends=False` that section is skipped, so its secrets are not needed."""
    return with_absolute_folders(read_file(path, Settings, skip="" if backends else "backends"))


def with_absolute_folders(settings: Settings) -> Settings:
    """Also leaves out the backends that are disabled."""
    folder = settings.file.parent
    return msgspec.structs.replace(
        settings,
        policies=folder / settings.policies,
        data_dir=folder / settings.data_dir,
        backends={name: backend for name, backend in settings.backends.items() if not backend.disabled},
    )
