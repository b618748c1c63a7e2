"""The `backends` section."""

import os
import re
import ssl
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from gateway.base.principal import Principal
from gateway.config.credentials import BackendAuth, OAuth
from gateway.config.reader import KeyProblem, Section
from gateway.config.sandbox import SandboxSettings
from gateway.config.secrets import check_secret_names
from gateway.config.template import Template
from gateway.config.units import Count, Duration, Rate
from gateway.config.urls import HOST_LABEL, is_loopback
from gateway.protocol.mirrors import HEADER_NAME
from gateway.protocol.names import default_prefix

MAX_USER_SECRETS = 8

_OUR_HEADERS = re.compile(r"mcp-.*|accept(-encoding)?|content-(type|length)|transfer-encoding", re.IGNORECASE)
_PROXY_URL = re.compile(r"https?://[^\s/]+/?")
_LAUNCH_KEYS = (
    "command",
    "args",
    "env",
    "cwd",
    "sandbox",
    "url",
    "headers",
    "auth",
    "tls",
    "proxy",
    "isolation",
)
_ALLOWED_NAMES = {
    "session": {"tenant", "user", "data"},
    "user": {"tenant", "user", "data"},
    "tenant": {"tenant", "data"},
    "shared": {"data"},
}


def check_header_name(name: str) -> None:
    if not HEADER_NAME.fullmatch(name) or _OUR_HEADERS.fullmatch(name):
        raise KeyProblem(
            "headers",
            f"{name!r} is not a header that can be set. Check its spelling; the gateway itself sets Mcp-*, "
            "Accept and those that describe the body",
        )


class TlsSettings(Section, frozen=True, kw_only=True):
    """The certificates for one outgoing TLS connection."""

    ca: Path | None = None
    """A PEM file of the authorities to trust, instead of the system's."""
    cert: Path | None = None
    """A PEM file with the client certificate, for mutual TLS."""
    key: Path | None = None
    """A PEM file with the private key of `cert`."""

    @property
    def problem(self) -> str | None:
        """Says which file is missing, if any. That is no load error, since it may be mounted later."""
        missing = [path for path in (self.ca, self.cert, self.key) if path and not os.path.isfile(path)]
        return f"{missing[0]} is not a file" if missing else None

    def client_context(self) -> ssl.SSLContext:
        """Raises OSError if a file cannot be used."""
        context = ssl.create_default_context(cafile=self.ca)
        if self.cert:
            context.load_cert_chain(self.cert, self.key, password="")
        return context


class BackendSettings(Section, frozen=True, kw_only=True):
    """One entry of `backends`: an MCP server that the gateway starts or connects to."""

    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "sse"] | None = None
    """The transport. By default it is stdio with `command`, and http with `url`."""
    disabled: bool = False
    """Leaves this backend out."""

    command: str | None = None
    """The program that runs a stdio server."""
    args: tuple[Template, ...] = ()
    """The arguments of `command`."""
    env: dict[str, Template] = {}  # noqa: RUF012 (msgspec makes a new one each time)
    """Environment variables for `command`. It gets no others but PATH, HOME and the like."""
    cwd: Path | None = None
    """The working directory of `command`."""
    sandbox: SandboxSettings | Literal["off"] = SandboxSettings()
    """What the child process may touch, or `off` to run it unconfined."""
    replicate: bool = False
    """Lets a stdio server that keeps no state run on every replica."""

    url: Template | None = None
    """The address of an HTTP server."""
    headers: dict[str, Template] = {}  # noqa: RUF012
    """Headers that are sent with every request to `url`."""
    auth: BackendAuth | None = None
    """How the gateway gets a credential for this backend."""
    tls: TlsSettings | None = None
    """The certificates for connecting to `url`."""
    proxy: Template | None = None
    """An HTTP proxy for `url`. Without it, a public host is reached as HTTPS_PROXY and NO_PROXY say."""

    secrets: dict[str, bool] = {}  # noqa: RUF012
    """Says, by the name of a variable, header or option, whether its value is a secret to redact."""
    prefix: str | None = None
    """What is put before the names of its tools and prompts. The default is the backend's name and `_`."""
    relay: frozenset[Literal["elicitation", "sampling", "roots"]] = frozenset({"elicitation", "sampling"})
    """What it may ask clients for: the user's input (elicitation), a model's reply (sampling) or folders
    (roots).
    """
    schema_check: bool = True
    """Whether arguments that do not fit a tool's schema are refused. A policy's rules hold either way."""
    era: Literal["auto", "modern", "legacy"] = "auto"
    """Whether it speaks MCP 2026-07-28 (modern) or an earlier revision (legacy). `auto` finds that out."""
    isolation: Literal["session", "user", "tenant", "shared"] = "user"
    """Who shares one instance, which is a child process or a session with an HTTP server."""
    catalog: Literal["tenant", "user"] = "tenant"
    """Write `user` if its lists of tools, prompts or resources differ from one user to the next."""
    idle: Duration = Duration(1800)
    """How long an unused instance keeps running."""
    start_timeout: Duration = Duration(60)
    """How long an instance may take to start and complete its handshake."""
    max_instances: Count | None = None
    """The most instances of this backend on each replica."""
    concurrency: Count | None = None
    """The most calls that may run at once, for all callers together."""
    rate: Rate | None = None
    """The rate limit for all callers together, such as 600/minute."""

    def __post_init__(self) -> None:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either `command` or `url`, for a stdio server or an HTTP one")
        if self.type and (self.type == "stdio") != (self.url is None):
            raise KeyProblem(
                "type", f"{self.type} does not go with `{'url' if self.url else 'command'}`; remove it"
            )
        for key in ("args", "env", "cwd", "replicate") if self.url else ("headers", "auth", "tls", "proxy"):
            if getattr(self, key):
                raise KeyProblem(key, f"does not go with `{'url' if self.url else 'command'}`; remove it")
        if self.type == "sse" and self.era == "modern":
            raise KeyProblem("era", "`type: sse` cannot be modern; remove `era`")
        if self.prefix is not None and not re.fullmatch(r"[A-Za-z0-9_-]{0,32}", self.prefix):
            raise KeyProblem("prefix", "may hold up to 32 letters, digits, _ and -")
        if self.auth and self.auth.per_user and not self.one_user:
            raise KeyProblem("auth", "a credential for each user needs `isolation: user` or `session`")
        if self.catalog == "user" and not self.one_user:
            raise KeyProblem("catalog", "a catalog for each user needs `isolation: user` or `session`")
        if self.user_secrets:
            self._check_user_secrets()
        if forbidden := self.names - _ALLOWED_NAMES[self.isolation]:
            raise KeyProblem(
                "isolation",
                f"{{{min(forbidden)}}} cannot be used in a `{self.isolation}` instance, which serves "
                "several callers; write `isolation: user`, or remove it",
            )
        if "data" in self.names:
            self._check_one_writer()
        for name in self.env:
            if not re.fullmatch(r"[^=\0]+", name):
                raise KeyProblem(
                    "env", f"{name!r} is not a variable's name; write each variable as NAME: VALUE"
                )
        check_secret_names(self.secrets, [*self.env, *self.headers], self.args, self.url)
        if self.url:
            self._check_http(self.url)

    def _check_user_secrets(self) -> None:
        if not self.one_user:
            raise KeyProblem("isolation", "${user_secret:...} needs `isolation: user` or `session`")
        if isinstance(self.auth, OAuth):
            raise KeyProblem(
                "auth",
                "`type: oauth` does not go with ${user_secret:...}. Users either sign in or enter a key, "
                "so remove one of the two",
            )
        if len(self.user_secrets) > MAX_USER_SECRETS:
            raise ValueError(f"a backend can ask each user for up to {MAX_USER_SECRETS} secrets")
        if any(value.user_secrets and "data" in value.names for value in self.env.values()):
            raise KeyProblem("env", "one variable cannot hold both {data} and ${user_secret:...}")

    def _check_one_writer(self) -> None:
        """Refuses settings under which two children would write to the same {data} folder."""
        if self.command and self.isolation == "session":
            raise KeyProblem(
                "isolation",
                "with `session`, each of a user's sessions would have a child that writes to the same {data} "
                "folder. Write `isolation: user`, which keeps the folders, or do without {data}",
            )
        if self.replicate:
            raise KeyProblem(
                "replicate",
                "each replica would have a child that writes to the same {data} folder. Remove `replicate`, "
                "which keeps the folders, or do without {data}",
            )

    def _check_http(self, url: Template) -> None:
        if "data" in self.names:
            raise ValueError("{data} is a folder on this host: it does not go with `url`. Remove it")
        sample = urlsplit("".join(part.text if not part.path and part.text else "x" for part in url.parts))
        if sample.scheme not in ("http", "https") or not sample.hostname or sample.port == 0:
            raise KeyProblem("url", "must be an http or https URL, such as https://crm.example.com/mcp")
        if self.needs_account and sample.scheme != "https" and not is_loopback(sample.hostname):
            raise KeyProblem("url", "must be https, or http on loopback, to be sent users' own tokens")
        if self.proxy and (self.proxy.names or not _PROXY_URL.fullmatch(self.proxy.render())):
            raise KeyProblem(
                "proxy", "must be a URL such as http://proxy.example.com:3128, the same for everyone"
            )
        for name in self.headers:
            check_header_name(name)
            if self.auth and name.lower() == self.auth.header.lower():
                raise KeyProblem("headers", f"{name!r} is already set by `auth`; remove it from `headers`")

    def launches_like(self, other: "BackendSettings") -> bool:
        """Whether an instance that was started by `other` is one that these settings would start."""
        same_transport = (self.type == "sse") == (other.type == "sse")
        return same_transport and all(getattr(self, key) == getattr(other, key) for key in _LAUNCH_KEYS)

    @property
    def one_user(self) -> bool:
        """Whether each instance belongs to one user."""
        return self.isolation in ("session", "user")

    @property
    def user_secrets(self) -> list[str]:
        """The names of the secrets that each user enters."""
        values = (*self.env.values(), *self.headers.values())
        return list(dict.fromkeys(name for value in values for name in value.user_secrets))

    @property
    def needs_account(self) -> bool:
        """Whether each user must first connect: by OAuth, or by entering their secrets."""
        return isinstance(self.auth, OAuth) or bool(self.user_secrets)

    @property
    def tells_users_apart(self) -> bool:
        """Whether the backend can know who its user is, and so may list different things for each."""
        return self.catalog == "user" or "user" in self.names or bool(self.auth and self.auth.per_user)

    @property
    def lists_alike_for_all(self) -> bool:
        """Whether one instance can answer every tenant's lists, as the backend is never told the tenant.

        A child with `isolation: tenant` may count on being its tenant's only one, so none is added for lists.
        """
        if self.command and self.isolation == "tenant":
            return False
        return not self.tells_users_apart and self.names <= {"data"}

    @property
    def templates(self) -> list[Template]:
        return [*self.args, *self.env.values(), *self.headers.values(), *filter(None, [self.url])]

    @property
    def names(self) -> frozenset[str]:
        """Which of {tenant}, {user} and {data} this backend is given."""
        folders = () if self.sandbox == "off" else (*self.sandbox.read, *self.sandbox.write)
        return frozenset().union(*(template.names for template in (*self.templates, *folders)))

    def require_secrets(self, caller: Principal) -> None:
        """Raises MissingSecret if a `${file:...}` has no file for this caller."""
        for template in self.templates:
            template.pieces(caller)

    def prefix_as(self, name: str) -> str:
        """Returns the prefix of this backend's tools, given its name in the config."""
        return default_prefix(name) if self.prefix is None else self.prefix

    def url_for(self, caller: Principal) -> str:
        """Returns this caller's URL. Raises ValueError if a claim in its host is not one plain label."""
        assert self.url
        url = ""
        for part, piece in zip(self.url.parts, self.url.pieces(caller), strict=True):
            in_host = url.count("/") < 3 and "?" not in url
            if part.kind in ("tenant", "user") and in_host and not HOST_LABEL.fullmatch(piece):
                raise ValueError(f"this {part.kind} cannot be part of a host name")
            url += piece
        return url
