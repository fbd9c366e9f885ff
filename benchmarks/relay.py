"""The least that a proxy in Python can cost: aiohttp passing bytes on, unread.

python -m benchmarks.relay PORT UPSTREAM
"""

import sys
from collections.abc import AsyncIterator

import aiohttp
import uvloop
from aiohttp import web

SESSION = web.AppKey("session", aiohttp.ClientSession)


async def relay(request: web.Request) -> web.StreamResponse:
    async with request.app[SESSION].request(request.method, request.path, data=await request.read()) as answer:
        if answer.content_length is not None:
            return web.Response(body=await answer.read(), status=answer.status, content_type=answer.content_type)
        response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
        await response.prepare(request)
        async for chunk in answer.content.iter_any():
            await response.write(chunk)
        return response


def main(port: str, upstream: str) -> None:
    async def connect(app: web.Application) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(upstream) as app[SESSION]:
            yield

    app = web.Application(client_max_size=2**27)
    app.cleanup_ctx.append(connect)
    app.router.add_route("*", "/{path:.*}", relay)
    web.run_app(app, host="127.0.0.1", port=int(port), access_log=None, loop=uvloop.new_event_loop())


if __name__ == "__main__":
    main(*sys.argv[1:])
