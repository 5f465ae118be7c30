import os
import re
import subprocess
import sys

import nbformat
import pytest
from IPython.core.interactiveshell import InteractiveShell

import gpukit
from gpukit.device import doctor
from gpukit.review import scaffold
from gpukit.run import notebooks


def test_the_kernel_magic(tmp_path):
    shell = InteractiveShell(ipython_dir=str(tmp_path))
    gpukit.load_ipython_extension(shell)
    text = "__global__ void fill(float* y) { y[threadIdx.x] = VALUE; }"
    shown, y = shell.run_cell_magic("kernel", "fill VALUE=3", text), gpukit.empty(2)
    shell.user_ns["fill"](y, grid=1, block=2)
    assert y.get().tolist() == [3, 3] and re.search("registers|A GPU would", shown._repr_html_())
    with pytest.raises(gpukit.CompileError, match=r"<source>.2"):
        shell.run_cell_magic("kernel", "fill", text)
    with pytest.raises(gpukit.CompileError):
        shell.user_ns["fill"](y, grid=1, block=2)


def test_copied_notebooks_never_replace_edited_ones(tmp_path):
    (tmp_path / "softmax_dims.ipynb").write_text("my edits")
    scaffold.copy_notebooks(tmp_path)
    assert sorted(path.stem for path in tmp_path.iterdir()) == notebooks.bundled()
    assert (tmp_path / "softmax_dims.ipynb").read_text() == "my edits"


def papermill(*arguments, folder=None):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120
    command = [sys.executable, "-m", "papermill", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=folder, env=os.environ | {"PATH": path}
    )


@pytest.mark.parametrize("name", notebooks.bundled())
def test_papermill_documents_each_parameter(name):
    from papermill import inspect_notebook

    notebook = notebooks.find(name)
    found = inspect_notebook(str(notebook.path))
    assert list(found) == list(notebook.parameters) and all(each["help"] for each in found.values())


@pytest.mark.slow
def test_a_new_experiment_is_short_and_runs_under_plain_papermill(tmp_path):
    path, _ = scaffold.new_experiment(str(tmp_path / "mine"))
    code = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert len("\n".join(code).splitlines()) <= 40
    run = papermill("mine.ipynb", "out.ipynb", "-p", "sizes", "[100,1e3]", folder=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "| n 1000 | x 1000" in (tmp_path / "reports" / "runs" / "mine.md").read_text()


class Driver:
    def __init__(self, version, status=0):
        self.version, self.status = version, status

    def cuDriverGetVersion(self, version):
        version._obj.value = self.version

    def cuInit(self, _):
        return self.status

    def cuDeviceGetAttribute(self, value, *_):
        value._obj.value = 1

    def cuDeviceGetName(self, name, *_):
        name.value = b"A GPU"

    def cuDeviceComputeCapability(self, major, *_):
        major._obj.value = 8


@pytest.mark.parametrize(
    ("driver", "nvcc", "part", "remedy"),
    [
        (None, True, "no NVIDIA driver", "install driver 555"),
        (Driver(12020), True, "supports CUDA 12.2", "555 or newer"),
        (Driver(13000, status=100), True, "sees no GPU", "nvidia-smi"),
        (Driver(13000), False, "no CUDA toolkit", "nvcc"),
        (Driver(13000), True, "pycuda is not installed", "install.py cuda"),
    ],
)
def test_the_doctor_tells_faults_apart(monkeypatch, driver, nvcc, part, remedy):
    monkeypatch.setattr(doctor, "_driver", lambda: driver)
    monkeypatch.setattr(doctor, "_installed", lambda _: None)
    monkeypatch.setattr(doctor.shutil, "which", lambda _: nvcc)
    first = next(finding for finding in doctor.required() if not finding.ok)
    assert part in first.detail and remedy in first.remedy
    assert "peers" in next(found for found in doctor.optional() if found.part == "torch").remedy


def test_the_doctor_notices_libraries_that_are_newer_than_the_driver(monkeypatch):
    monkeypatch.setattr(doctor, "_driver", lambda: Driver(12080))
    monkeypatch.setattr(doctor, "_installed", lambda _: "13.0.3")
    assert "cuda12" in next(finding for finding in doctor.required() if not finding.ok).remedy


@pytest.mark.slow
def test_the_lab_serves_a_link_from_its_own_pages_and_from_no_other(tmp_path):
    pytest.importorskip("jupyterlab")
    import requests

    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--IdentityProvider.token=t"]
    env = os.environ | {"JUPYTER_RUNTIME_DIR": str(tmp_path), "JUPYTER_DATA_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "gpukit", "lab", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as server:
        try:
            address = next(m[0] for s in server.stderr if (m := re.search(r"http://[\d.]+:\d+", s)))
            user, stranger = requests.Session(), requests.Session()
            user.trust_env = stranger.trust_env = False
            patient = requests.adapters.Retry(connect=8, backoff_factor=0.1)  # until it listens
            user.mount(address, requests.adapters.HTTPAdapter(max_retries=patient))
            user.get(f"{address}/api/status?token=t")

            def status(who, site):
                page = f"{address}/files/reports/h100/index.html"
                return who.get(page, headers={"Sec-Fetch-Site": site}, allow_redirects=False)

            served = status(user, "same-origin")
            policy = served.headers["Content-Security-Policy"]
            assert served.status_code == 200
            assert "sandbox allow-same-origin" in policy and "allow-scripts" not in policy
            assert {status(user, site).status_code for site in ("same-site", "cross-site")} == {403}
            assert "/login" in status(stranger, "same-origin").headers["Location"]
        finally:
            server.kill()


def test_the_lines_of_a_compiler_are_given_once_and_as_lines(tmp_path):
    text = "__global__ void a(float* y) { oops }\n__global__ void b(float* y) {}"

    def setup(n):
        y = gpukit.empty(n)
        return gpukit.Trial(
            {name: lambda name=name: gpukit.Kernel(text, name)(y, grid=1, block=1) for name in "ab"}
        )

    lab = gpukit.Experiment("mine", {"out": tmp_path})
    results = lab.sweep("sizes", setup, n=[1, 2])
    lab.claim("b is faster.", lambda: results.speedup("b", over="a", n=1), above=1)
    lab.finish()
    comment = (tmp_path / "mine.md").read_text()
    assert comment.count("did not compile") >= 2
    assert len(re.findall(r"(?m)^    .*error.*oops", comment)) == 1
    assert not re.search(r"(?m)^\S.*oops", comment)
