"""What a backend lists, checked and made ready for calls."""

import hashlib
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from msgspec import Raw

from gateway.base.cache import Cache
from gateway.base.meter import Meter
from gateway.base.principal import Principal
from gateway.output.invisible import invisible_text_in
from gateway.protocol.budget import OverBudget
from gateway.protocol.mending import mended_definition
from gateway.protocol.messages import Json, ListKind, encode, object_at, without
from gateway.protocol.mirrors import Mirror, mirrors_of
from gateway.protocol.names import MAX_URI_LENGTH, public_name
from gateway.protocol.schemas import Schema, compile_schema
from gateway.telemetry.metrics import TOOLS_WITHHELD
from gateway.workers.loop_share import PacedCaller
from gateway.workers.pool import workers
from gateway.workers.unparsed import Unparsed

log = logging.getLogger(__name__)

MAX_ITEM_SIZE = 2**20
MAX_REMEMBERED = 20_000


class ListMethod(NamedTuple):
    """How one kind of list is read, and the field that names its items."""

    method: str
    capability: ListKind
    named_by: str


KINDS = {
    "tools": ListMethod("tools/list", "tools", "name"),
    "prompts": ListMethod("prompts/list", "prompts", "name"),
    "resources": ListMethod("resources/list", "resources", "uri"),
    "resourceTemplates": ListMethod("resources/templates/list", "resources", "uriTemplate"),
    "skills": ListMethod("skills/list", "resources", "uri"),
}
"""By the field that holds a list."""


class Withheld(ValueError):
    """A definition cannot be served, for a reason that has its own label in the metrics."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Item:
    """A tool, prompt, resource, template or skill."""

    __slots__ = (
        "__weakref__",
        "definition",
        "input",
        "is_pinned",
        "listed",
        "mirrors",
        "name",
        "output",
        "pin_checked_at",
        "public",
    )

    def __init__(self, kind: str, definition: Json, prefix: str) -> None:
        field = KINDS[kind].named_by
        name = definition.get(field)
        if not isinstance(name, str) or not 0 < len(name) <= MAX_URI_LENGTH:
            raise ValueError(f"it has no usable {field}")
        if hiding := invisible_text_in(encode(definition).decode()):
            raise Withheld("invisible", f"it holds {hiding}, which can hide instructions from a reviewer")
        self.name = name
        self.public = public_name(prefix, name) if field == "name" else name
        self.definition = definition
        """As the backend sent it. Pins are compared with this."""
        self.listed: Json = without(mended_definition(kind, definition), "execution") | {field: self.public}
        """As clients get it."""
        self.input: Schema | None = None
        self.output: Schema | None = None
        self.mirrors: tuple[Mirror, ...] = ()
        self.is_pinned = False
        self.pin_checked_at = 0
        """The version of the config under which `View` last worked out `is_pinned`."""
        if kind == "tools":
            self._prepare_tool(definition)

    def _prepare_tool(self, tool: Json) -> None:
        if object_at(tool, "execution").get("taskSupport") == "required":
            raise Withheld("legacy_tasks", "it requires the 2025 tasks protocol, which is not relayed")
        self.input = _shared_schema(self.listed["inputSchema"])
        self.mirrors = mirrors_of(self.listed["inputSchema"])
        if "outputSchema" in self.listed:
            try:
                self.output = _shared_schema(self.listed["outputSchema"])
            except ValueError:
                del self.listed["outputSchema"]  # The tool works without it.


_schemas: WeakValueDictionary[bytes, Schema] = WeakValueDictionary()


def _shared_schema(schema: object) -> Schema:
    """Many tools have the same one, and a validator is many times its size."""
    digest = hashlib.sha256(encode(schema)).digest()
    return _schemas.get(digest) or _schemas.setdefault(digest, compile_schema(schema))


class Definitions(NamedTuple):
    """The definitions of one page as text, so that the event loop parses only the new ones, one by one."""

    text: Raw
    sizes: list[int]
    digests: list[bytes]

    @classmethod
    def of(cls, definitions: list[Any]) -> "Definitions":
        texts = [encode(each if isinstance(each, dict) else {}) for each in definitions]
        digests = [hashlib.sha256(text).digest() for text in texts]
        return cls(Raw(b"".join(texts)), list(map(len, texts)), digests)

    def with_digests(self) -> Iterator[tuple[Unparsed, bytes]]:
        rest = memoryview(self.text)
        for size, digest in zip(self.sizes, self.digests, strict=True):
            yield Unparsed(rest[:size]), digest
            rest = rest[size:]


class _Problem(NamedTuple):
    """Why a definition is withheld."""

    name: str
    reason: str
    why: str

    @classmethod
    def of(cls, name: str, error: Exception) -> "_Problem":
        if isinstance(error, ValueError):
            return cls(name[:MAX_URI_LENGTH], getattr(error, "reason", "invalid"), str(error))
        return cls(name[:MAX_URI_LENGTH], "internal", f"the gateway failed on it, which is a bug: {error!r}")


def _item_of(kind: str, text: Unparsed, prefix: str) -> Item | _Problem:
    """A job for `workers.run_if_slow`."""
    definition = text.parse()
    try:
        if len(text) > MAX_ITEM_SIZE:
            raise ValueError(f"it is larger than {MAX_ITEM_SIZE} bytes")
        return Item(kind, definition, prefix)
    except OverBudget:
        raise
    except Exception as error:
        return _Problem.of(str(definition.get(KINDS[kind].named_by)), error)


class ItemMaker:
    """Equal definitions share one item, however many tenants' and users' lists hold them."""

    def __init__(self, backend: str, prefix: str, meter: Meter) -> None:
        self._backend = backend
        self._meter = meter
        self._prefix = prefix
        self._made: WeakValueDictionary[tuple[str, bytes], Item] = WeakValueDictionary()
        self._withheld: Cache[tuple[str, bytes], bool] = Cache(MAX_REMEMBERED)

    async def make(self, caller: Principal, kind: str, text: Unparsed, digest: bytes) -> Item | None:
        """Call it from a `paced` loop. Returns None if the definition is withheld."""
        key = (kind, digest)
        if (known := self._made.get(key)) or self._withheld.get(key):
            return known
        made = await workers.run_if_slow(
            PacedCaller(caller.tenant, caller.user), _item_of, kind, text, self._prefix
        )
        if isinstance(made, _Problem):
            self._withheld.put(key, True, 3600)
            report_withheld(self._backend, *made)
            return None
        self._meter.add(made, len(text))
        return self._made.setdefault(key, made)  # Another list may have made it meanwhile.


_reported: Cache[tuple[str, str, str], bool] = Cache(MAX_REMEMBERED)


def withhold(backend: str, name: str, problem: Exception) -> None:
    """Reports a definition that could not be handled. It must not cost a client any other."""
    report_withheld(backend, *_Problem.of(name, problem))


def report_withheld(backend: str, name: str, reason: str, why: str) -> None:
    TOOLS_WITHHELD.labels(backend, reason).inc()
    if not _reported.get(key := (backend, name[:200], why[:500])):
        _reported.put(key, True, 60)
        log.warning("backend %s: %r is withheld: %s", backend, key[1], repr(key[2])[1:-1])
