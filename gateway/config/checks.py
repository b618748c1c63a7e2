"""The `checks` section: outside services that are asked about a call."""

import base64
import re
from typing import Literal, Self, TypeAlias

from gateway.config.backends import TlsSettings, check_header_name
from gateway.config.reader import KeyProblem, Section
from gateway.config.units import Duration
from gateway.config.urls import ServiceUrl

Stage: TypeAlias = Literal["arguments", "result"]

_BASE64_PREFIX = "whsec_"


class WebhookKey(bytes):
    """The key of a webhook's signatures: plain text, or base64 after `whsec_` as in Standard Webhooks."""

    @classmethod
    def parse(cls, text: str) -> Self:
        key = text.encode()
        if text.startswith(_BASE64_PREFIX):
            encoded = text.removeprefix(_BASE64_PREFIX)
            try:
                key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
            except ValueError:
                raise ValueError(f"what follows {_BASE64_PREFIX} must be base64") from None
        if not key:
            raise ValueError("is empty; give the key that the service checks signatures with")
        return cls(key)


class CheckService(Section, frozen=True, kw_only=True, tag_field="type"):
    """What every entry of `checks` has."""

    url: ServiceUrl
    """Where each question is posted."""
    timeout: Duration = Duration(5)
    """How long the service may take to answer. After that, the call is refused."""
    headers: dict[str, str] = {}  # noqa: RUF012 (msgspec makes a new one each time)
    """Headers that are sent with every question, such as Authorization."""
    tls: TlsSettings | None = None
    """The authorities to trust for `url`, and a client certificate."""

    def __post_init__(self) -> None:
        for name, value in self.headers.items():
            check_header_name(name)
            if re.search(r"[\0\r\n]", value):
                raise KeyProblem("headers", f"the value of {name!r} holds a line break; write it on one line")

    def runs_at(self, stage: Stage) -> bool:
        return stage == "arguments"


class OpaCheck(CheckService, frozen=True, kw_only=True, tag="opa"):
    """A rule in Open Policy Agent, which is read through its Data API."""


class AuthzenCheck(CheckService, frozen=True, kw_only=True, tag="authzen"):
    """A policy decision point that speaks the OpenID AuthZEN Authorization API 1.0."""


class WebhookCheck(CheckService, frozen=True, kw_only=True, tag="webhook"):
    """A service of the operator's own, such as a data-loss scanner."""

    secret: WebhookKey
    """Signs each question, so that the service can tell that it comes from this gateway."""
    stages: frozenset[Stage] = frozenset({"arguments"})
    """What the service is shown: the `arguments` before a call, its `result` afterwards, or both."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.stages:
            raise KeyProblem(
                "stages", "is empty, so this would check nothing; name `arguments`, `result` or both"
            )

    def runs_at(self, stage: Stage) -> bool:
        return stage in self.stages


CheckSettings: TypeAlias = OpaCheck | AuthzenCheck | WebhookCheck
