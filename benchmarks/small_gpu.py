"""Run the notebooks as on Colab's T4, with 15 GB on the GPU and 12 on the host. This needs a GPU.

    python benchmarks/small_gpu.py [arguments of gpukit run]

The notebooks run a T4's code within its limits, as with `pytest --as-gpu t4`, so their times are no
GPU's. This process holds the rest of the GPU's memory. The run is told that the host has only what
is left of 12 GB, and its resident memory is watched. This exits 1 if it fails or takes more.
"""

import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import gpukit
from gpukit.device.current import current
from gpukit.results.record import load

GPU_BYTES = 15 * 10**9
HOST_BYTES = 12 * 10**9
OLDER_GPU = runpy.run_path(str(Path(__file__).resolve().parents[1] / "tests" / "older_gpu.py"))


def pretend() -> None:
    """IPython calls this as each notebook's kernel starts."""
    memory = psutil.virtual_memory
    psutil.virtual_memory = lambda: memory()._replace(
        available=HOST_BYTES - psutil.Process().memory_info().rss
    )
    OLDER_GPU["pretend"]("t4", pytest.MonkeyPatch())


def most_resident_bytes(run: subprocess.Popen[bytes]) -> int:
    """Wait for the run to end. Pages that its processes share are divided among them."""
    most = 0
    while run.poll() is None:
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process().children(recursive=True)
            held = sum(each.memory_full_info().pss for each in family)
            if held // 10**9 > most // 10**9:
                print(f"The host now holds {held / 1e9:.1f} GB.", flush=True)
            most = max(most, held)
        time.sleep(0.1)
    return most


def main() -> None:
    held = gpukit.empty(max(current().free_bytes() - GPU_BYTES, 0), "uint8")
    print(f"Holding {held.nbytes / 1e9:.1f} GB leaves {current().free_bytes() / 1e9:.1f} GB free.")
    with tempfile.TemporaryDirectory() as folder:
        startup = Path(folder, "profile_default", "startup")
        startup.mkdir(parents=True)
        call = f"import runpy; runpy.run_path({str(Path(__file__).resolve())!r})['pretend']()"
        (startup / "t4.py").write_text(call)
        out = Path(folder, "out")
        command = [sys.executable, "-m", "gpukit", "run", "--strict", "--source", "gpu"]
        command += ["--out", str(out), *sys.argv[1:]]
        run = subprocess.Popen(command, env=os.environ | {"IPYTHONDIR": folder})
        most = most_resident_bytes(run)
        records = [load(path) for path in sorted(out.glob("*.json"))]
    for record in records:
        statuses = Counter(t.status for case in record.cases for t in case.timings.values())
        print(f"{record.notebook}, on {record.machine.multiprocessors} SMs: {dict(statuses)}")
    print(f"The host held {most / 1e9:.1f} GB at most, where {HOST_BYTES / 1e9:.0f} may be.")
    as_t4 = {record.machine.multiprocessors for record in records} == {40}
    sys.exit(bool(run.returncode) or not as_t4 or most > HOST_BYTES)


if __name__ == "__main__":
    main()
