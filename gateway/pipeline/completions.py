"""`completion/complete`, under the decision that would govern the prompt or resource itself."""

from gateway.catalog.listings import SERVER
from gateway.catalog.routing import Router, Target
from gateway.pipeline.params import data_folder_for, passed_on
from gateway.pipeline.request import Request, Result
from gateway.pipeline.sending import Sender
from gateway.policy.live_config import LiveConfig
from gateway.protocol.errors import Refusal
from gateway.protocol.messages import Json, object_at
from gateway.workers.pool import workers


class Completions:
    """The handler. A completion does not count against the rate of what is being typed for."""

    def __init__(self, config: LiveConfig, router: Router, sender: Sender) -> None:
        self._config = config
        self._router = router
        self._sender = sender

    async def complete(self, request: Request) -> Result:
        ref, given = object_at(request.params, "ref"), object_at(request.params, "argument")
        argument = {"name": given.get("name"), "value": given.get("value")}
        is_text = all(type(value) is str for value in argument.values())
        if ref.get("type") not in ("ref/prompt", "ref/resource") or not is_text:
            raise Refusal(
                "malformed", "A completion needs a `ref`, and an `argument` with a name and a value."
            )
        target = await self._find(request, ref)
        decision = target.decision
        data = data_folder_for(self._config.settings, request.caller, target) if decision.needs_data else ""
        other_arguments = object_at(object_at(request.params, "context"), "arguments")
        context = await workers.run_if_slow(
            request.caller, decision.checked_completion, argument, other_arguments, request.caller, data
        )
        server = await target.catalog.listing(request, SERVER)
        if context is None or not decision.allowed or "completions" not in server.capabilities:
            return {"resultType": "complete", "completion": {"values": []}}
        params = passed_on(request, frozenset())
        params["ref"] = {"type": ref["type"], "name" if target.item else "uri": target.name}
        params["argument"] = argument
        params.pop("context", None)
        if context:
            params["context"] = {"arguments": context}
        answer = await self._sender.send(request, target, params)
        return await answer.output.final_result(answer.result)

    async def _find(self, request: Request, ref: Json) -> Target:
        """A completion may name a prompt, a resource template or a single resource."""
        if ref["type"] == "ref/prompt":
            return await self._router.allowed_name(request, "prompts", ref.get("name"))
        uri = ref.get("uri")
        if type(uri) is str and "{" in uri:
            return await self._router.find_template(request, uri)
        return await self._router.allowed_uri(request, uri)
