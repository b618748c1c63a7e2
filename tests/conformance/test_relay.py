import aiohttp
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.conformance.relay import Relay


def upstream(name):
    async def answer(request):
        return web.Response(text=f"{name} {request.headers['Authorization']} {await request.text()}")

    return RawTestServer(answer)


async def test_one_clients_requests_alternate_between_upstreams_and_carry_the_token():
    async with upstream("a") as a, upstream("b") as b, Relay() as relay, aiohttp.ClientSession() as http:
        relay.send_to(str(a.make_url("/mcp")), str(b.make_url("/mcp")), token="t")
        answers = [await (await http.post(relay.url, data=body)).text() for body in "123"]
    assert answers == ["a Bearer t 1", "b Bearer t 2", "a Bearer t 3"]
