"""Another tenant, who makes small calls all the time. It has a process of its own, so only we delay it.

Its first line of input is a port and a token. It answers each further line with the milliseconds of its
slowest call since the line before.
"""

import asyncio
import sys
import time

import uvloop

from benchmarks.client import Client
from benchmarks.work import small_call

PAUSE = 0.004
"""Seconds between calls. A wait may be underestimated by as much."""


async def main() -> None:
    lines = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    port, token = (await lines.readline()).decode().split()
    client = Client(int(port), "modern", token)
    while True:
        asked, slowest = asyncio.create_task(lines.readline()), 0.0
        while True:
            began = time.perf_counter()
            await small_call(client, "quiet_echo")
            slowest = max(slowest, time.perf_counter() - began)
            await asyncio.wait([asked], timeout=PAUSE)
            if asked.done():
                break
        if not asked.result():
            return
        print(slowest * 1000, flush=True)


if __name__ == "__main__":
    uvloop.run(main())
