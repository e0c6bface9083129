"""What differs on Windows, without a server."""

import threading

from diagnosis.machines import machine, seen
from windows.story import UNIX

from jupyter_gpu_guard import storage
from jupyter_gpu_guard.codec import to_json
from jupyter_gpu_guard.diagnosis import wording
from jupyter_gpu_guard.diagnosis.doctor import Environment
from jupyter_gpu_guard.diagnosis.judges import blocked_cache, hidden_gpus
from jupyter_gpu_guard.driver import problems


def test_no_advice_needs_unix():
    findings = [problems.NOT_ANSWERING, *map(problems.for_code, range(1000)), blocked_cache("C:")]
    findings.append(hidden_gpus(seen(machine(), environment={"CUDA_VISIBLE_DEVICES": "5"})))
    # Only Linux reports that /dev/shm is full, and "unset it" is no command.
    topics = [v for k, v in wording._WORDING.items() if k not in ("shared_memory", "hidden_gpu")]

    assert [each for each in (*findings, *topics) if UNIX.search(to_json(each))] == []


def test_a_command_to_reinstall_is_powershell():
    command = Environment(r"C:\Jo's files\python.exe", {}, ()).pip("torch", ["torch"])

    pip = r"& 'C:\Jo''s files\python.exe' -m pip"
    assert command == f"{pip} uninstall -y torch; if ($?) {{ {pip} install torch }}"


def test_a_file_can_be_saved_while_it_is_being_read(tmp_path):
    path = tmp_path / "preferences.json"
    storage.save(path, {"count": 0})

    with path.open() as reader:
        threading.Timer(0.1, reader.close).start()
        storage.save(path, {"count": 1})

    assert storage.load(path)["count"] == 1
