"""The Skills extension's `skills/get` and `resources/directory/read`. `lists` answers `skills/list`."""

from contextlib import suppress

from gateway.backends.transports.interface import bad_reply
from gateway.catalog.items import Item
from gateway.catalog.listings import SERVER
from gateway.catalog.merging import listed_resource, listing_marks
from gateway.catalog.routing import NotVisible, Router, Target
from gateway.catalog.skills import served_skill
from gateway.catalog.view import Views
from gateway.cluster.store import Store
from gateway.pipeline.flows.tracker import FlowTracker
from gateway.pipeline.request import Request
from gateway.pipeline.sending import BackendAnswer, Sender
from gateway.pipeline.steps.limit import count_against_rates
from gateway.protocol.errors import Refusal
from gateway.protocol.messages import Json, object_at
from gateway.protocol.skills import skills_offer
from gateway.workers.pacing import paced

_NOT_CACHEABLE = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}


class Skills:
    """The handlers. Each asks the backend afresh, under the decision that would govern reading the URI."""

    def __init__(
        self, views: Views, router: Router, sender: Sender, store: Store, flows: FlowTracker
    ) -> None:
        self._views = views
        self._router = router
        self._sender = sender
        self._store = store
        self._flows = flows

    async def get(self, request: Request) -> Json:
        target = await self._router.allowed_uri(request, request.params.get("uri"))
        if await _offer_of(request, target) is None:
            raise _not_found(request)
        answer = await self._send(request, target, {"uri": target.name})
        try:
            skill = Item("skills", object_at(answer.result, "skill"), "")
        except ValueError as problem:
            raise bad_reply(f"a skill that cannot be served: {problem}") from None
        if skill.name != target.name:
            raise bad_reply("another skill than the one that was asked for")
        served = await served_skill(self._views.of(request), target.catalog, skill)
        if served is None:
            raise _not_found(request)
        return await answer.output.uncut({"skill": served}) | _NOT_CACHEABLE

    async def read_directory(self, request: Request) -> Json:
        uri, cursor = request.params.get("uri"), request.params.get("cursor")
        if not isinstance(uri, str) or not isinstance(cursor, str | None):
            raise Refusal("malformed", "`uri` and `cursor` must be strings.")
        target, params = await self._find_directory(request, uri)
        if not (await _offer_of(request, target) or {}).get("directoryRead"):
            raise _not_found(request)
        if cursor is not None:
            params["cursor"] = cursor
        answer = await self._send(request, target, params)
        children = answer.result.get("resources")
        if not isinstance(children, list):
            raise bad_reply("a directory with no `resources` in it")
        page: Json = {"resources": await self._visible(request, target, children)}
        if isinstance(answer.result.get("nextCursor"), str):
            page["nextCursor"] = answer.result["nextCursor"]
        return await answer.output.uncut(page) | {"resultType": "complete"}

    async def _send(self, request: Request, target: Target, params: Json) -> BackendAnswer:
        await count_against_rates(self._store, request, target)
        return await self._sender.send(request, target, params)

    async def _find_directory(self, request: Request, uri: str) -> tuple[Target, Json]:
        """A directory's URI has no final slash, but `skill://pdf/*` is meant to cover `skill://pdf` too."""
        with suppress(NotVisible):
            target = await self._router.allowed_uri(request, uri)
            return target, {"uri": target.name}
        # An entry that denies the URI as it was given denies it with a final slash too.
        target = await self._router.allowed_uri(request, uri + "/")
        return target, {"uri": target.name.removesuffix("/")}

    async def _visible(self, request: Request, target: Target, children: list[object]) -> list[Json]:
        view, visible = self._views.of(request), []
        async for child in paced(request.caller, children):
            try:
                item = Item("resources", child if isinstance(child, dict) else {}, "")
            except ValueError:
                continue
            is_directory = item.listed.get("mimeType") == "inode/directory"
            decision = view.decide_uri(target.backend.name, item.name + "/" if is_directory else item.name)
            if decision.listed:
                visible.append(await listed_resource(view, target.catalog, item, decision))
                if self._flows.is_on and listing_marks(item.name, decision):
                    await self._flows.mark_by_list(request.caller, target.backend.name, decision.labels)
        return visible


async def _offer_of(request: Request, target: Target) -> Json | None:
    return skills_offer((await target.catalog.listing(request, SERVER)).capabilities)


def _not_found(request: Request) -> Refusal:
    return Refusal("not_found", "Resource not found", data={"uri": request.params["uri"]})
