import contextlib
import cProfile
import json
import pstats
import re

import pytest
import requests
import schemathesis
import websocket
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from support.cells import hold
from support.client import API
from support.server import Server
from support.waiting import eventually

from jupyter_gpu_guard.model import BadRequestError
from jupyter_gpu_guard.server.api import openapi
from jupyter_gpu_guard.server.api.bodies import (
    ActionOptions,
    CellOutput,
    KernelChange,
    WaitRequest,
    read_body,
)
from jupyter_gpu_guard.simulator import Simulator
from jupyter_gpu_guard.units import GIB

CONTRACT = json.loads(openapi.DOCUMENT_PATH.read_text())
OPERATIONS = [
    (method.upper(), re.sub(r"{\w+}", "release", path[1:]))
    for path, item in CONTRACT["paths"].items()
    for method in item
]
schema = schemathesis.openapi.from_path(openapi.DOCUMENT_PATH)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """A server with one of each kind of answer to give. Its tests must change nothing."""
    home = tmp_path_factory.mktemp("api")
    simulator = Simulator(home / "simulator", gpu_bytes=[11 * GIB, 11 * GIB])
    simulator.lose_gpu(1)
    with Server(home, simulator, "--ServerApp.base_url=/a/b/") as server:
        server.notebook("A.ipynb").run(hold(2, cache=8))
        holder = server.holder("A.ipynb", state="idle")
        notebook = server.notebook("B.ipynb")
        notebook.run(hold(5), fails=True)
        yield server, holder, notebook


def test_the_contract_is_that_of_the_routes_and_their_types():
    assert openapi.document() == CONTRACT, "Run scripts/write-openapi."


@pytest.mark.parametrize(
    "operation", [each.ok() for each in schema.get_all_operations()], ids=lambda each: each.label
)
@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(data=st.data(), mode=st.sampled_from(schemathesis.GenerationMode))
def test_no_input_gives_an_error_or_an_answer_outside_the_contract(machine, operation, data, mode):
    server, _, notebook = machine
    if not (operation.body or operation.path_parameters):
        mode = schemathesis.GenerationMode.POSITIVE  # There is nothing to get wrong.
    case = data.draw(operation.as_strategy(generation_mode=mode))
    if "kernel_id" in (case.path_parameters or {}) and len(str(case.path_parameters)) % 3:
        case.path_parameters["kernel_id"] = notebook.kernel_id
    checks = schemathesis.checks
    case.call_and_validate(
        base_url=server.url + API,
        headers={"Authorization": f"token {server.token}"},
        checks=[checks.not_a_server_error, checks.response_schema_conformance],
    )


def test_real_answers_have_exactly_the_fields_of_the_contract(machine):
    server, holder, notebook = machine
    schemas = CONTRACT["components"]["schemas"]
    state, info = server.state(), notebook.info()
    details = server.request("GET", f"holders/{holder['id']}")
    schema["/holders/{holder_id}"]["GET"].validate_response(details)
    answers = {
        "State": state,
        "Gpu": state["gpus"][0],
        "Finding": state["gpus"][1]["problem"],
        "Remedy": state["gpus"][1]["problem"]["remedies"][0],
        "Holder": holder,
        "Usage": holder["usage"][0],
        "FrameworkMemory": holder["memory"],
        "GpuMemory": holder["memory"]["by_gpu"][0],
        "Part": details.json()["parts"][0],
        "KernelTraits": holder["kernel"],
        "HolderDetails": details.json(),
        "Cost": server.do(holder, "restart", dry_run=True),
        "Variable": details.json()["variables"][0],
        "KernelStatus": info,
        "EffectivePreferences": server.get("preferences"),
        "History": server.get("history"),
    }
    for name, answer in answers.items():
        assert answer.keys() == schemas[name]["properties"].keys(), name


@pytest.mark.parametrize(("method", "path"), OPERATIONS)
def test_no_route_answers_an_anonymous_caller(machine, method, path):
    url = machine[0].url + API + path
    assert requests.request(method, url, allow_redirects=False, timeout=60).status_code == 403


def test_every_route_asks_the_authorizer(start_server, simulator, tmp_path):
    (tmp_path / "readers.py").write_text(
        "from jupyter_server.auth import Authorizer\n"
        "class ByHeader(Authorizer):\n"
        "    def is_authorized(self, handler, user, action, resource):\n"
        "        may = handler.request.headers.get('May')\n"
        "        return resource != 'gpu_guard' or action == may\n"
    )
    arguments = ["--ServerApp.authorizer_class=readers.ByHeader"]
    server = start_server(simulator, *arguments, env={"PYTHONPATH": str(tmp_path)})
    assert {server.request(method, path).status_code for method, path in OPERATIONS} == {403}
    assert simulator.nvml_calls == 0

    for method, path in OPERATIONS:
        answer = server.request(method, path, headers={"May": "read"})
        assert (answer.status_code == 403) == (method != "GET"), (method, path)


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("holders/nobody/release", b"{}", 404),
        ("holders/..%2F%00%E2%98%83/end", b"{}", 404),
        ("holders/%FF/end", b"{}", 404),
        ("holders/{id}/release/again", b"{}", 404),
        (f"other/{API}holders/{{id}}/release", b"{}", 404),
        ("state", b"{}", 405),
        ("holders/{id}/explode", b"{}", 400),
        ("holders/{id}/release", b"not json", 400),
        ("holders/{id}/release", b"\xff\xfe\x00", 400),
        ("holders/{id}/release", b"[" * 100_000, 400),
        ("holders/{id}/release", b"[]", 400),
        ("holders/{id}/restart", b'{"force": "yes"}', 400),
        ("holders/{id}/drop", b"{}", 400),
        ("holders/{id}/drop", b'{"names": "model"}', 400),
        ("holders/{id}/drop", b'{"name": ["model"]}', 400),
        ("holders/{id}/drop", json.dumps({"names": ["x" * 2**20]}).encode(), 400),
        ("holders/{id}/end", b'{"force": true}', 409),
        ("holders/{id}/end", b'{"pids": []}', 400),
        ("holders/{id}/resume", b'{"dry_run": true}', 400),
        ("holders/{id}/resume", b"{}", 409),
        ("holders/{id}/ask", b"{}", 409),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_a_clear_answer_and_changes_nothing(machine, path, body, status):
    server, holder, _ = machine
    response = server.request("POST", path.format(id=holder["id"]), data=body)
    assert response.status_code == status
    assert 10 < len(response.json()["message"]) < 300
    assert server.holder(id=holder["id"])["bytes"] == holder["bytes"]


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("\ud83d"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
# Each is wrong for every field: repeated up to the size limit, nested, or of mixed types.
wrong = st.one_of(
    st.builds(lambda item, count: [item] * count, values, st.sampled_from([1001, 30_000])),
    st.sampled_from([[1] * 300_000, [{"a": n} for n in range(3000)], ["\ud83d"]]),
    st.lists(values, max_size=900).map(lambda items: [*items, "text", 1]),
    st.dictionaries(st.text(), values, max_size=3),
)
FIELDS = ["gpus", "names", "pids", "text", "answer", "allow_park", "force", "unknown"]


def for_bad_bodies(check):
    """Call it with each of many bodies that no route takes."""

    @settings(
        max_examples=10,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.dictionaries(st.sampled_from(FIELDS), wrong, min_size=1) | wrong.filter(bool))
    @example({"gpus": [1] * 300_000})
    @example({"gpus": [{"a": n} for n in range(3000)]})
    @example({"gpus": [str(n) for n in range(1000)]})
    @example({"names": ["\ud83d"]})
    @example({str(n): n for n in range(50_000)})
    def each(body):
        check(json.dumps(body, separators=",:").encode())

    each()


@pytest.mark.parametrize(
    ("method", "path"), [each for each in OPERATIONS if each[0] in ("POST", "PATCH")]
)
def test_a_bad_body_of_any_shape_is_refused_in_few_words(machine, method, path):
    server, holder, notebook = machine
    path = path.replace("holders/release", f"holders/{holder['id']}")
    path = path.replace("kernels/release", f"kernels/{notebook.kernel_id}")

    def check(content):
        response = server.request(method, path, data=content)
        assert (response.status_code, len(response.text) < 400) == (400, True)

    for_bad_bodies(check)


@pytest.mark.parametrize("kind", [ActionOptions, KernelChange])  # Those that take lists.
def test_a_bad_body_is_refused_with_next_to_no_work(kind):
    def check(content):
        with cProfile.Profile() as profile, contextlib.suppress(BadRequestError):
            read_body(content, kind)
        assert pstats.Stats(profile).total_calls < 5000

    for_bad_bodies(check)


@pytest.mark.parametrize(
    ("kind", "body", "problem"),
    [
        (ActionOptions, {"name": ["model"]}, "unknown field `name`"),
        (ActionOptions, {"\ud83d": 1}, "not Unicode"),
        (ActionOptions, {"names": ["\ud83d"]}, "not Unicode"),
        (ActionOptions, {"names": ["x"] * 101}, "length <= 100 - at `$.names`"),
        (ActionOptions, {"method": "magic"}, "'magic' - at `$.method`"),
        (ActionOptions, {"method": None}, "got `null` - at `$.method`"),
        (ActionOptions, {"pids": [True]}, "got `bool` - at `$.pids[0]`"),
        (ActionOptions, {"force": 1.0}, "Expected `bool`"),
        (KernelChange, {"gpus": ["GPU-a", "GPU-a"]}, "names a GPU twice"),
        (KernelChange, {"saved_as": "a\0.ipynb"}, "at `$.saved_as`"),
        (WaitRequest, {}, "missing required field `needed_bytes`"),
        (WaitRequest, {"needed_bytes": 1.5}, "Expected `int`, got `float`"),
        (WaitRequest, {"needed_bytes": float("inf")}, "Expected `int`, got `float`"),
        (WaitRequest, {"needed_bytes": 1e300}, "<= 1125899906842624"),
    ],
)
def test_a_refusal_names_the_field_and_the_rule(kind, body, problem):
    with pytest.raises(BadRequestError, match=re.escape(problem)):
        read_body(json.dumps(body).encode(), kind)


def test_a_whole_float_is_an_integer():
    size = read_body(b'{"needed_bytes": 8e9}', WaitRequest).needed_bytes
    assert (size, type(size)) == (8_000_000_000, int)


def test_an_output_may_be_cut_in_the_middle_of_a_character():
    assert read_body(rb'{"text": "\ude00 done"}', CellOutput).text == "\ude00 done"


def test_polling_is_answered_304_and_is_not_activity(machine):
    server = machine[0]
    server.holder("B.ipynb", state="idle")
    before = server.jupyter("GET", "status")["last_activity"]

    def unchanged():
        tag = server.request("GET", "state").headers["Etag"]
        return server.request("GET", "state", headers={"If-None-Match": tag}).status_code == 304

    eventually(unchanged)
    for method, path in OPERATIONS:
        if method == "GET":
            server.request(method, path)
    assert server.jupyter("GET", "status")["last_activity"] == before


def test_actions_are_jupyter_events(share_server):
    server = share_server()
    server.notebook("A.ipynb").run(hold(1, cache=1))
    holder = server.holder("A.ipynb", state="idle")
    events = websocket.create_connection(
        f"ws{server.url[4:]}api/events/subscribe?token={server.token}", timeout=60
    )
    server.do(holder, "release")
    received = (json.loads(message) for message in events)
    event = next(e for e in received if e["schema_id"] == "urn:jupyter-gpu-guard:action:v1")
    events.close()
    (entry,) = server.journal()
    assert entry.items() <= event.items()
    assert (entry["freed_bytes"], entry["why"], entry["holder"]) == (GIB, "request", holder["id"])
