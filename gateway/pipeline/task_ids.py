"""The id that a client holds for a task is the backend's own, sealed with its user and its tool.

It also carries the secrets that the task was begun with. The task may repeat them, and may be polled on a
replica that has never seen them, or after a restart.
"""

import msgspec

from gateway.backends.transports.interface import bad_reply
from gateway.base.sealing import Sealer
from gateway.catalog.routing import Router, Target
from gateway.pipeline.request import Request
from gateway.protocol.errors import Refusal, missing_capability
from gateway.protocol.messages import TASKS, encode, object_at

MAX_TASK_ID = 1024


class _Task(msgspec.Struct, array_like=True):
    """What a sealed id holds."""

    backend: str
    tool: str
    own_id: str
    secrets: frozenset[str] = frozenset()


class TaskIds:
    """Sealing keeps a user from reaching another's task, with no table of tasks to store."""

    def __init__(self, sealer: Sealer, router: Router) -> None:
        self._sealer = sealer
        self._router = router

    def seal(self, request: Request, target: Target, own_id: object, secrets: frozenset[str]) -> str:
        if not isinstance(own_id, str) or len(own_id) > MAX_TASK_ID or target.item is None:
            raise bad_reply("a task with no usable id")
        fields = (target.backend.name, target.item.public, own_id)
        # Version 0.1.0 reads only ids of three fields. It could not redact what a fourth holds.
        plain = encode((*fields, sorted(secrets)) if secrets else fields)
        return self._sealer.seal_text(plain, "task", request.caller.key_at_endpoint)

    async def open(self, request: Request, sealed: object) -> tuple[Target, str]:
        """The tool that began the task, which the caller must still be allowed, and the backend's own id."""
        if TASKS not in object_at(request.channel.capabilities, "extensions"):
            raise missing_capability({"extensions": {TASKS: {}}})
        if isinstance(sealed, str) and (
            plain := self._sealer.open_text(sealed, "task", request.caller.key_at_endpoint)
        ):
            task = msgspec.json.decode(plain, type=_Task)
            target = await self._router.allowed_again(request, task.tool)
            if target.backend.name == task.backend:
                if task.secrets:
                    target.backend.secrets.remember_set(request.caller, task.secrets)
                return target, task.own_id
        raise Refusal("unknown_task", "Unknown task. It may have expired, so make the call again.")
