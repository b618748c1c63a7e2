"""What a client does once, and how it knows that the reply is its own and whole."""

import itertools
import os
from collections.abc import Awaitable, Callable

from benchmarks.backend import Json, checksum, document, encoded_document
from benchmarks.client import Client, expect

Work = Callable[[Client], Awaitable[None]]

KIB, MIB = 2**10, 2**20
MAXIMAL = 4 * MIB - 4 * KIB
"""The default limit on requests and on results, less room for the message around the payload."""

_tags = map(f"call {os.getpid()}-{{}}".format, itertools.count())


def new_tag() -> str:
    return next(_tags)


def size_name(size: int) -> str:
    return f"{size // KIB} KiB" if size < MIB else f"{size / MIB:.0f} MiB"


def texts(result: Json) -> list[str]:
    return [block.get("text") for block in result.get("content", ())]


async def small_call(client: Client, tool: str = "echo", **arguments: object) -> None:
    tag = new_tag()
    expect(texts(await client.call(tool, tag=tag, **arguments)), [tag])


def large_result(shape: str, size: int, wanted: object = None) -> Work:
    wanted = wanted or document(shape, size)

    async def work(client: Client) -> None:
        tag = new_tag()
        result = await client.call("fetch", tag=tag, shape=shape, size=size)
        if shape == "text":
            expect(texts(result), [tag, wanted])
        else:
            expect((texts(result), result.get("structuredContent")), ([tag], {"records": wanted}))

    return work


def large_argument(shape: str, size: int, tool: str = "store") -> Work:
    arguments, wanted = {shape: encoded_document(shape, size)}, str(checksum(document(shape, size)))

    async def work(client: Client) -> None:
        tag = new_tag()
        expect(texts(await client.call(tool, tag=tag, **arguments)), [tag, wanted])

    return work


LARGE: dict[str, Callable[[str, int], Work]] = {"result": large_result, "argument": large_argument}
