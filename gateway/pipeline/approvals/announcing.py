"""Tells a chat channel that a call waits for approval. The message has a link, and no arguments."""

import asyncio
import html
import logging

from prometheus_client import Counter

from gateway.base.backoff import back_off
from gateway.base.tasks import spawn
from gateway.pipeline.approvals.records import ApprovalRequest, name_of
from gateway.pipeline.approvals.wording import clock_time, made_visible, needed_groups
from gateway.pipeline.posting import NoAnswer, Poster
from gateway.policy.live_config import LiveConfig
from gateway.protocol.messages import encode

ATTEMPTS = 6
TIMEOUT_SECONDS = 10
MAX_NAME = 128

log = logging.getLogger(__name__)
ANNOUNCEMENTS = Counter(
    "mcp_gateway_approval_announcements_total",
    "Approval requests that were posted to the webhook in `approvals.notify`",
    ["result"],
)


class Announcer:
    """Posts in the background. A call neither waits for the webhook nor fails with it."""

    def __init__(self, config: LiveConfig, poster: Poster) -> None:
        self._config = config
        self._poster = poster
        self._sending: set[asyncio.Task[None]] = set()

    def announce(self, request: ApprovalRequest, link: str) -> None:
        if url := self._config.settings.approvals.notify:
            task = spawn(self._send(url, request.id, encode({"text": announcement(request, link)})))
            self._sending.add(task)
            task.add_done_callback(self._sending.discard)

    async def _send(self, url: str, request_id: str, body: bytes) -> None:
        problem = ""
        for failures in range(ATTEMPTS):
            await asyncio.sleep(back_off(failures))
            try:
                status, _ = await self._poster.post(url, body, {}, TIMEOUT_SECONDS)
            except NoAnswer as error:
                problem = str(error)
                continue
            if status < 300:
                ANNOUNCEMENTS.labels("ok").inc()
                return
            problem = f"it answered with HTTP {status}"
            if status < 500 and status != 429:
                break
        ANNOUNCEMENTS.labels("failed").inc()
        log.warning(
            "`approvals.notify` was not told of the request %s: %s. The request can still be decided; "
            "check the webhook's URL",
            request_id,
            problem,
        )

    def stop(self) -> None:
        for task in self._sending:
            task.cancel()


def announcement(request: ApprovalRequest, link: str) -> str:
    # A resource's URI is chosen by the caller, as an argument is, so it is left out too.
    what = "read a resource" if request.method == "resources/read" else f"call {_as_code(request.name)}"
    caller = request.caller
    return (
        f"{_as_code(name_of(caller))} of {_as_code(caller.tenant)} asks to {what} on "
        f"{_as_code(request.backend)}. It needs the approval of {needed_groups(request, _as_code)} "
        f"by {clock_time(request.expires)}: {link}"
    )


def _as_code(text: str) -> str:
    """A name from a token or a backend must not become a link, a mention or a line of its own."""
    one_line = " ".join(made_visible(text[:MAX_NAME]).replace("`", "'").split())
    return f"`{html.escape(one_line, quote=False)}`"
