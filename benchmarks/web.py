"""Hosts on loopback that answer after 100 ms: `python -m benchmarks.web PORT`. Linux only."""

import asyncio
import sys

from aiohttp import web

from benchmarks.data import web_jpeg

HOSTS = [f"127.0.0.{number}" for number in range(1, 65)]
DELAY, SLOW = 0.1, 2
MAX_BYTES = 1_000_000
_OF_A_HUNDRED = {"gone": 4, "dead": 2, "slow": 1, "moved": 5, "large": 1, "barred": 2}
_KINDS = [kind for kind, count in _OF_A_HUNDRED.items() for _ in range(count)]


def kind_of(number: int) -> str:
    place = number * 37 % 100
    return _KINDS[place] if place < len(_KINDS) else "plain"


def address(number: int, port: int) -> str:
    """Nothing listens on port 1."""
    kind = kind_of(number)
    return (
        f"http://{HOSTS[number % len(HOSTS)]}:{1 if kind == 'dead' else port}/{kind}/{number}.jpg"
    )


async def _answer(request: web.Request) -> web.Response:
    kind, number = request.match_info["kind"], int(request.match_info["number"])
    await asyncio.sleep(SLOW if kind == "slow" else DELAY)
    if kind == "gone":
        raise web.HTTPNotFound
    if kind == "moved":
        raise web.HTTPFound(f"/plain/{number}.jpg")
    headers = {"X-Robots-Tag": "noai"} if kind == "barred" else {}
    body = web_jpeg(number) + bytes(MAX_BYTES * (kind == "large"))
    return web.Response(body=body, headers=headers, content_type="image/jpeg")


if __name__ == "__main__":
    for seed in range(251):
        web_jpeg(seed)
    app = web.Application()
    app.router.add_get("/{kind}/{number}.jpg", _answer)
    options = {"access_log": None, "backlog": 1024, "print": lambda _: print("ready", flush=True)}
    web.run_app(app, host=HOSTS, port=int(sys.argv[1]), **options)
