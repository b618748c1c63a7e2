"""A large reply is written in slices, and arrives whole and in order."""

import asyncio
import json

import pytest

from gateway.protocol.large_json import LargeJson, encode_in_pieces
from gateway.protocol.messages import encode, notification, response
from gateway.web import gradual
from gateway.web.reply import Reply

TEXT = "é\u2028a\x85😀\u2029" * 50


class Connection:
    """Notes what is written. It is congested after each write, until it is drained."""

    is_congested = False

    def __init__(self):
        self.written, self.declared_size, self.has_ended = [], None, False

    def begin_answer(self, status, headers, size):
        self.declared_size = size

    def begin_stream(self, headers):
        pass

    def stream(self, data):
        assert data and not self.has_ended
        self.written.append(bytes(data))
        self.is_congested = True

    def end_stream(self):
        self.has_ended = True

    async def drain(self):
        await asyncio.sleep(0)
        self.is_congested = False

    def is_closing(self):
        return False

    def unsent_size(self):
        return 0


@pytest.fixture(params=range(8, 12))
def slice_size(request, monkeypatch):
    monkeypatch.setattr(gradual, "BODY_SLICE", request.param)
    monkeypatch.setattr(gradual, "EVENT_SLICE", request.param)
    monkeypatch.setattr(gradual, "LONG_TRANSFER", request.param)
    return request.param


def test_large_values_are_put_in_their_places_without_a_copy():
    text = bytearray(b'"large"')
    message = {"a": LargeJson(text), "b": ["\0", LargeJson(b"[1,", b"2]")]}
    pieces = encode_in_pieces(message)
    assert any(piece is text for piece in pieces)
    assert b"".join(pieces) == encode(message) == b'{"a":"large","b":["\\u0000",[1,2]]}'


async def test_a_json_reply_has_the_size_that_it_declares(slice_size):
    connection = Connection()
    await Reply(connection, b"application/json", 15).finish(200, response(1, LargeJson(encode(TEXT))))
    body = b"".join(connection.written)
    assert json.loads(body) == response(1, TEXT)
    assert len(body) == connection.declared_size
    assert max(map(len, connection.written)) <= slice_size


async def test_events_keep_their_order_and_stay_on_one_line(slice_size):
    connection = Connection()
    reply = Reply(connection, b"*/*", 15)
    assert reply.notify(notification("large", {"text": LargeJson(encode(TEXT))}))
    assert reply.notify(notification("small", {}))
    await reply.finish(200, response(1, LargeJson(encode(TEXT))))
    lines = b"".join(connection.written).decode().splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert events == [notification("large", {"text": TEXT}), notification("small", {}), response(1, TEXT)]
    assert connection.has_ended


@pytest.mark.parametrize("size", [100_000, 3 * 2**20])
async def test_a_reply_ends_before_the_clients_next_request_can_be_read(size):
    connection, had_ended = Connection(), []
    loop = asyncio.get_running_loop()
    connection.stream = lambda data: loop.call_soon(lambda: had_ended.append(connection.has_ended))
    writer = gradual.GradualWriter(connection)
    writer.add([bytes(size)])
    await writer.end()
    assert had_ended[-1]
    assert not any(had_ended[:-1])
