"""The secrets that the gateway has given one backend, and the redactors that take them out of its output."""

import functools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from weakref import WeakSet, WeakValueDictionary

from gateway.backends.call import Call
from gateway.backends.redacting import redacted_error, redacted_notification, redacted_result
from gateway.base.cache import Cache
from gateway.base.principal import Principal
from gateway.config.backends import BackendSettings
from gateway.config.template import SECRET_FILE_SECONDS, MissingSecret
from gateway.output.redaction.detectors import Detector
from gateway.output.redaction.given_secrets import secrets_by_name, secrets_in_credentials
from gateway.output.redaction.redactor import Redactor, redactor
from gateway.protocol.errors import RpcError
from gateway.protocol.messages import Json
from gateway.workers.in_order import InOrder
from gateway.workers.pool import workers

MAX_REMEMBERED_SECRETS = 64
"""For each user or tenant, beside those in use and those that a running child was started with."""
MAX_CARRIED_LENGTH = 400
"""Of a longer token, a task's id carries only this many characters from the end, where its signature is."""
MAX_HISTORIES = 20_000
MAX_PREDECESSORS = 64
REMEMBER_SECONDS = 3600
"""How long a history outlasts the idle time of its instances."""

_NamedSecret = tuple[str, str]
"""The name of the setting, which is empty for what `auth` obtained, and the secret."""


@dataclass(eq=False)
class _History:
    """What one user's or tenant's instances have been given."""

    known: dict[_NamedSecret, None] = field(default_factory=dict)
    """The one that was in use longest ago comes first."""
    current: list[_NamedSecret] = field(default_factory=list)
    children: WeakSet["ChildSecrets"] = field(default_factory=WeakSet)
    credentials: dict[str, str] = field(default_factory=dict)
    secrets: frozenset[str] = frozenset()
    settings: BackendSettings | None = None
    checked_at: float = 0


class _LatelySet:
    """The secrets that `set` has last sent to one backend, for any user, since a child may be shared."""

    def __init__(self) -> None:
        self._secrets: dict[str, None] = {}
        self._redactor: Redactor | None = None

    def add(self, secrets: frozenset[str]) -> None:
        for secret in secrets:
            if secret in self._secrets:
                del self._secrets[secret]  # So that it goes to the end.
            else:
                self._redactor = None
            self._secrets[secret] = None
        while len(self._secrets) > max(MAX_REMEMBERED_SECRETS, len(secrets)):
            del self._secrets[next(iter(self._secrets))]

    def redact(self, text: str) -> str:
        if not self._secrets:
            return text
        # It changes with each new user, so it would crowd the others out of the cache of redactors.
        self._redactor = self._redactor or Redactor(frozenset(self._secrets), ())
        return self._redactor.text(text)


class ChildSecrets:
    """Redacts a child's standard error. While it exists, what that child was given is not forgotten."""

    def __init__(self, history: _History, lately_set: _LatelySet) -> None:
        self._history = history
        self._lately_set = lately_set
        self.given = history.current
        history.children.add(self)

    def __call__(self, text: str) -> str:
        return redactor(self._history.secrets, ()).text(self._lately_set.redact(text))


class BackendSecrets:
    """Remembers, for each user or tenant, the secrets that a backend was given on their behalf."""

    def __init__(self, settings: BackendSettings) -> None:
        self._settings = settings
        self._per_user = settings.tells_users_apart
        self.account_secrets: Callable[[Principal], set[str]] = lambda caller: set()
        """Gives what a caller's connected account holds besides its access token. Backend sets it."""
        self._varies = bool(settings.auth or settings.names - {"data"})
        self._per_tenant = bool(settings.names)
        self.can_rotate = any(part.path for template in settings.templates for part in template.parts)
        """Whether a secret is read from a caller's file, which may change while their child runs."""
        self._histories: WeakValueDictionary[str, _History] = WeakValueDictionary()
        """A history lasts while it is recent, or while one of its children runs."""
        self._recent: Cache[str, _History] = Cache(MAX_HISTORIES)
        self._fixed_redactor: Redactor | None = None
        self._set_by_policy: Cache[str, list[str]] = Cache(MAX_HISTORIES)
        """For each user, the secrets that `set` has lately sent or their tasks have carried, oldest first."""
        self._lately_set = _LatelySet()
        self.has_set_secrets = False
        self._predecessors: list[BackendSecrets] = []
        """Those of the same backend before reloads replaced it, oldest first."""

    def inherit(self, replaced: "BackendSecrets") -> None:
        """A child from before a reload may still answer, and any backend may repeat an old secret."""
        in_use = [each for each in (*replaced._predecessors, replaced) if each._is_in_use()]
        self._predecessors = in_use[-MAX_PREDECESSORS:]
        self._set_by_policy, self.has_set_secrets = replaced._set_by_policy, replaced.has_set_secrets
        self._lately_set = replaced._lately_set
        replaced._predecessors = []  # Otherwise the chain would hold every generation for ever.

    def _is_in_use(self) -> bool:
        if not self._recent.values():
            self._recent.clear()  # Its expired entries would keep their histories alive.
        return bool(self._histories)

    def reconfigure(self, settings: BackendSettings) -> None:
        """Takes settings that launch the backend in the same way, so its running instances stay."""
        self._settings = settings
        self._fixed_redactor = None

    async def redact_list(self, caller: Principal, credentials: dict[str, str], page: Json) -> Json:
        redactor = self.redactor(caller, credentials)
        return await workers.run_if_slow(caller, redacted_result, redactor, page) if redactor.given else page

    async def redacting(self, call: Call, run: Callable[[Call], Awaitable[Json]]) -> Json:
        """Runs another replica's call. Only this one knows which secrets its child was started with."""
        redactor = self.redactor(call.caller, call.credentials)
        notifications = InOrder(call.caller, functools.partial(redacted_notification, redactor), call.notify)
        call.notify = notifications.notify
        try:
            result = await run(call)
        except RpcError as error:
            await notifications.flush()
            error.message, error.data = await workers.run_if_slow(
                call.caller, redacted_error, redactor, error
            )
            raise
        await notifications.flush()
        return await self.redact_list(call.caller, call.credentials, result)

    def redactor(
        self, caller: Principal, credentials: dict[str, str], detectors: tuple[Detector, ...] = ()
    ) -> Redactor:
        if self._varies:
            return redactor(self._history(caller, credentials).secrets, detectors)
        if self._fixed_redactor is None:
            self._fixed_redactor = redactor(self._history(caller, credentials).secrets, ())
        return redactor(self._fixed_redactor.given, detectors) if detectors else self._fixed_redactor

    def remember_set(self, caller: Principal, secrets: frozenset[str]) -> frozenset[str]:
        """Takes the secrets that a policy's `set` sends now. Returns them with those that it sent earlier.

        A task, or a later call, may repeat a secret that has since been replaced.
        """
        self._lately_set.add(secrets)
        earlier = [each for each in self._set_by_policy.get(caller.key) or () if each not in secrets]
        known = [*earlier[-MAX_REMEMBERED_SECRETS:], *secrets]
        if known:
            self._set_by_policy.put(caller.key, known, REMEMBER_SECONDS)
            self.has_set_secrets = True
        return frozenset(known)

    def unknown_elsewhere(self, call: Call) -> frozenset[str]:
        """Returns the secrets of this call that another gateway process could not work out later.

        Each process obtains tokens of its own, and a caller's file may have been replaced by then.
        """
        secrets = secrets_in_credentials(call.credentials)
        if self.can_rotate and self._settings.url:  # A child's own replica redacts what it was started with.
            history = self._history(call.caller, call.credentials)
            secrets |= history.secrets & {secret for _, secret in history.current}
        return frozenset(secret[-MAX_CARRIED_LENGTH:] for secret in secrets)

    def for_child(self, caller: Principal) -> ChildSecrets:
        """For a child that is about to start, which must keep the result for as long as it runs."""
        return ChildSecrets(self._history(caller, {}), self._lately_set)

    def _history(self, caller: Principal, credentials: dict[str, str]) -> _History:
        key = self._key(caller)
        history = self._histories.get(key)
        if history is None:
            history = self._histories[key] = self._new_history(caller)
        now = time.monotonic()
        if (
            self.can_rotate
            or history.settings is not self._settings
            or (credentials and credentials != history.credentials)
            or now - history.checked_at > SECRET_FILE_SECONDS
        ):
            history.credentials = credentials or history.credentials
            history.settings, history.checked_at = self._settings, now
            self._update(history, caller)
            self._recent.put(key, history, self._settings.idle + REMEMBER_SECONDS)
        return history

    def _key(self, caller: Principal) -> str:
        if self._per_user:
            return caller.key
        return caller.tenant if self._per_tenant else ""

    def _new_history(self, caller: Principal) -> _History:
        history = _History()
        for predecessor in self._predecessors:
            if earlier := predecessor._histories.get(predecessor._key(caller)):
                history.known |= earlier.known
                history.children |= earlier.children
        return history

    def _update(self, history: _History, caller: Principal) -> None:
        """Earlier secrets stay: a backend may still repeat a token that has been replaced."""
        obtained = secrets_in_credentials(history.credentials) | self.account_secrets(caller)
        try:
            by_name = secrets_by_name(self._settings, caller)
            history.current = [(name, secret) for name, secrets in by_name.items() for secret in secrets]
        except MissingSecret:
            pass  # The file has gone, and a call that is under way may still repeat what it held.
        in_use = [*history.current, *(("", secret) for secret in obtained)]
        in_use += (secret for child in history.children for secret in child.given)
        kept = dict.fromkeys(in_use)
        earlier = [secret for secret in history.known if secret not in kept]
        history.known = dict.fromkeys(earlier[-MAX_REMEMBERED_SECRETS:]) | kept
        declared = self._settings.secrets
        secrets = frozenset(secret for name, secret in history.known if declared.get(name) is not False)
        if secrets != history.secrets:  # The same object has its hash ready for the cache of redactors.
            history.secrets = secrets
