"""Install this checkout, with the given extras, into the Python that runs this.

    python tools/install.py [--pinned] [--no-editable] [cuda] [nvrtc] [peers] [slurm] [dev]

What is installed and new enough stays, unless `--pinned` asks for the versions in constraints.txt.
A PyTorch that is already there always keeps its version, and so do its libraries. `cuda` and
`nvrtc` become their CUDA 12 forms where that PyTorch, or else the driver, is CUDA 12's.
"""

import argparse
import ctypes
import os
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTORCHS = re.compile(r"torch|triton|cuda-(toolkit|bindings)|nvidia-(?!ml-py).*")
PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]


def name_of(requirement: str) -> str:
    return re.split(r"[<=>; ]", requirement)[0].lower().replace("_", "-")


def installed() -> dict[str, str]:
    return {name_of(each.name): each.version for each in metadata.distributions() if each.name}


def cuda_version() -> int:
    """The major version of the libraries to install. Those of two must never be mixed."""
    if "torch" in installed():
        text = Path(str(metadata.distribution("torch").locate_file("torch/version.py"))).read_text()
        if built_for := re.search(r"(?m)^cuda\b.*= ['\"](\d+)", text):
            return int(built_for[1])
    if bindings := installed().get("cuda-bindings"):
        return int(bindings.split(".")[0])
    version = ctypes.c_int(13000)
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 13
    return min(version.value // 1000, 13)


def constraints(cuda: int, pinned: bool) -> list[str]:
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    ours = [pin for pin in pins if pinned and not PYTORCHS.fullmatch(name_of(pin))]
    present = {name: version for name, version in installed().items() if PYTORCHS.fullmatch(name)}
    if "torch" in present:
        return ours + [f"{name}=={version}" for name, version in present.items()]
    if pinned or not present:  # These ranges choose the CUDA that gpukit is tested with.
        ours += [pin for pin in pins if PYTORCHS.fullmatch(name_of(pin))]
    return ours + ["torch<2.11"] * (cuda == 12)  # later ones on PyPI are CUDA 13's


def toolkit_first() -> dict[str, str]:
    """PyCUDA looks for the toolkit beside nvcc, so a wrapper on PATH must not come first."""
    said = subprocess.getoutput("nvcc --dryrun -E -x cu /dev/null")
    folders = re.findall(r" _HERE_=(.*)", said)[:1]
    return os.environ | {"PATH": os.pathsep.join([*folders, os.environ.get("PATH", "")])}


def main() -> int:
    parser = argparse.ArgumentParser(description="Install this checkout of gpukit.")
    parser.add_argument("extras", nargs="*", help="cuda, nvrtc, peers, slurm or dev")
    parser.add_argument("--pinned", action="store_true", help="use the versions in constraints.txt")
    parser.add_argument("--no-editable", action="store_true", help="install a copy, and not a link")
    options = parser.parse_args()
    asked = options.extras
    cuda = cuda_version()
    if cuda < 12 and {"cuda", "nvrtc", "peers"} & set(asked):
        sys.exit(f"PyTorch or the driver here is CUDA {cuda}'s, and gpukit needs 12 or 13.")
    extras = [f"{each}12" if cuda == 12 and each in ("cuda", "nvrtc") else each for each in asked]
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as pins:
        print(*constraints(cuda, options.pinned), sep="\n", file=pins, flush=True)
        wanted = f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT)
        editable = [] if options.no_editable else ["-e"]
        status = subprocess.call([*PIP, "-c", pins.name, *editable, wanted], env=toolkit_first())
    if not status and "cuda" in extras and sys.version_info >= (3, 14):
        # Its only builds for 3.14 ask for a newer CUPTI than PyTorch allows, and do not need it.
        return subprocess.call([*PIP, "--no-deps", "cupti-python==13.2.0"])
    return status


if __name__ == "__main__":
    sys.exit(main())
