"""Run the notebooks as on a machine with 15 GB on its GPU and 12 GB on its host. This needs a GPU.

    python benchmarks/small_gpu.py [arguments of gpukit run]

This process holds the rest of the GPU's memory. The run is told that the host has only what is left
of 12 GB, and its resident memory is watched. The exit status is 1 if it fails or takes more.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

import gpukit
from gpukit.device.current import current
from gpukit.results.record import load

GPU_BYTES = 15 * 10**9
HOST_BYTES = 12 * 10**9
_SMALL_HOST = f"""import psutil
real = psutil.virtual_memory
left = lambda: {HOST_BYTES} - psutil.Process().memory_info().rss
psutil.virtual_memory = lambda: real()._replace(available=left())"""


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
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out")
    options, others = parser.parse_known_args()
    held = gpukit.empty(max(current().free_bytes() - GPU_BYTES, 0), "uint8")
    print(f"Holding {held.nbytes / 1e9:.1f} GB leaves {current().free_bytes() / 1e9:.1f} GB free.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(_SMALL_HOST)
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        out = options.out or folder
        command = [sys.executable, "-m", "gpukit", "run", "--strict", "--source", "gpu"]
        command += ["--out", out, *others]
        run = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path})
        most = most_resident_bytes(run)
        for record in map(load, sorted(Path(out).glob("*.json"))):
            statuses = Counter(t.status for case in record.cases for t in case.timings.values())
            print(f"{record.notebook}: {dict(statuses)}")
    print(f"The host held {most / 1e9:.1f} GB at most, where {HOST_BYTES / 1e9:.0f} may be.")
    sys.exit(bool(run.returncode) or most > HOST_BYTES)


if __name__ == "__main__":
    main()
