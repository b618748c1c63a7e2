"""The tasks extension: `tasks/get`, `tasks/update` and `tasks/cancel`."""

from gateway.pipeline.params import passed_on
from gateway.pipeline.request import Request
from gateway.pipeline.sending import Sender
from gateway.pipeline.task_ids import TaskIds
from gateway.protocol.messages import Json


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
        return await answer.output.task_status(answer.result, str(sealed_id)) | {"resultType": "complete"}
