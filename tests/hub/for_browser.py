"""`python -m hub.for_browser` runs a Hub for the browser tests until its input is closed.

With `--turns`, each line of its input is a user's role, a cell's code, and what to do with it.
"""

import json
import sys

from support.turns import ready

from hub import stories
from hub.accounts import CAN_ADD_USERS
from hub.deployment import running_hub


def announce(hub, servers):
    tokens = {role: server.token for role, server in servers.items()}
    facts = {"url": hub.url, "names": hub.names, "directory": str(hub.directory)}
    print(json.dumps(facts | {"tokens": tokens}), flush=True)


def serve_requests(unix_users):
    with running_hub(unix_users=unix_users) as hub:
        stories.record_use(hub, [hub.names[role] for role in ("owner", "remote")], 26, gaps=(9, 10))
        roles = ("owner", "asker", "remote")
        for role in roles:
            hub.spawn(role, **({"args": ["--GpuGuard.allow_park=True"]} if role == "asker" else {}))
        servers = {role: hub.server(role) for role in roles}
        servers["remote"].notebook("training.ipynb").start(stories.silent_training(3))
        announce(hub, servers)
        sys.stdin.read()


def serve_turns(unix_users):
    with running_hub(unix_users=unix_users, take_turns=True, pin_timeout=7200) as hub:
        servers = stories.three_users_of_whom_one_fits(hub)
        notebooks = {
            role: ready(servers[role], f"{stories.SECRET}-{role}.ipynb", "import torch")
            for role in ("owner", "bystander")
        }
        announce(hub, servers)
        for line in sys.stdin:
            role, code, how = json.loads(line)
            cell = getattr(notebooks[role], how)(*filter(None, [code]))
            if how == "start":
                notebooks[role].wait(cell, until=lambda cell: cell.messages)
            print("{}", flush=True)


if __name__ == "__main__":
    serve = serve_turns if "--turns" in sys.argv else serve_requests
    serve(CAN_ADD_USERS and "--one-account" not in sys.argv)
