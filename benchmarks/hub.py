"""The Hub's service under a real JupyterHub, on loopback.

Under load, each server has a user and a token of its own, and shares a node of eight GPUs with
seven others. Every report changes its user's holdings, a tenth of the servers wait in line behind
a busy neighbour, Prometheus scrapes, and an admin watches a page with a year of history behind it.
"""

import asyncio
import json
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime, timezone
from functools import partial
from itertools import count

from hub.accounts import CAN_ADD_USERS
from hub.deployment import Hub, running_hub
from hub.reports import gpu, holding, report
from support.cells import hold
from support.turns import ready
from tornado.httpclient import AsyncHTTPClient, HTTPRequest
from tornado.websocket import websocket_connect

from hub import stories
from jupyter_gpu_guard.concurrency import is_set_within
from jupyter_gpu_guard.hub.messages import REPEAT_SECONDS
from jupyter_gpu_guard.units import GIB

from .rig import Row, cpu_seconds, seconds_for

SERVERS = 1000
LOAD_SECONDS = 60
REPORT_SECONDS = 10
SCRAPE_SECONDS = 15
PAGE_SECONDS = 5
NODE_SIZE = 8
WAITING = 100
#: Each need is replaced by a new one this often, which calls on all the node's servers again.
NEED_SECONDS = 30
TURNS = 10


def gpus_of(number: int) -> list[dict[str, object]]:
    node = number // NODE_SIZE
    return [gpu(f"GPU-{node:028}-{index:07}", 8, 12, index) for index in range(NODE_SIZE)]


def report_of(number: int, turn: int) -> dict[str, object]:
    gpus = gpus_of(number)
    uuid = gpus[number % NODE_SIZE]["uuid"]
    holdings = [holding(uuid, 4, "busy", pids=[number]), holding(uuid, 1 + turn % 3)]
    return report(
        gpus, holdings, node=f"node-{number // NODE_SIZE}", interval_seconds=REPORT_SECONDS
    )


class Server:
    """It speaks as a real one does: it answers each call, and repeats itself while concerned."""

    def __init__(self, number: int, latencies: list[float]) -> None:
        self._number, self._latencies = number, latencies
        self._phase = random.Random(number).random()
        self._since = datetime.now(timezone.utc).isoformat()
        self.told = {"call": 0, "wanted": [], "verdicts": []}
        self._called, self._answered = asyncio.Event(), asyncio.Event()

    async def run(self, url: str, headers: dict[str, str]) -> None:
        await asyncio.sleep(self._phase * REPORT_SECONDS)
        first = json.dumps(report_of(self._number, 0))
        await AsyncHTTPClient().fetch(
            f"{url}api/v1/report", headers=headers, method="POST", body=first
        )
        request = HTTPRequest(f"ws{url[4:]}api/v1/line", headers=headers)
        with closing(await websocket_connect(request, ping_interval=45)) as self._socket:
            await asyncio.gather(self._listen(), self._report(), self._stand())

    async def _listen(self) -> None:
        while True:
            message = json.loads(await self._socket.read_message())
            if message["news"]:
                self._answered.set()
                continue
            if any(self.told[key] != message["directions"][key] for key in ("call", "wanted")):
                self._called.set()
            self.told = message["directions"]

    async def _report(self) -> None:
        """Each is timed from when it was due, so that a backlog counts."""
        start = time.monotonic()
        for turn in count(1):
            await asyncio.sleep((due := start + turn * REPORT_SECONDS) - time.monotonic())
            self._answered.clear()
            await self._socket.write_message(json.dumps({"report": report_of(self._number, turn)}))
            await self._answered.wait()
            self._latencies.append(time.monotonic() - due)

    async def _stand(self) -> None:
        number = self._number
        own, neighbours = (gpus_of(number)[(number + by) % NODE_SIZE]["uuid"] for by in (0, 1))
        waits = number % NODE_SIZE == 0 and number < WAITING * NODE_SIZE
        kernel = {"holder": "kernel", "gpu": own, "bytes": 4 * GIB, "state": "busy"}
        claim = {"kind": "cell", "status": "short", "since": self._since}
        while True:
            self._called.clear()
            need = str(int(time.monotonic() / NEED_SECONDS + self._phase))
            standing = {
                "report": report_of(number, 0),
                "call": self.told["call"],
                "takes_part": True,
                "claims": [claim | {"id": need, "sizes": {neighbours: 7 * GIB}}] * waits,
                "occupants": [kernel] * (own in self.told["wanted"]),
            }
            await self._socket.write_message(json.dumps({"standing": standing}))
            is_concerned = waits or standing["occupants"]
            await is_set_within(self._called, REPEAT_SECONDS if is_concerned else None)


async def under_load(hub: Hub, users: list[str]) -> list[Row]:
    url = f"http://127.0.0.1:{hub.ports['service']}/prefix/services/gpu-guard/"
    latencies, client = defaultdict(list), AsyncHTTPClient(force_instance=True)

    async def watch(who: str, path: str, interval: int) -> None:
        while True:
            began = time.monotonic()
            await client.fetch(url + path, headers=hub.auth(who))
            latencies[path].append(time.monotonic() - began)
            await asyncio.sleep(began + interval - time.monotonic())

    servers = [Server(number, latencies["report"]) for number in range(len(users))]
    load = asyncio.gather(
        watch("prometheus", "metrics", SCRAPE_SECONDS),
        watch("admin", "admin", PAGE_SECONDS),
        *(one.run(url, hub.auth(user)) for one, user in zip(servers, users, strict=True)),
    )
    await asyncio.sleep(3 * REPORT_SECONDS)  # Each token is checked at first.

    service = [hub.service_process()]
    checks, cpu, start = hub.token_checks(), cpu_seconds(service), time.monotonic()
    latencies["report"].clear()
    await asyncio.sleep(LOAD_SECONDS)
    share = (cpu_seconds(service) - cpu) / (time.monotonic() - start)
    checks, reports = hub.token_checks() - checks, [1000 * s for s in latencies["report"]]

    assert len(await asyncio.to_thread(hub.table, "waiting")) == WAITING
    assert statistics.mode(v["outlook"] for s in servers for v in s.told["verdicts"]) == "behind"
    year = partial(hub.service, "admin", "GET", "admin?days=365")
    pages = [await asyncio.to_thread(seconds_for, year) for _ in range(10)]
    assert not load.done()
    load.cancel()
    with suppress(asyncio.CancelledError):
        await load

    p50, p99 = statistics.median(reports), statistics.quantiles(reports, n=100)[-1]
    measure = f"CPU of the Hub service, {SERVERS:,} servers of which {WAITING} wait"
    charted = f"**{pages[0]:.2f} s** (then {statistics.median(pages):.2f})"
    return [
        Row(measure, f"**{share:.0%}** of a core", "30%", share <= 0.3),
        Row("... p99 of a report", f"**{p99:.0f} ms** (median {p50:.1f})", "100 ms", p99 < 100),
        Row(f"... calls to the Hub in {len(reports):,} reports", f"**{checks}**"),
        Row("... the admin's page", f"**{statistics.median(latencies['admin']):.2f} s**"),
        Row("... with a whole year charted", charted, "1 s", max(pages) < 1),
    ]


def measure() -> Iterator[Row]:
    users = [f"user-{number}" for number in range(SERVERS)]
    with running_hub(users=users, take_turns=True) as hub:
        for who in ("admin", *users):
            hub.auth(who)
        stories.record_use(hub, users, 365)
        yield from asyncio.run(under_load(hub, users))


def measure_turns() -> Iterator[Row]:
    """Real servers, which report every ten minutes. The park has ended by the time that counts."""
    with running_hub(unix_users=CAN_ADD_USERS, take_turns=True) as hub:
        servers = stories.three_users_of_whom_one_fits(hub)
        notebooks = [ready(server, "A.ipynb", hold(1)) for server in servers.values()]
        seconds = []
        for turn in range(TURNS):
            time.sleep(4)
            began, holder = datetime.now(timezone.utc), [*servers.values()][(turn - 1) % 3]
            notebooks[turn % 3].run("pass")
            park = [entry for entry in holder.journal() if entry["action"] == "park"][-1]
            seconds.append((datetime.fromisoformat(park["at"]) - began).total_seconds())
    assert min(seconds) > 0
    result = f"**{statistics.median(seconds):.2f} s** (worst {max(seconds):.2f})"
    yield Row("From a cell to another user's kernel parked", result, "2 s", max(seconds) <= 2)
