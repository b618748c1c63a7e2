"""Rows that put a gateway with many users, tools, streams or replicas beside one with few."""

import itertools
import resource
from contextlib import closing

from benchmarks.backend import ERAS, tool_list
from benchmarks.client import Client, expect
from benchmarks.load import CONNECTIONS, compare, together
from benchmarks.report import SAME
from benchmarks.rig import Gateway, stdio_backend
from benchmarks.run import Run
from benchmarks.work import KIB, Work, small_call, texts

USERS = 10_000
STREAMS = min(10_000, resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 2 - 200)
"""The gateway gives clients half of its descriptors, and the calls beside the streams need some too."""
SHARED = stdio_backend("modern") | {"isolation": "shared"}


async def users(run: Run) -> None:
    rules = {
        "path": {"under": "/srv/data/{tenant}/{user}", "except": ["**/.git/**"]},
        "limit": {"maximum": 500},
    }
    note = "A shared stdio backend, with rules on a path and a number. The users are of 100 tenants."

    def as_each_user(gateway: Gateway, count: int) -> Work:
        names = [(f"user{number}", f"tenant{number % 100}") for number in range(count)]
        callers = itertools.cycle(
            [(gateway.token(user, tenant), f"/srv/data/{tenant}/{user}/plan.md") for user, tenant in names]
        )

        async def work(client: Client) -> None:
            client.token, path = next(callers)
            await small_call(client, path=path, limit=100)

        return work

    with run.row("10,000 users", note) as (rig, table):
        contenders = {}
        for line, count in {"one user": 1, "10,000 users": USERS}.items():
            gateway = await rig.gateway(SHARED, {"tools": {"echo": {"arguments": rules}}})
            contenders[line] = await gateway.contender("modern", as_each_user(gateway, count))
            await contenders[line].repeat(count)
        await compare(table, contenders, run.seconds)
        table.ratio("10,000 users", "one user", "at most", 1.25)


async def decision(run: Run) -> None:
    def each_tool(names: list[str]) -> Work:
        tools = itertools.cycle(names)
        return lambda client: small_call(client, next(tools))

    note = "The policy names each tool exactly, and the calls go round all of them."
    with run.row("A decision among named tools", note) as (rig, table):
        contenders = {}
        for count in (10, 5000):
            names = [tool["name"] for tool in tool_list(count)[-count:]]
            backend = stdio_backend("modern", "--extra-tools", str(count))
            gateway = await rig.gateway(backend, {"tools": dict.fromkeys(names, "allow")})
            contender = contenders[f"{count:,} tools"] = await gateway.contender("modern", each_tool(names))
            await contender.repeat(count)
        await compare(table, contenders, run.seconds)
        table.ratio("5,000 tools", "10 tools", "at most", SAME)


async def streams(run: Run) -> None:
    note = "Of 200 users. Memory is the growth of the resident set; a legacy stream's includes its session."
    for era in ERAS:
        with run.row(f"{STREAMS:,} open {era} streams", note) as (rig, table):
            idle, busy = await rig.gateway(SHARED), await rig.gateway(SHARED)
            contenders = {
                "no streams": await idle.contender(era),
                "with streams": await busy.contender(era),
            }
            for contender in contenders.values():
                await contender.repeat(1000)
            tokens = [busy.token(f"user{number}", f"tenant{number % 10}") for number in range(200)]
            listeners = [Client(busy.port, era, tokens[number % 200]) for number in range(STREAMS)]
            try:
                before = busy.memory
                await together(_listen(listeners[first::CONNECTIONS]) for first in range(CONNECTIONS))
                await compare(table, contenders, run.seconds)
                each = (busy.memory - before) / STREAMS / KIB
                expect(sum(listener.is_waiting for listener in listeners), STREAMS)
            finally:
                for listener in listeners:
                    listener.close()
            table.goal("KiB for each stream", each, "at most", 40)
            table.ratio("with streams", "no streams", "at most", SAME)


async def _listen(listeners: list[Client]) -> None:
    for listener in listeners:
        await listener.greet()
        await listener.listen()


async def redis(run: Run) -> None:
    note = "A forwarded call's CPU is that of both replicas, which share one core."
    for era in ERAS:
        with run.row(f"Redis, {era} client, {era} stdio backend", note) as (rig, table):
            backend = stdio_backend(era)
            port, server = await rig.redis()
            shared = rig.replica_settings(port)
            alone = await rig.gateway(backend)
            owner, other = await rig.gateway(backend, **shared), await rig.gateway(backend, **shared)
            # The child starts where it is first needed, and both replicas must reach that one.
            first, second = [await _child_of(await replica.client(era)) for replica in (owner, other)]
            expect(second, first)
            contenders = {
                "no Redis": await alone.contender(era),
                "with Redis": await owner.contender(era),
                "forwarded": await other.contender(era),
            }
            contenders["forwarded"].processes.append(owner.process)
            for line in ("with Redis", "forwarded"):
                contenders[line].beside["Redis's CPU µs/call"] = server
            await compare(table, contenders, run.seconds)
            table.ratio("with Redis", "no Redis", "at most", 1.3)


async def _child_of(client: Client) -> list[str]:
    with closing(client):
        return texts(await client.call("echo", tag="child", pid=True))
