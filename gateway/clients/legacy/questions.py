"""For a legacy client, an `input_required` result becomes requests on the call's stream, then a retry."""

import asyncio
import time

from msgspec.structs import replace

from gateway.clients.legacy.channel import LegacyChannel
from gateway.pipeline.encoded_result import EncodedResult
from gateway.pipeline.request import Handler, Request, Result
from gateway.protocol.errors import (
    INTERNAL_ERROR,
    MISSING_CAPABILITY,
    URL_ELICITATION_REQUIRED,
    Failure,
    RpcError,
)
from gateway.protocol.legacy import legacy_question
from gateway.protocol.messages import Json, object_at
from gateway.protocol.questions import DECLINED, ENDED, without_internal_keys

POLL_SECONDS = 0.25
"""Before the retry of a round that had no questions."""


async def call_in_rounds(handler: Handler, channel: LegacyChannel, request: Request) -> Result:
    """Does for the client what a stateless one does itself. The pipeline bounds the number of rounds."""
    params = request.params
    params.pop("requestState", None)
    params.pop("inputResponses", None)
    while True:
        try:
            result = await handler(request)
        except RpcError as error:
            if error.code == MISSING_CAPABILITY:  # These revisions have no such error.
                raise Failure(error.reason, error.message) from None
            raise
        if isinstance(result, EncodedResult) or result.get("resultType") != "input_required":
            return result
        questions = result.get("inputRequests", {})
        if ENDED in result:
            pages = [legacy_question(question, channel.version) for question in questions.values()]
            raise RpcError(URL_ELICITATION_REQUIRED, str(result[ENDED]), {"elicitations": pages})
        next_params = params | {"requestState": result["requestState"]}
        began = time.monotonic()
        try:
            if questions:
                responses = await channel.ask(questions, request.limits.input_timeout)
                next_params["inputResponses"] = {key: _answer(each) for key, each in responses.items()}
            else:
                await asyncio.sleep(POLL_SECONDS)
        finally:
            request.audit.waited_ms += (time.monotonic() - began) * 1000
        request = replace(request, params=next_params)


def _answer(response: Json) -> Json:
    if isinstance(response.get("result"), dict):
        return without_internal_keys(response["result"])
    error = object_at(response, "error")
    code = error["code"] if type(error.get("code")) is int else INTERNAL_ERROR
    return {
        DECLINED: error | {"code": code, "message": str(error.get("message", "The client did not answer."))}
    }
