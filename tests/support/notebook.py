"""A client of one kernel, over the websocket that a browser uses."""

import ast
import json
import re
import uuid
from dataclasses import dataclass, field

import websocket

from .waiting import eventually


@dataclass
class Cell:
    id: str
    status: str | None = None
    stdout: str = ""
    stderr: str = ""
    result: str | None = None
    error: str | None = None
    execution_count: int | None = None
    messages: list = field(default_factory=list)
    idle: bool = False


class Notebook:
    def __init__(self, server, kernel_id, session_id=None):
        self.server, self.kernel_id, self.session_id = server, kernel_id, session_id
        self._cells = {}
        self._socket = None

    def connect(self):
        self.close_tab()
        self._client = uuid.uuid4().hex
        url = f"ws{self.server.url[4:]}api/kernels/{self.kernel_id}/channels"
        self._socket = websocket.create_connection(
            f"{url}?session_id={self._client}",
            header=[f"Authorization: token {self.server.token}"],
            timeout=120,
            skip_utf8_validation=True,  # It is done in Python, and json.loads does it again.
        )

    def close_tab(self):
        if self._socket:
            self._socket.close()
            self._socket = None

    def send(self, message_type, content, **metadata):
        if self._socket is None:
            self.connect()
        cell = Cell(uuid.uuid4().hex)
        self._cells[cell.id] = cell
        header = {"msg_id": cell.id, "msg_type": message_type, "session": self._client}
        header |= {"username": "", "version": "5.3", "date": "2026-01-01T00:00:00Z"}
        message = {"header": header, "parent_header": {}, "metadata": metadata, "content": content}
        self._socket.send(json.dumps(message | {"channel": "shell"}))
        return cell

    def start(self, code, **metadata):
        """Send a cell without waiting for it."""
        content = {"code": code, "silent": False, "allow_stdin": False}
        return self.send("execute_request", content, **metadata)

    def wait(self, cell, until=lambda cell: cell.status and cell.idle):
        while not until(cell):
            self._receive(json.loads(self._socket.recv()))
        return cell

    def run(self, code, *, fails=False):
        cell = self.wait(self.start(code))
        # A kernel goes on aborting requests for a moment after it reports an error.
        while cell.status == "aborted":
            cell = self.wait(self.start(code))
        assert cell.status == ("error" if fails else "ok"), cell.error
        return cell

    def value(self, expression):
        """It is marked, because a child process may print at the same time."""
        printed = self.run(f"print('<value>' + repr({expression}) + '</value>')").stdout
        return ast.literal_eval(re.search("<value>(.*)</value>", printed, re.S)[1])

    def wait_for_agent(self):
        """The agent goes in between cells, so a long cell that came first would keep it out."""
        eventually(lambda: self.value("'_gpu_guard_agent' in __import__('sys').modules"))

    def interrupt(self):
        self.server.jupyter("POST", f"kernels/{self.kernel_id}/interrupt")

    def restart(self):
        self.server.jupyter("POST", f"kernels/{self.kernel_id}/restart")
        self.close_tab()

    def shut_down(self):
        self.close_tab()
        self.server.jupyter("DELETE", f"kernels/{self.kernel_id}")

    def rename(self, path):
        self.server.jupyter("PATCH", f"sessions/{self.session_id}", {"path": path, "name": path})

    def info(self):
        return self.server.get(f"kernels/{self.kernel_id}")

    def change(self, **changes):
        return self.server.request("PATCH", f"kernels/{self.kernel_id}", changes)

    def ask_for(self, gib, **body):
        """The response to a request that its next cell wait for that much."""
        body["needed_bytes"] = int(gib * 2**30)
        return self.server.request("POST", f"kernels/{self.kernel_id}/wait", body)

    def start_when_free(self, gib, code):
        response = self.ask_for(gib)
        assert response.ok, response.text
        return self.start(code)

    def stop_waiting(self):
        assert self.server.request("DELETE", f"kernels/{self.kernel_id}/wait").ok

    def _receive(self, message):
        cell = self._cells.get(message["parent_header"].get("msg_id"))
        if cell is None:
            return
        kind, content = message["header"]["msg_type"], message["content"]
        cell.messages.append(kind)
        if kind == "stream":
            setattr(cell, content["name"], getattr(cell, content["name"]) + content["text"])
        elif kind == "execute_result":
            cell.result = content["data"]["text/plain"]
        elif kind == "error":
            cell.error = f"{content['ename']}: {content['evalue']}"
        elif kind == "status":
            cell.idle = content["execution_state"] == "idle"
        elif kind.endswith("_reply"):
            cell.status, cell.execution_count = content["status"], content.get("execution_count")
