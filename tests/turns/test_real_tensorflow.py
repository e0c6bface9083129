"""It fills the card, and so is for the simulator alone."""

import json

from gpu.simulated.kernelspec import frameworks_python, kernelspec
from support.cells import hold
from support.turns import ready, turns_taken
from support.waiting import eventually


def test_room_is_made_before_its_first_use_and_a_limit_from_a_crowded_card_is_named(server):
    directory = server.home / "data" / "kernels" / "real"
    directory.mkdir(parents=True)
    (directory / "kernel.json").write_text(json.dumps(kernelspec(frameworks_python())))
    ready(server, "idle.ipynb", hold(1))
    pinned = ready(server, "pinned.ipynb", hold(6))
    pinned.change(pinned=True)

    first_use = "import tensorflow as tf; x = tf.identity([1.0])"
    needy = ready(server, "needy.ipynb", first_use, kernel_name="real")
    assert turns_taken(server) == [("park", "idle.ipynb")]
    pinned.shut_down()
    assert "ResourceExhaustedError" in needy.run("tf.zeros([2**30])", fails=True).error

    finding = eventually(lambda: needy.info()["diagnosis"])
    assert finding["summary"].startswith("TensorFlow fixed its limit at 2.6 GiB")
    assert [remedy["kind"] for remedy in finding["remedies"]] == ["restart"]
