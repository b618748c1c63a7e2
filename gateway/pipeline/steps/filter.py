"""The step that makes the client's reply of the backend's answer."""

from msgspec.structs import replace

from gateway.backends.transports.interface import bad_reply
from gateway.pipeline.result_filter import NotFinal
from gateway.pipeline.steps.step import LiveCall, Step
from gateway.protocol.messages import TASKS, Json, object_at
from gateway.workers.pool import workers
from gateway.workers.unparsed import outline_of, whole


class Filter(Step):
    """A backend answers with a result, with questions, or with a task. Each is redacted and bounded."""

    async def run(self, call: LiveCall) -> None:
        request, answer = call.request, call.answer
        result_type = answer.result.get("resultType", "complete")
        if result_type == "complete":
            try:
                call.reply = await answer.output.final_result(answer.result)
            except NotFinal:
                call.answer = replace(answer, result=await workers.run(request.caller, _typed, answer.result))
                await self.run(call)
        elif result_type == "input_required":
            call.reply = await self._questions(call)
        elif (
            result_type == "task"
            and request.method == "tools/call"
            and TASKS in object_at(request.channel.capabilities, "extensions")
        ):
            call.reply = await self._task(call)
        else:
            raise bad_reply("a resultType that was not agreed")

    async def _questions(self, call: LiveCall) -> Json:
        request, target, answer = call.request, call.target, call.answer
        asking = await answer.output.asking(answer.result)
        state = replace(
            call.state,
            backend=asking.backend_state,
            rounds=call.state.rounds + 1,
            spent=call.state.spent + answer.seconds,
            set_secrets=_set_secrets(call),
        )
        reply = asking.other_fields | {
            "requestState": await self.services.states.seal(request, target, state)
        }
        if asking.questions:
            reply["inputRequests"] = asking.questions
        return reply

    async def _task(self, call: LiveCall) -> Json:
        request, target, task = call.request, call.target, call.answer.result
        secrets = _set_secrets(call) | target.backend.secrets.unknown_elsewhere(call.answer.call)
        sealed_id = self.services.task_ids.seal(request, target, task.get("taskId"), secrets)
        return await call.answer.output.new_task(task) | {"taskId": sealed_id}


def _typed(result: Json) -> Json:
    """Returns an outline that shows the type of a result that is not final."""
    return {"resultType": "unreadable"} | outline_of(whole(result))


def _set_secrets(call: LiveCall) -> frozenset[str]:
    """Returns the secrets that the policy's `set` has sent, in this round and in earlier ones."""
    return call.state.set_secrets | call.secrets_set
