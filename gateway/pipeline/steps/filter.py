"""The step that makes the client's reply of the backend's answer."""

from msgspec.structs import replace

from gateway.backends.call import ABANDON
from gateway.backends.transports.interface import bad_reply
from gateway.backends.transports.large_replies import UNPARSED, parse_result
from gateway.pipeline.request import BackendCall
from gateway.pipeline.result_filter import NotFinal
from gateway.pipeline.steps.step import LiveCall, Step
from gateway.protocol.messages import TASKS, Json, object_at, without
from gateway.protocol.questions import ENDED


class Filter(Step):
    """A backend answers with a result, with questions, or with a task. Each is redacted and bounded."""

    async def run(self, call: LiveCall) -> None:
        request, answer = call.request, call.answer
        result_type = answer.result.get("resultType", "complete")
        if result_type == "complete":
            try:
                call.reply = await answer.output.final_result(answer.result, self.services.workers)
            except NotFinal:
                unparsed = answer.result[UNPARSED]
                call.answer = replace(answer, result=parse_result(unparsed.json, unparsed.request_id))
                await self.run(call)
        elif result_type == "input_required":
            call.reply = await self._questions(call)
        elif (
            result_type == "task"
            and request.method == "tools/call"
            and TASKS in object_at(request.channel.capabilities, "extensions")
        ):
            call.reply = self._task(call)
        else:
            raise bad_reply("a resultType that was not agreed")

    async def _questions(self, call: LiveCall) -> Json:
        request, target, answer = call.request, call.target, call.answer
        result = answer.result
        backend_state = result.pop("requestState", None)
        if (
            not isinstance(backend_state, str | None)
            or len(backend_state or "") > request.limits.request_size // 2
        ):
            raise bad_reply("a requestState that is no text, or too long for a client to send back")
        if backend_state:
            abandon = answer.call.then(ABANDON, {"requestState": backend_state})
            request.control.cleanup_call = BackendCall(target.backend, abandon)
        questions = answer.output.questions(result.pop("inputRequests", None) or {})
        only_urls = questions and all(each["params"].get("mode") == "url" for each in questions.values())
        if ENDED in result and not only_urls:
            raise bad_reply("a URL elicitation with something other than URLs in it")
        state = replace(
            call.state,
            backend=backend_state,
            rounds=call.state.rounds + 1,
            spent=call.state.spent + answer.seconds,
            set_secrets=_set_secrets(call),
        )
        reply = answer.output.whole(result) | {
            "requestState": await self.services.states.seal(request, target, state)
        }
        if questions:
            reply["inputRequests"] = questions
        return reply

    def _task(self, call: LiveCall) -> Json:
        request, target, task = call.request, call.target, call.answer.result
        secrets = _set_secrets(call) | target.backend.secrets.unknown_elsewhere(call.answer.call)
        sealed_id = self.services.task_ids.seal(request, target, task.get("taskId"), secrets)
        # The task's outcome is read with tasks/get, which applies the tool's bounds to it.
        status = call.answer.output.whole(without(task, "result", "error", "inputRequests"))
        return status | {"taskId": sealed_id}


def _set_secrets(call: LiveCall) -> frozenset[str]:
    """Returns the secrets that the policy's `set` has sent, in this round and in earlier ones."""
    return call.state.set_secrets | call.secrets_set
