"""The lists and the description that a client gets: all backends', merged, as far as policy allows."""

import asyncio
import time
from collections import Counter
from contextlib import suppress

from gateway.pipeline import account_tools
from gateway.pipeline.items import KINDS, report_withheld
from gateway.pipeline.listings import SERVER, Listing
from gateway.pipeline.output import MAX_TTL_MS, signed
from gateway.pipeline.paging import READ_MORE
from gateway.pipeline.request import Request
from gateway.pipeline.routing import Named, is_pinned
from gateway.pipeline.runtime import Runtime
from gateway.pipeline.upstream import Upstream
from gateway.protocol.errors import UNAVAILABLE, Failure, Refusal
from gateway.protocol.messages import APPS, LEGACY, MODERN, TASKS, Json, object_at

MAX_INSTRUCTIONS = 16_384
"""Characters, shared among the backends."""
DESCRIBE_SECONDS = 8
"""After 10 s without an answer, clients take a server for a legacy one."""

_KIND_OF = {method: kind for kind, (method, _, _) in KINDS.items()}
_CAPABILITIES = ("tools", "prompts", "resources")
_ASSUMED: Json = {"logging": {}, "completions": {}, "resources": {"subscribe": True}}
"""Of a backend that has not answered yet. We answer these in any case, and a session asks only once."""


def offering(runtime: Runtime, request: Request, *capabilities: str) -> list[Upstream]:
    return [
        upstream
        for upstream in runtime.upstreams.values()
        if any(runtime.policies.offers(upstream.name, kind, request.caller) for kind in capabilities)  # type: ignore[arg-type]
        and upstream.serves(request.caller)
    ]


async def gather(
    runtime: Runtime, request: Request, upstreams: list[Upstream], kind: str, longest: float = 3600
) -> dict[Upstream, Listing]:
    """Those that answer in time. For as long as none has, there is nothing to lose by waiting."""
    unconnected = {}
    for upstream in upstreams:
        with suppress(Failure):
            if upstream.accounts and not await upstream.connected(request.caller):
                unconnected[upstream] = Listing(
                    capabilities=_ASSUMED | {name: {} for name in ("tools", "prompts")}
                )
    entries = {
        upstream: upstream.catalog.refresh(
            request, kind, upstream.backend.owner_of(request.caller, request.session)
        )
        for upstream in upstreams
        if upstream not in unconnected
    }
    began = time.monotonic()
    reading = {entry.reading: entry for entry in entries.values() if entry.reading}
    while reading := {task: entry for task, entry in reading.items() if not task.done()}:
        deadline = began + longest
        if any(entry.listing and not entry.failure for entry in entries.values()):
            latest = max(entry.awaited_since for entry in reading.values()) or began
            deadline = min(deadline, latest + runtime.settings.server.list_timeout)
        if deadline <= time.monotonic():
            break
        await asyncio.wait(reading, timeout=deadline - time.monotonic(), return_when=asyncio.FIRST_COMPLETED)
    request.record.backend_ms += round((time.monotonic() - began) * 1000, 1)
    for entry in entries.values():
        entry.missed |= bool(entry.failure or entry.reading)
    return unconnected | {
        upstream: entry.listing for upstream, entry in entries.items() if entry.listing and not entry.failure
    }


async def merged_list(runtime: Runtime, request: Request) -> Json:
    if request.params.get("cursor"):
        raise Refusal("malformed", "Unknown cursor: every list comes as one page.")
    kind = _KIND_OF[request.method]
    upstreams = offering(runtime, request, KINDS[kind].capability)
    listings = await gather(runtime, request, upstreams, kind)
    own = await account_tools.listed(runtime, request) if kind == "tools" else {}
    if upstreams and not listings and not own:
        raise Failure("backend_down", "No backend is available. Try again later.", code=UNAVAILABLE)
    if kind == "resources":
        listed = _resources(runtime, request, listings)
    elif kind == "resourceTemplates":
        listed = _templates(runtime, request, listings)
    else:
        listed = _named(runtime, request, listings, "tools" if kind == "tools" else "prompts")
        listed = [item for item in listed if item["name"] not in own] + list(own.values())
    hints = [
        listing.ttl_ms for listing in listings.values() if KINDS[kind].capability in listing.capabilities
    ]
    complete = hints and len(listings) == len(upstreams)
    return _cacheable({kind: listed}, min(*hints, MAX_TTL_MS) if complete else 0)


async def has_paging(runtime: Runtime, request: Request) -> bool:
    listings = await gather(runtime, request, offering(runtime, request, "tools"), "tools")
    return any(tool is READ_MORE for tool in _named(runtime, request, listings, "tools"))


def _named(runtime: Runtime, request: Request, listings: dict[Upstream, Listing], kind: Named) -> list[Json]:
    listed: dict[str, Json] = {}
    decide, caller = runtime.policies.decide, request.caller
    pages = False
    for upstream, listing in listings.items():
        for name, item in listing.items.items():
            decision = decide(upstream.name, kind, item.name, caller)
            if not decision.listed or (kind == "tools" and not is_pinned(runtime, upstream, item)):
                continue
            if name in listed:
                report_withheld(
                    upstream.name, name, "collision", "an earlier backend has this name; set `prefix`"
                )
            else:
                listed[name] = decision.as_listed(item.listed)
                pages |= decision.grant.overflow == "page"
    if pages and kind == "tools":
        listed[READ_MORE["name"]] = READ_MORE
    return list(listed.values())


def _resources(runtime: Runtime, request: Request, listings: dict[Upstream, Listing]) -> list[Json]:
    listed = []
    for upstream, listing in listings.items():
        for uri, item in listing.items.items():
            decisions = runtime.policies.decide_resource(uri, request.caller)[1]
            if upstream.name not in decisions or not decisions[upstream.name].listed:
                continue
            if sum(uri in other.items for rival, other in listings.items() if rival.name in decisions) > 1:
                report_withheld(upstream.name, uri, "collision", "another backend has this URI too")
            else:
                listed.append(item.listed)
    return listed


def _templates(runtime: Runtime, request: Request, listings: dict[Upstream, Listing]) -> list[Json]:
    items = [
        item
        for upstream, listing in listings.items()
        for item in listing.items.values()
        if runtime.policies.decide_template(upstream.name, item.name, request.caller).listed
    ]
    counts = Counter(item.name for item in items)
    return [item.listed for item in items if counts[item.name] == 1]


async def discover(runtime: Runtime, request: Request) -> Json:
    upstreams = offering(runtime, request, *_CAPABILITIES)
    listings = await gather(runtime, request, upstreams, SERVER, DESCRIBE_SECONDS)
    # The gateway itself serves the lists, empty ones too, and a reload may fill them.
    capabilities: Json = {kind: {"listChanged": True} for kind in _CAPABILITIES}
    for upstream in upstreams:
        theirs = listings[upstream].capabilities if upstream in listings else _ASSUMED
        capabilities |= {name: {} for name in ("logging", "completions") if name in theirs}
        if object_at(theirs, "resources").get("subscribe"):
            capabilities["resources"]["subscribe"] = True
        for name in object_at(theirs, "extensions").keys() & {TASKS, APPS}:
            capabilities.setdefault("extensions", {})[name] = {}
    result: Json = {"supportedVersions": [MODERN, *LEGACY], "capabilities": capabilities}
    if instructions := _instructions(runtime, listings):
        result["instructions"] = instructions
    return _cacheable(result, 0)


def _instructions(runtime: Runtime, listings: dict[Upstream, Listing]) -> str:
    texts = {}
    for upstream, listing in listings.items():
        if listing.instructions and runtime.policies.pinned_instructions(upstream.name, listing.instructions):
            named = f", whose tools begin with {upstream.prefix}" if upstream.prefix else ""
            alone = len(runtime.upstreams) == 1 and not upstream.prefix
            texts[upstream] = ("" if alone else f"# From {upstream.name}{named}\n\n") + listing.instructions
        elif listing.instructions:
            report_withheld(
                upstream.name, "instructions", "unpinned", "they have changed; review them with `pin`"
            )
    share = MAX_INSTRUCTIONS // max(len(texts), 1) - 2
    return "\n\n".join(
        text if len(text) <= share else text[: share - 6] + " [cut]" for text in texts.values()
    )


def _cacheable(result: Json, ttl_ms: int) -> Json:
    return signed(result | {"resultType": "complete", "ttlMs": ttl_ms, "cacheScope": "private"})
