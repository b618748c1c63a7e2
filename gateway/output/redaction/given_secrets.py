"""Picks out, from a backend's settings, the values that are secrets."""

import base64
import contextlib
import re
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

from gateway.base.principal import Principal
from gateway.config.backends import BackendSettings
from gateway.config.secrets import named_arguments
from gateway.config.template import CALLER_KINDS, Part, Template, escape_claim
from gateway.output.redaction.detectors import Detector
from gateway.output.redaction.secret_finder import BESIDE
from gateway.output.redaction.secret_names import (
    LONG_RANDOM,
    Meaning,
    is_made_of_words,
    is_secret,
    meaning_of,
    names_a_secret_claim,
)
from gateway.output.redaction.user_option import logins_in

MIN_DECLARED = 4
"""A shorter value that the operator calls a secret is redacted only beside its name."""

_SCHEMES = "(?i:bearer|basic|token|bot|dpop|api-?key|key|ssws)"
_PAIR = re.compile(
    r"""(?<![\w.-])([\w.-]++)["']?(?: ?=|:(?=[\s"'])|(?<=Authorization):)\s*+"""
    rf"""(?="((?>\\.|[^"\\])*+)"|'([^']*+)'|((?:{_SCHEMES} )?[^\s;&,"']++))"""
)
# In a command line that is one string, as after `sh -c`.
_OPTION = re.compile(r"""(?<!\S)(--[\w-]++) ++(?="([^"]*+)"|'([^']*+)'|([^\s$-]\S*+))""")
# In a connection string only a semicolon ends a value, unless the value is in braces.
_FIELD = re.compile(r"""(?:^|;) *+(\w[\w ]*+)= *+(?:\{([^}]*+)\}|([^;"'][^;]*+)) *+(?=;|$)""")
_SCHEME = re.compile(rf"{_SCHEMES} +(\S+)")
_USER_INFO = re.compile(r"://([^/\s:@]*+)(?::([^\s?]*))?@")
# Drivers also take an address as the user's name, and a question mark in the password.
_UNESCAPED_USER_INFO = re.compile(r"""://([^/\s:?]++):(?!\d++[?,"'])([^\s/@]++)@""")
# The forms of Go's MySQL driver and of Oracle, which have no `://`.
_DRIVER_LOGINS = (
    re.compile(r"(?<![\w.-])([\w.-]++):(\S+)@(?:tcp|unix)\("),
    re.compile(r"(?:^|jdbc:oracle:\w++:)(\w++)/([^\s/@]++)@(?://|\(|[\w.-]++:\d++[:/])"),
)
_LOGIN = re.compile(r"([\w.@+-]++)(?::(?!//)|(?<=^neo4j)/)(\S+)")
_OPTION_AND_USER = re.compile(r"(-u[\w-]*+):(?!//)")
# The frame of a key, a line of a key (which the finder knows), or a line of a structured file.
_NO_SECRET_LINE = re.compile(r"""-----.*|[A-Za-z0-9+/]{32,}=*|[#\[{}\]].*|.*?(?::(?:\s|$)|=(?!=*$)|":).*""")
_KNOWN_FORMS = tuple(map(Detector.parse, ("api_key", "jwt", "private_key")))
_SECRET_IF_PER_CALLER = (Meaning.DOUBTFUL, Meaning.AMBIGUOUS, Meaning.LIKELY)
_SAMPLE_SECRET = "0123456789abcdef" * 2


def secrets_of(backend: BackendSettings, caller: Principal, credentials: dict[str, str]) -> frozenset[str]:
    """What the gateway gave this backend for this caller. Raises MissingSecret as a template does."""
    return frozenset(secrets_in_credentials(credentials)).union(*secrets_by_name(backend, caller).values())


def secrets_in_credentials(credentials: dict[str, str]) -> set[str]:
    """`credentials` are the headers that a backend's `auth` obtained."""
    return {secret for name, value in credentials.items() for secret in _forms(name, value)}


def secrets_by_name(backend: BackendSettings, caller: Principal) -> dict[str, set[str]]:
    """By the names that the `secrets` key uses. Raises MissingSecret as a template does."""
    found: dict[str, set[str]] = {}
    for name, template in _settings_of(backend):
        found.setdefault(name, set()).update(_secrets_in_setting(backend, name, template, caller))
    return found


def names_with_secrets(backend: BackendSettings) -> list[str]:
    """For `check`, which has no caller: a file that is read for each caller is taken to hold a key."""
    caller, names = Principal(tenant="tenant", user="user"), []
    for name, template in _settings_of(backend):
        parts = tuple(
            Part("outside", _SAMPLE_SECRET) if part.path or part.kind == "user_secret" else part
            for part in template.parts
        )
        if name not in names and _secrets_in_setting(backend, name, Template(parts, template.names), caller):
            names.append(name)
    return names


def _settings_of(backend: BackendSettings) -> list[tuple[str, Template]]:
    settings = [*named_arguments(backend.args), *backend.env.items(), *backend.headers.items()]
    # `named_arguments` takes `-uadmin:PASSWORD` apart at the colon, which is what marks it as a login.
    settings += [(login[1], arg) for arg in backend.args if (login := _OPTION_AND_USER.match(str(arg)))]
    return [("url", backend.url), *settings] if backend.url else settings


def _secrets_in_setting(
    backend: BackendSettings, name: str, template: Template, caller: Principal
) -> set[str]:
    declared = backend.secrets.get(name)
    if declared is False:
        return set()
    return secrets_in(name, template, caller, is_endpoint=template is backend.url, declared=bool(declared))


def secrets_in(
    name: str, template: Template, caller: Principal, *, is_endpoint: bool = False, declared: bool = False
) -> set[str]:
    """`declared` means that the operator has said that the value is a secret."""
    in_claims = set(_secret_claims(template, caller))
    if in_claims and template.is_one_claim:  # It may be longer than a claim within text can be.
        return in_claims
    pieces = template.pieces(caller, "/data/folder")
    value = "".join(pieces)
    found, claims = set(_inside(value)), set()
    if ";" in value:  # The name may be the first of a connection string's.
        found.update(_inside(f"{name}={value}"))
    for user, password in logins_in(name, value):
        found.update(_in_login(user, password))
    if value.startswith(("http://", "https://")) and (is_endpoint or declared or "hook" in name.lower()):
        with contextlib.suppress(ValueError):
            found.update(filter(LONG_RANDOM.fullmatch, urlsplit(value).path.split("/")))
    # The name speaks for the whole value, and for each part that came from a variable or a file.
    candidates = [] if "data" in template.names else [value]
    meaning = meaning_of(name)
    for part, piece in zip(template.parts, pieces, strict=True):
        if part.kind in CALLER_KINDS:
            claims.add(piece)
        elif part.kind in ("outside", "file"):
            candidates.append(piece)
    if meaning in _SECRET_IF_PER_CALLER and any(part.path for part in template.parts):
        meaning = Meaning.SECRET
    for candidate in candidates:
        found.update(_declared(name, candidate.strip()) if declared else _named(name, candidate, meaning))
    return (found - claims) | in_claims


def _secret_claims(template: Template, caller: Principal) -> Iterator[str]:
    """A client holds its user's token, but its model does not, and must not be shown a key from it."""
    for part in template.parts:
        if part.kind == "claims" and names_a_secret_claim(part.text):
            value = caller.claim(part.text)
            if isinstance(value, str):
                yield from _inside(value)
                for spelling in {value, escape_claim(value)}:
                    yield from _named(part.text, spelling, meaning_of(part.text))


def names_a_secret(name: str) -> bool:
    """Whether a value of this name could be a secret."""
    return meaning_of(name) is not Meaning.ORDINARY


def _declared(name: str, value: str) -> Iterator[str]:
    if len(value) >= MIN_DECLARED:
        yield value
        yield from (form for form in _forms(name, value) if form != f"{name}{BESIDE}{value}")
    elif value:
        yield f"{name}{BESIDE}{value}"


def _named(name: str, value: str, meaning: Meaning) -> Iterator[str]:
    if is_secret(name, value.strip(), meaning):
        yield from _forms(name, value)
        if "cookie" in name.lower():
            yield from (part.strip() for part in re.split("[;=]", value) if len(part) >= 16)
        yield from _parts_of_credential(name, value.strip())


def _parts_of_credential(name: str, value: str) -> Iterator[str]:
    """A backend takes `user:password` or a list of keys apart, and may repeat one part."""
    if (login := _LOGIN.fullmatch(value)) and is_secret(name, login[2], Meaning.DOUBTFUL):
        yield _secret(login[1], login[2])
    if name.lower().endswith("s") and re.fullmatch(r"[\w+/=., -]+", value):
        keys = (key.strip() for key in value.split(","))
        yield from (_secret(name, key) for key in keys if is_secret(name, key, Meaning.UNLIKELY))


def _in_login(user: str, password: str) -> Iterator[str]:
    """Some services take a key as the user's name, with an empty password or an `X`."""
    has_password = len(password) > 1 and is_secret("password", password, Meaning.PASSWORD)
    is_key = LONG_RANDOM.fullmatch(user) or (len(password) <= 1 and is_secret("user", user, Meaning.UNLIKELY))
    if has_password:
        yield _secret(user or "user", password)
    if is_key:
        yield user
    if has_password or is_key:
        yield _as_basic(f"{user}:{password}")


def _as_basic(login: str) -> str:
    """As it stands in an `Authorization` header, which a backend may print."""
    return base64.b64encode(login.encode(errors="replace")).decode()


def _inside(value: str) -> Iterator[str]:
    """Secrets within a URL, an option, a header line, a connection string or JSON."""
    fields = _FIELD.findall(value) if ";" in value else []
    for name, *spellings in (*_PAIR.findall(value), *_OPTION.findall(value), *fields):
        # Only outside a connection string is `PWD` the working directory.
        meaning = Meaning.PASSWORD if fields and name == "PWD" else meaning_of(name)
        for text in {"".join(spellings), unquote("".join(spellings))}:
            yield from _named(name, text, meaning)
    for login in _DRIVER_LOGINS:
        yield from (_secret(user, password) for user, password in login.findall(value))
    for user, password in {*_USER_INFO.findall(value), *_UNESCAPED_USER_INFO.findall(value)}:
        if password:
            yield from (_secret(f"://{user}", text) for text in {password, unquote(password)})
            yield _as_basic(unquote(f"{user}:{password}"))
        if LONG_RANDOM.fullmatch(user):
            yield user
    if value.lower().startswith("bearer "):
        yield from _forms("Bearer", value)
    data = value.encode(errors="replace")
    for detector in _KNOWN_FORMS:
        for start, end in detector.spans(data):
            yield from _forms(detector.name, data[start:end].decode())


def _forms(name: str, value: str) -> Iterator[str]:
    """The whole value, each of its lines, the token after its scheme, and the password in a Basic one."""
    value = value.strip()
    if value:
        yield _secret(name, value)
    lines = [line.strip() for line in re.split(r"\n|\\n", value)]
    if len(lines) > 1:
        for line in lines:
            is_long = len(line) >= (16 if is_made_of_words(line) else 8)
            if is_long and not _NO_SECRET_LINE.fullmatch(line):
                yield line
    if scheme := _SCHEME.fullmatch(value):
        yield _secret(name, scheme[1])
        if value.lower().startswith("basic"):
            with contextlib.suppress(ValueError):
                user, _, password = base64.b64decode(scheme[1]).decode().partition(":")
                if password or user:
                    yield _secret(user, password or user)


def _secret(name: str, value: str) -> str:
    """A value that is short enough to be an ordinary word is a secret only beside its name."""
    mixes_digits = re.search(r"\d", value) and not value.isdigit()
    return value if len(value) >= (6 if mixes_digits else 9) else f"{name}{BESIDE}{value}"
