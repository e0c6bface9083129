import json

from .cells import hold
from .waiting import eventually

#: After this, only the driver can park the kernel: CuPy could have borrowed an address.
IMMOVABLE = "import cupy; borrowed = cupy.zeros(2**20)"


def store_proof(home, sizes=("11 GiB",)):
    """Spare this user's servers the proof, as if an earlier one had made it on these GPUs."""
    proof = {"verdict": "works", "message": ""}
    proofs = {f"580.95.05 Simulated GPU {size}": proof for size in sizes}
    path = home / "data" / "gpu-guard" / "park-proofs.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": 1, "proofs": proofs}))


def proven(server):
    """The server, once the proof that follows its first reading has given its room back."""
    eventually(lambda: server.state() and server.get("preferences")["park_proof"] == "passed")
    return server


def parkable(server, path, gib, then="pass"):
    """A notebook that holds that much, and its holder once that may be parked."""
    notebook = server.notebook(path)
    notebook.run(f"{hold(gib)}\nmodel.fill_(7); runs = []\n{then}")
    return notebook, server.holder(path, where=lambda holder: "park" in holder["actions"])


def parked(server, path, gib, then="pass", **body):
    notebook, holder = parkable(server, path, gib, then)
    server.do(holder, "park", **body)
    return notebook, holder


def parked_by_driver(server, path, gib, then="pass"):
    return parked(server, path, gib, then, method="driver")
