"""The tasks extension: `tasks/get`, `tasks/update` and `tasks/cancel`."""

from gateway.pipeline.output import Output
from gateway.pipeline.params import passed_on
from gateway.pipeline.request import Request
from gateway.pipeline.sending import Sender
from gateway.pipeline.task_ids import TaskIds
from gateway.protocol.errors import Failure, RpcError
from gateway.protocol.messages import Json, encode, object_at, tool_error, without


class Tasks:
    """The handler of all three. Each is sent on under the decision of the tool that began the task."""

    def __init__(self, task_ids: TaskIds, sender: Sender) -> None:
        self._task_ids = task_ids
        self._sender = sender

    async def forward(self, request: Request) -> Json:
        sealed_id = request.params.get("taskId")
        target, own_id = await self._task_ids.open(request, sealed_id)
        params = passed_on(request, target.backend.settings.relay) | {"taskId": own_id}
        answer = await self._sender.send(request, target, params)
        return await task_status(answer.output, answer.result, str(sealed_id)) | {"resultType": "complete"}


async def task_status(output: Output, task: Json, sealed_id: str) -> Json:
    """A task's result, error and questions meet the same rules as a call's, and share one bound."""
    status = output.whole(without(task, "result", "error", "inputRequests"))
    if "taskId" in status:
        status["taskId"] = sealed_id
    if "inputRequests" in task:
        status["inputRequests"] = output.questions(task["inputRequests"])
    if error := object_at(task, "error"):
        code = error["code"] if type(error.get("code")) is int else 0
        failed = RpcError(code, str(error.get("message")), error.get("data"))
        status["error"] = output.error(failed, output.size_around(status, "error")).as_json()
    if result := object_at(task, "result"):
        try:
            status["result"] = await output.task_result(result, output.size_around(status, "result"))
        except Failure as failure:
            status["result"] = tool_error(failure.message)
    if (size := len(encode(without(status, "taskId")))) > output.limit:
        raise Failure(
            "output_size",
            f"The task's status has {size} bytes, and the bound is {output.limit}. The gateway's operator "
            "can raise `output_size`.",
        )
    return status
