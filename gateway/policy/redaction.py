"""Takes credentials and detected text out of what a backend sends."""

import functools
from typing import Any, TypeVar

import re2

from gateway.base.principal import Principal
from gateway.config.backends import BackendSettings
from gateway.policy.detectors import Detector
from gateway.protocol.messages import Json
from gateway.protocol.schemas import Schema

T = TypeVar("T")


def secrets_of(backend: BackendSettings, caller: Principal, credentials: dict[str, str]) -> frozenset[str]:
    values = [*credentials.values()]
    for name, template in (backend.headers | backend.env).items():
        if any(word in name.lower() for word in ("authorization", "token", "secret", "key", "password")):
            values.append(template.render(caller))
    return frozenset(text for value in values for text in (value, value.rpartition(" ")[2]) if len(text) >= 8)


class Redactor:
    def __init__(self, secrets: frozenset[str], detectors: tuple[Detector, ...]) -> None:
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._detectors = detectors

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[redacted]")
        for detector in self._detectors:
            text = re2.sub(detector.pattern, "[redacted]", text)
        return text

    def json(self, value: T) -> T:
        changed: T = self._walk(value)
        return value if changed == value else changed

    def tool_result(self, result: Json, output_schema: Schema | None) -> Json:
        return self.json(result)

    def _walk(self, value: Any) -> Any:
        if type(value) is dict:
            return {self.text(key): self._walk(item) for key, item in value.items()}
        if type(value) is list:
            return [self._walk(item) for item in value]
        return self.text(value) if type(value) is str else value


@functools.lru_cache(1024)
def redactor(secrets: frozenset[str], detectors: tuple[Detector, ...]) -> Redactor:
    return Redactor(secrets, detectors)
