"""Parked tensors come back while NVML does not answer, since their resume can try again."""

from support.parking import parked
from support.waiting import eventually

from jupyter_gpu_guard.units import GIB


def test_a_cell_or_a_click_resumes_tensors_while_nvml_hangs(start_server, simulator):
    server = start_server(simulator)
    (first, _), (second, holder) = parked(server, "A.ipynb", 6), parked(server, "B.ipynb", 1)
    simulator.occupy(6 * GIB)
    simulator.fail("hang")
    eventually(lambda: server.state()["status"] == "stale")

    assert "resume" in server.holder("B.ipynb")["actions"]
    server.do(holder, "resume")
    assert second.value("str(model.device)") == "cuda:0"

    cell = first.start("model.item(), str(model.device)")
    eventually(lambda: "no room for its tensors" in str(first.info()["waiting"]))
    simulator.vacate()
    assert first.wait(cell).result == "(7, 'cuda:0')"
    assert server.state()["status"] == "stale"
