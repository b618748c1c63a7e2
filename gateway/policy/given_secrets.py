"""Picks out, from a backend's settings, the values that are secrets."""

import base64
import contextlib
import re
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

from gateway.base.principal import Principal
from gateway.config.backends import BackendSettings
from gateway.config.template import Template
from gateway.policy.detectors import Detector
from gateway.policy.secret_finder import BESIDE

_CERTAIN = re.compile(
    r"token|secret|passw(or)?d|pass_?phrase|credential|authorization|(api|access|private)_?key"
)
_LIKELY = re.compile(r"(^|_)(keys?|pass|pwd|pw|pat|auth|bearer|jwt|cookie|sig|signature|salt)(_|\d|$)")
_ABOUT_A_SECRET = re.compile(
    r"^(max|min|num|use|enable|disable|no)_|^pwd$|tokenizer|_(file|path|dir|url|uri|endpoint|host|port"
    r"|id|name|user|username|email|type|mode|method|provider|prefix|scopes?|audience|issuer|domain|region"
    r"|env|var|enabled|required|limit|count|size|length|ttl|timeout|expiry|algorithm|sock)$"
)
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+")
_SWITCH = re.compile(r"true|false|yes|no|on|off|none|null|[01]?|--.*", re.IGNORECASE)
# A key in base64 may start with a slash too.
_PATH = re.compile(r"(?!(?=.*[A-Z])(?=.*\d)[A-Za-z0-9+/=]{20,}$)(~|\.{0,2})/[\w./~@ -]*")
_PAIR = re.compile(
    r"""(?<![\w.-])([\w.-]++)["']?(?:=|:(?=[\s"'])|(?<=Authorization):)\s*+"""
    r"""(?="((?:\\.|[^"\\])*+)"|'([^']*+)'|((?i:bearer |basic |token )?[^\s;&,"']++))"""
)
_SCHEME = re.compile(r"(?:(?i:bearer|basic|token|bot|dpop|api-?key|key|ssws) +)(\S+)")
_USER_INFO = re.compile(r"://([^/\s:@]*+)(?::([^\s?]*))?@")
_RANDOM = re.compile(r"(?=\D*\d)(?=[^a-z]*[a-z])(?=[^A-Z]*[A-Z])[\w=-]{24,}|[0-9a-f]{32,}")
_KNOWN_FORMS = tuple(map(Detector.parse, ("api_key", "jwt")))


def secrets_of(backend: BackendSettings, caller: Principal, credentials: dict[str, str]) -> frozenset[str]:
    """What the gateway gave this backend for this caller. Raises MissingSecret as a template does."""
    found = {secret for name, value in credentials.items() for secret in _forms(name, value, certain=True)}
    options = [str(arg) if re.fullmatch(r"--?[\w-]+", str(arg)) else "" for arg in backend.args]
    named = [*zip(["", *options], backend.args, strict=False), *backend.env.items(), *backend.headers.items()]
    if backend.url:
        found |= secrets_in("url", backend.url, caller, is_endpoint=True)
    return frozenset(found).union(*(secrets_in(name, template, caller) for name, template in named))


def secrets_in(name: str, template: Template, caller: Principal, *, is_endpoint: bool = False) -> set[str]:
    pieces = template.pieces(caller, "/data")
    value = "".join(pieces)
    found, claims = {*_named(name, value), *_inside(value)}, set()
    if value.startswith(("http://", "https://")) and (is_endpoint or "hook" in name.lower()):
        found.update(filter(_RANDOM.fullmatch, urlsplit(value).path.split("/")))
    for part, piece in zip(template.parts, pieces, strict=True):
        if part.kind in ("tenant", "user"):
            claims.add(piece)
        elif part.kind != "text":
            found.update(_named(name, piece))
    return found - claims


def names_a_secret(name: str) -> bool:
    words = _words(name)
    return bool(_CERTAIN.search(words) or _LIKELY.search(words)) and not _ABOUT_A_SECRET.search(words)


def _words(name: str) -> str:
    return _WORD_BREAK.sub("_", name).strip("_").lower()


def _named(name: str, value: str) -> Iterator[str]:
    if names_a_secret(name):
        words = _words(name)
        yield from _forms(name, value, certain=bool(_CERTAIN.search(words)))
        if "cookie" in words:
            yield from (part for part in re.split("[;=]", value) if len(part) >= 16)


def _inside(value: str) -> Iterator[str]:
    """Secrets within a URL, an option, a header line, a connection string or JSON."""
    for name, *spellings in _PAIR.findall(value):
        for text in {"".join(spellings), unquote("".join(spellings))}:
            yield from _named(name, text)
    for user, password in _USER_INFO.findall(value):
        for text in {password, unquote(password)} if password else ():
            yield from _secret(f"://{user}", text, certain=True)
        if password:
            yield base64.b64encode(unquote(f"{user}:{password}").encode()).decode()
        if _RANDOM.fullmatch(user):
            yield user
    if value.lower().startswith("bearer "):
        yield from _forms("Bearer", value, certain=True)
    data = value.encode()
    yield from (data[start:end].decode() for form in _KNOWN_FORMS for start, end in form.spans(data))


def _forms(name: str, value: str, *, certain: bool) -> Iterator[str]:
    """The whole value, the token after its scheme, and the password in a Basic one."""
    yield from _secret(name, value.strip(), certain=certain)
    if scheme := _SCHEME.fullmatch(value):
        yield from _secret(name, scheme[1], certain=True)
        if value.lower().startswith("basic"):
            with contextlib.suppress(ValueError):
                user, _, password = base64.b64decode(scheme[1]).decode().partition(":")
                yield from _secret(user, password or user, certain=True)


def _secret(name: str, value: str, *, certain: bool) -> Iterator[str]:
    if _SWITCH.fullmatch(value) or _PATH.fullmatch(value):
        return
    mixed = re.search(r"\d", value) and not value.isdigit()
    shortest = (6 if mixed else 9) if certain else (8 if mixed else 16)
    yield value if len(value) >= shortest else f"{name}{BESIDE}{value}"
