import asyncio

import pytest

from benchmarks.backend import Http, Server, decode, encode
from benchmarks.client import Client
from benchmarks.load import ROUNDS, Contender, compare
from benchmarks.report import CPU, summary
from benchmarks.rig import stdio_backend
from benchmarks.run import Run
from benchmarks.work import KIB, large_argument, large_result, small_call

LIES = {
    "another id": (small_call, lambda reply: reply.update(id=reply["id"] + 1)),
    "another call's text": (small_call, lambda reply: reply["result"]["content"][0].update(text="call 0")),
    "a tool's error": (small_call, lambda reply: reply["result"].update(isError=True)),
    "no result": (small_call, lambda reply: reply.pop("result")),
    "cut text": (
        large_result("text", KIB),
        lambda reply: reply["result"]["content"][1].update(text="## Order"),
    ),
    "a lost record": (
        large_result("records", KIB),
        lambda reply: reply["result"]["structuredContent"]["records"].pop(),
    ),
    "a changed argument": (
        large_argument("text", KIB),
        lambda reply: reply["result"]["content"][1].update(text="0"),
    ),
}


class Liar(Server):
    """Spoils one reply, after several good ones."""

    def __init__(self, spoil):
        super().__init__("modern", 0)
        self.spoil, self.replies = spoil, 0

    def answer(self, body):
        reply = decode(super().answer(body))
        self.replies += 1
        if self.replies == ROUNDS:
            self.spoil(reply)
        return encode(reply)


@pytest.mark.parametrize("lie", LIES)
async def test_one_wrong_reply_fails_the_row(lie):
    work, spoil = LIES[lie]
    liar, run = Liar(spoil), Run(0.01)
    async with await asyncio.get_running_loop().create_server(lambda: Http(liar), "127.0.0.1", 0) as server:
        client = Client(server.sockets[0].getsockname()[1], "modern", "token")
        with run.row(lie) as (_, table):
            await compare(table, {"liar": Contender([client], [], work)}, run.seconds)
    assert liar.replies == ROUNDS
    assert run.tables[0].failure.startswith("liar: ")
    assert not run.tables[0].figures
    assert "**failed**" in summary(run.tables)


async def test_the_gateway_is_measured_in_both_eras():
    run = Run(0.05)
    with run.row("small call") as (rig, table):
        gateway = await rig.gateway(stdio_backend("modern"))
        contenders = {era: await gateway.contender(era, connections=2) for era in ("modern", "legacy")}
        await compare(table, contenders, run.seconds)
    assert run.tables[0].failure == ""
    assert [len(table.figures[era][CPU]) for era in contenders] == [ROUNDS, ROUNDS]
    assert gateway.process.poll() is not None
