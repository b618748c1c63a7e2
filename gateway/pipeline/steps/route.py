"""The first two steps: where a call goes, and whether its caller may make it."""

from gateway.pipeline.params import data_folder_for
from gateway.pipeline.steps.step import LiveCall, ProposedCall, Step
from gateway.pipeline.wrapped_calls import check_wrapped_call
from gateway.protocol.errors import Failure
from gateway.protocol.messages import APPS, object_at


class Route(Step):
    """Finds the target. A name that the caller may not even see is refused here, as unknown."""

    async def run(self, call: LiveCall) -> None:
        request, router = call.request, self.services.router
        if request.method == "tools/call":
            capabilities = request.channel.capabilities
            shows_pages = "extensions" in capabilities and APPS in object_at(capabilities, "extensions")
            target = await router.find_name(
                request, "tools", request.params.get("name"), shows_pages=shows_pages
            )
        elif request.method == "prompts/get":
            target = await router.find_name(request, "prompts", request.params.get("name"))
        else:
            target = await router.find_uri(request, request.params.get("uri"))
        call.target, item = target, target.item
        if request.wrapper:
            check_wrapped_call(request.wrapper, target)
        call.proposed = ProposedCall(request.caller, target.decision, {})
        if item:
            call.proposed.definition, call.proposed.input_schema = item.listed, item.input
            call.proposed.enforces_schema = target.backend.settings.schema_check
        if target.decision.needs_data:
            call.proposed.data_folder = data_folder_for(self.services.config.settings, request.caller, target)


class Authorize(Step):
    """Refuses what the decision does not allow. A live caller is challenged for the scopes they lack."""

    @staticmethod
    def decide(call: ProposedCall) -> None:
        if not call.decision.allowed:
            raise Failure("policy", call.decision.why, detail=call.decision.rule)

    def run(self, call: LiveCall) -> None:
        try:
            self.decide(call.proposed)
        except Failure:
            raise self.services.router.challenge(call.request.caller, call.target.decision) from None
