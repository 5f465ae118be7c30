"""Which CUDA tools/install.py picks, and what it leaves alone."""

import subprocess
import sys

import pytest

from gpukit import files

SHOW = """
import runpy, subprocess, sys
def show(command, **_):
    print(command[-1], open(command[command.index("-c") + 1]).read())
    return 1
subprocess.call = show
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def planned(folder, packages, built_for=None, driver=13000, options=()):
    """What pip would be asked, in an environment that holds only these packages."""
    for name, version in packages.items():
        (info := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (folder / "torch").mkdir()
    (folder / "torch" / "version.py").write_text(f"cuda: Optional[str] = {built_for!r}\n")
    text = f'extern "C" void cuDriverGetVersion(int* version) {{ *version = {driver}; }}'
    build = ["g++", "-shared", "-x", "c++", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=text.encode(), check=True)
    arguments = [str(files.ROOT / "tools" / "install.py"), *options, "cuda"]
    script = f"import sys; sys.argv = {arguments!r}{SHOW}"
    environment = {"PYTHONPATH": str(folder), "LD_LIBRARY_PATH": str(folder)}
    run = subprocess.run([sys.executable, "-S", "-c", script], env=environment, capture_output=True)
    return (run.stdout + run.stderr).decode()


@pytest.mark.parametrize(
    ("packages", "built_for", "driver", "words"),
    [
        ({}, None, 13000, "[cuda] "),
        ({}, None, 12080, "[cuda12] "),
        ({}, None, 11080, "needs 12 or 13"),
        ({"torch": "2.13.0+cpu"}, None, 12080, "[cuda12] "),
        ({"torch": "2.10.0"}, "12.8", 13000, "[cuda12] "),
        ({"cuda-bindings": "12.9.4"}, None, 13000, "[cuda12] "),
    ],
)
def test_the_extra_fits_what_is_there(tmp_path, packages, built_for, driver, words):
    assert words in planned(tmp_path, packages, built_for, driver)


@pytest.mark.parametrize("options", [[], ["--pinned"]])
def test_the_pins_apply_only_on_request(tmp_path, options):
    pins = planned(tmp_path, {"ipython": "7.34.0"}, options=options)
    assert ("ipython==" in pins) == bool(options) and "cuda-toolkit<" in pins


@pytest.mark.parametrize("options", [[], ["--pinned"]])
def test_pytorchs_libraries_are_pinned_as_they_are(tmp_path, options):
    theirs = {"torch": "2.16.0", "cuda-toolkit": "13.2.1", "nvidia-cudnn-cu13": "9.30"}
    pins = planned(tmp_path, theirs, "13.2", options=options).split()
    ours = [pin for pin in pins if pin.startswith(("torch", "cuda-toolkit", "nvidia-cudnn"))]
    assert sorted(ours) == sorted(f"{name}=={version}" for name, version in theirs.items())
