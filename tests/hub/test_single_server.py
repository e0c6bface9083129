"""A server that is on no Hub."""

import re

import requests
from prometheus_client.parser import text_string_to_metric_families
from support.waiting import eventually

from hub import stories
from hub.deployment import REPOSITORY


def test_it_adds_its_figures_to_jupyters_metrics_and_has_no_requests(server, simulator):
    def scrape():
        headers = {"Authorization": f"token {server.token}"}
        families = text_string_to_metric_families(requests.get(url, headers=headers).text)
        return {f.name: f.samples for f in families if f.name.startswith("gpu_guard")}

    url = f"{server.url}metrics"
    assert scrape() == {}
    assert simulator.nvml_calls == 0
    notebook = server.notebook("a.ipynb")
    stories.fill_cache(notebook)
    server.holder("a.ipynb", state="idle")

    docs = (REPOSITORY / "docs" / "hub-usage.md").read_text()
    assert scrape().keys() == set(re.findall(r"^\| `(gpu_guard_(?!hub)\w+)`", docs, re.M))
    [held] = scrape()["gpu_guard_held_bytes"]
    assert held.labels == {"gpu": simulator.uuids[0], "kind": "kernel", "state": "idle"}
    assert held.value == stories.HELD

    notebook.shut_down()
    eventually(lambda: not server.holders())
    assert scrape()["gpu_guard_held_bytes"] == []
    assert server.get("requests") == {"incoming": [], "outgoing": []}
    assert stories.answer(server, {"id": "ab"}, "keep").status_code == 404
    assert stories.answer(server, {"id": "ab"}, "drop").status_code == 400
