"""The files here have the form of those in the frameworks' wheels."""

import json
import mmap
import os
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest
from diagnosis.machines import gib, kernel, machine, seen

from jupyter_gpu_guard.codec import to_json
from jupyter_gpu_guard.diagnosis.doctor import Environment, cpu_fallback, run_doctor
from jupyter_gpu_guard.diagnosis.doctor.machine import check_device_files, check_host_memory
from jupyter_gpu_guard.driver.host_memory import HostMemory


def package(name, version, *requires):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    return {f"{name.replace('-', '_')}-{version}.dist-info/METADATA": "\n".join(lines)}


def torch(cuda, architectures="sm_75 sm_80 sm_90"):
    return {
        "torch/__init__.py": "raise SystemExit('doctor must not import this')",
        "torch/version.py": "__all__ = ['__version__', 'cuda', 'hip']\n"
        f"__version__ = '2.9.0'\ncuda: Optional[str] = {cuda!r}\n",
        "torch/lib/libtorch_python.so": f"\x7fELF\0{architectures}\0",
    }


def tensorflow(entries):
    return {"tensorflow/python/platform/build_info.py": f"build_info = OrderedDict([{entries}])"}


@pytest.fixture
def install(tmp_path):
    def install(files, **variables):
        for name, text in files.items():
            (tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "site" / name).write_text(text)
        variables["HOME"] = str(tmp_path)
        return Environment(str(tmp_path / "env/bin/python"), variables, [str(tmp_path / "site")])

    return install


def check(name, environment, state=None):
    (found,) = (c for c in run_doctor(state or machine(), environment).checks if c.name == name)
    return found


def verdict(found):
    return found.status, found.finding and found.finding.cause


OK, OLD_DRIVER, CPU_ONLY = ("ok", None), ("fault", "driver_too_old"), ("fault", "hidden_gpu")
OLD_TENSORFLOW = tensorflow(
    "('cuda_compute_capabilities', ['sm_70', 'compute_80']), ('cuda_version', '11.2'), "
    "('is_cuda_build', True)"
)
NEW_TENSORFLOW = tensorflow("('is_cuda_build', True)") | package(
    "tensorflow", "2.22.0", 'nvidia-cudnn-cu13>=9.10; extra == "and-cuda"'
)


@pytest.mark.parametrize(
    ("name", "files", "card", "expected"),
    [
        ("PyTorch", torch("12.8"), "8.9", OK),
        ("PyTorch", torch("13.0"), "8.9", OLD_DRIVER),
        ("PyTorch", torch(None), "8.9", CPU_ONLY),
        ("PyTorch", torch("12.4"), "12.0", ("fault", "unsupported_gpu")),
        ("PyTorch", torch("12.4"), "6.1", ("fault", "unsupported_gpu")),
        ("TensorFlow", OLD_TENSORFLOW, "8.6", OK),
        ("TensorFlow", OLD_TENSORFLOW, "9.0", ("warning", "unsupported_gpu")),
        ("TensorFlow", NEW_TENSORFLOW, "8.6", OLD_DRIVER),
        ("TensorFlow", tensorflow("('is_cuda_build', False)"), "8.6", CPU_ONLY),
        ("JAX", package("jaxlib", "0.6"), "8.6", CPU_ONLY),
        ("JAX", package("jaxlib", "0.6") | package("jax-cuda12-plugin", "0.6"), "8.6", OK),
        ("CuPy", package("cupy-cuda13x", "13.6"), "8.6", OLD_DRIVER),
        ("CuPy", package("cupy", "13.6"), "8.6", ("unknown", None)),
        ("RAPIDS", package("cudf-cu12", "25.2"), "3.7", ("fault", "unsupported_gpu")),
        ("Paddle", {"paddle/version/__init__.py": "cuda_version = 'False'"}, "8.6", CPU_ONLY),
        (
            "ONNX Runtime",
            package("onnxruntime-gpu", "1.22")
            | {"onnxruntime/capi/build_and_package_info.py": "package_name = 'onnxruntime'"},
            "8.6",
            CPU_ONLY,
        ),
    ],
)
def test_a_build_is_held_against_the_driver_and_the_card(install, name, files, card, expected):
    state = machine(cuda="12.4", compute_capability=card)
    assert verdict(check(name, install(files), state)) == expected


@pytest.mark.parametrize(("card", "wheel"), [("6.1", "cu126"), ("12.0", "cu128")])
def test_the_fix_installs_a_build_that_suits_this_machine(install, card, wheel):
    state = machine(cuda="12.8", compute_capability=card)
    (remedy,) = check("PyTorch", install(torch("13.0")), state).finding.remedies
    assert remedy.command.startswith("~/env/bin/python -m pip install")
    assert remedy.command.endswith(wheel)


@pytest.mark.parametrize(
    ("name", "files", "cuda", "fix"),
    [
        (
            "CuPy",
            package("cupy-cuda13x", "14.0"),
            "12.4",
            'uninstall -y cupy-cuda13x && ~/env/bin/python -m pip install "cupy-cuda12x[ctk]"',
        ),
        (
            "JAX",
            package("jaxlib", "0.8")
            | package("jax-cuda13-plugin", "0.8")
            | package("jax-cuda13-pjrt", "0.8"),
            "12.4",
            "uninstall -y jax-cuda13-pjrt jax-cuda13-plugin &&",
        ),
        ("JAX", package("jaxlib", "0.8"), "11.8", "Upgrade the NVIDIA driver"),
        (
            "Paddle",
            {"paddle/version/__init__.py": "full_version = '3.1.0'\ncuda_version = 'False'"},
            "12.6",
            "paddlepaddle-gpu==3.1.0 --index-url",
        ),
        (
            "PyTorch",
            torch("13.0") | package("torch", "2.9") | package("torchvision", "0.24"),
            "12.6",
            "install torch torchvision --index-url",
        ),
        (
            "PyTorch",
            torch(None) | package("torch", "2.9") | {"torch-2.9.dist-info/INSTALLER": "uv"},
            "12.6",
            "uv pip install --python ~/env/bin/python torch",
        ),
        (
            "PyTorch",
            torch(None) | package("torch", "2.9") | {"torch-2.9.dist-info/INSTALLER": "conda"},
            "12.6",
            "have conda install",
        ),
    ],
)
def test_the_fix_replaces_what_is_there_with_the_tool_that_put_it_there(
    install, name, files, cuda, fix
):
    state = machine(cuda=cuda, compute_capability="8.6")
    (remedy,) = check(name, install(files), state).finding.remedies
    assert fix in (remedy.command or remedy.label)


def test_old_cards_fail_with_new_cudnn_and_with_rapids(install):
    environment = install(package("nvidia-cudnn-cu12", "9.11.0.98") | package("cudf-cu12", "25.2"))
    for name, card in (("nvidia-cudnn-cu12", "7.0"), ("RAPIDS", "6.0")):
        found = check(name, environment, machine(compute_capability=card))
        assert verdict(found) == ("fault", "unsupported_gpu")


def test_other_jobs_gpus_are_no_fault_and_nobody_is_told_to_join_root(tmp_path):
    for name in ("nvidiactl", "nvidia-uvm", "nvidia0", "nvidia1"):
        (tmp_path / name).touch()
        (tmp_path / name).chmod(0o666)

    def with_closed(*names):
        return check_device_files(tmp_path, lambda file, _: file.name not in names)

    assert with_closed("nvidia1").status == "ok"
    assert verdict(with_closed("nvidia0", "nvidia1")) == ("fault", "hidden_gpu")
    (tmp_path / "nvidiactl").chmod(0o600)
    assert with_closed("nvidiactl").finding.remedies[0].command.startswith("sudo chmod a+rw")


def test_a_silent_fallback_to_the_cpu_is_noticed(install):
    environment, hidden = install(torch(None)), {"CUDA_VISIBLE_DEVICES": "-1"}
    assert "CPU-only" in cpu_fallback(seen(machine()), environment, ["pytorch"]).summary
    assert (
        "hides" in cpu_fallback(seen(machine(), environment=hidden), environment, ["jax"]).summary
    )
    assert cpu_fallback(seen(machine()), environment, ["numba"]) is None
    assert cpu_fallback(seen(machine(count=0)), environment, ["pytorch"]) is None


def test_a_wheel_that_another_framework_moved_is_a_fault(install):
    files = package("torch", "2.5", "nvidia-cudnn-cu12==9.1.0.70") | package(
        "nvidia-cudnn-cu12", "8.9"
    )
    (remedy,) = check("nvidia-cudnn-cu12", install(files)).finding.remedies
    assert remedy.command.endswith('pip install "nvidia-cudnn-cu12==9.1.0.70"')


def test_copies_of_cudnn_conflict_on_the_path_and_in_a_process(install, tmp_path):
    files = {"nvidia/cudnn/lib/libcudnn.so.9": "x", "stray/libcudnn_ops.so.9.0.1": "x"}
    assert check("cuDNN", install(files)).status == "ok"

    environment = install(files, LD_LIBRARY_PATH=f"{tmp_path}/site/stray:/opt/lib")
    shadowed = check("cuDNN", environment)
    assert shadowed.status == "warning"
    assert shadowed.finding.remedies[0].command == "export LD_LIBRARY_PATH=/opt/lib"

    with ExitStack() as stack:
        for name in files:
            file = stack.enter_context((tmp_path / "site" / name).open("r+b"))
            stack.enter_context(mmap.mmap(file.fileno(), 0))
        mixed = check("cuDNN", replace(environment, pid=os.getpid()))
    assert verdict(mixed) == ("fault", "library_mismatch")
    assert "9.0.1 in ~/site/stray" in mixed.detail


@pytest.mark.parametrize(
    ("value", "status"), [("1,0", "ok"), ("0,5,1", "warning"), ("", "fault"), ("[0]", "fault")]
)
def test_visible_devices_are_checked(install, value, status):
    environment = install({}, CUDA_VISIBLE_DEVICES=value)
    assert check("CUDA_VISIBLE_DEVICES", environment, machine(count=2)).status == status


def test_the_report_gives_away_no_token_and_no_home(install, tmp_path):
    (tmp_path / ".nv").mkdir(0o555)
    environment = install(torch(None), JUPYTERHUB_API_TOKEN="s3cret")
    assert "chown -R" in check("Compute cache", environment).finding.remedies[0].command
    text = to_json(run_doctor(machine(), environment))
    assert "s3cret" not in text
    assert str(tmp_path) not in text
    borrowed = replace(environment, executable="/home/admin/env/bin/python")
    assert "admin" not in run_doctor(machine(), borrowed).report


def test_a_leftover_comes_with_the_command_that_ends_it(install):
    found = check("Leftovers", install({}), machine(kernel("orphan", 2, kind="leftover")))
    assert found.finding.remedies[0].command == "jupyter gpu-guard end orphan"


def test_a_missing_device_file_is_noticed(tmp_path):
    assert check_device_files(tmp_path).status == "unknown"
    (tmp_path / "nvidiactl").touch()
    assert check_device_files(tmp_path).status == "warning"
    (tmp_path / "nvidia-uvm").touch()
    assert check_device_files(tmp_path).status == "ok"


def test_scarce_ram_and_shared_memory_are_warnings():
    checks = check_host_memory(HostMemory(gib(16), gib(0.2), None, gib(1 / 16), gib(1 / 16)))
    assert [verdict(found) for found in checks] == [("warning", "host_memory")] * 2


def test_packages_are_found_in_each_form_and_not_by_what_pip_has_left_behind(install):
    environment = install(
        package("jax-cuda12-plugin", "0.9")
        | {"Old.Style.egg-info/PKG-INFO": "Name: Old.Style\nVersion: 1"}
        | {"single-2-py3.11.egg-info": "Name: single\nVersion: 2"}
        | {"emptied-3.dist-info/RECORD": ""}
    )
    versions = {name: found.version for name, found in environment.packages.items()}
    assert versions == {"jax-cuda12-plugin": "0.9", "old-style": "1", "single": "2"}


def test_a_library_s_version_has_no_stray_dot(install):
    environment = install({"nvidia/cu13/lib/libcublas.so.13.part": ""})
    assert check("cuBLAS", environment).detail.startswith("Installed: 13 in ~/site/")


def test_the_frameworks_of_registered_kernels_are_checked_too(install, tmp_path, monkeypatch):
    site = install(torch(None)).sys_path[0]
    specs = {
        "gpu": {"argv": [sys.executable], "env": {"PYTHONPATH": site}},
        "removed": {"argv": [str(tmp_path / "removed/bin/python")]},
        "julia": {"argv": ["julia"]},
    }
    for name, spec in specs.items():
        (tmp_path / "kernels" / name).mkdir(parents=True)
        (tmp_path / "kernels" / name / "kernel.json").write_text(json.dumps(spec))
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))

    report = run_doctor(machine(), Environment(sys.executable, {}, []), with_kernelspecs=True)

    found = {each.name: verdict(each) for each in report.checks if "ernel" in each.name}
    assert found == {
        "PyTorch in the kernel gpu": CPU_ONLY,
        "Kernel removed": ("warning", "unknown"),
    }
    assert "None found" not in report.report
