"""`pytest --as-gpu t4` runs an older GPU's code, with its limits, on the GPU that is at hand.

Kernels are compiled to that GPU's PTX, which ptxas then assembles for this one. That tests their
paths and their plans. It does not test that GPU's driver, clocks or counters.
"""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from gpukit.device.current import current

GPUS = {
    "t4": (75, {"multiprocessors": 40, "resident_threads": 1024, "shared_bytes": 64 * 1024}),
    "a100": (80, {"multiprocessors": 108, "resident_threads": 2048, "shared_bytes": 163 * 1024}),
    "rtx3090": (86, {"multiprocessors": 82, "resident_threads": 1536, "shared_bytes": 99 * 1024}),
}
L2_BYTES = {"t4": 4 * 2**20, "a100": 40 * 2**20, "rtx3090": 6 * 2**20}


def pretend(name, monkeypatch):
    from gpukit.device.cuda import functions, nvrtc

    capability, limits = GPUS[name]
    device = current()
    own = "sm_{}{}".format(*device.capability)
    features = {"cluster": 1, "tensor_cores": capability >= 80, "l2_bytes": L2_BYTES[name]}
    monkeypatch.setattr(device, "limits", device.limits._replace(**limits, **features))
    monkeypatch.setattr(nvrtc, "_machine_code", functools.partial(assembled, own))
    older = f"compute_{capability}"
    monkeypatch.setattr(
        functions, "compile_cubin", lambda text, _: nvrtc.compile_cubin(text, older)
    )
    launch = functions.GpuFunction.launch

    def launch_if_it_fits(function, geometry, arguments):
        assert geometry.cluster == 1, f"{function._name} needs clusters"
        used = function.resources(geometry)["shared_bytes"] if geometry.shared else 0
        assert used <= limits["shared_bytes"], f"{function._name} takes {used} shared bytes"
        launch(function, geometry, arguments)

    monkeypatch.setattr(functions.GpuFunction, "launch", launch_if_it_fits)


def assembled(architecture, program):
    from cuda.bindings import nvrtc

    ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_bytes(ctypes.string_at(ptx))
        command = ["ptxas", f"-arch={architecture}", "k.ptx", "-o", "k.cubin"]
        subprocess.run(command, cwd=folder, check=True)
        return Path(folder, "k.cubin").read_bytes()
