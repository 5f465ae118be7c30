import json

import pytest

from gpukit.cli import main
from gpukit.device import doctor
from gpukit.run import batch
from tests.test_cli import notebook

WORK = """
import json, os, time, gpukit
from gpukit.results.statistics import Estimate
began = time.time()
if fate == "crash" and not os.path.exists(".aside/mended"):
    os._exit(1)
time.sleep(600 if fate == "hang" else 1)
with open(".aside/ran.txt", "a") as file:
    print(json.dumps([fate, os.environ.get("CUDA_VISIBLE_DEVICES"), began, time.time()]), file=file)
lab = gpukit.Experiment("mine", globals())
lab.claim("It is <i>faster</i>.", lambda: Estimate(*[len(fate)] * 3), above=1)
lab.finish()
"""


@pytest.fixture
def sweep(tmp_path, capsys):
    notebook(tmp_path / "mine.ipynb", 'fate: str = ""\nseed: int = 0', WORK)

    def sweep(text, *options):
        (tmp_path / "my sweep.yaml").write_text(text)
        with pytest.raises(SystemExit) as stop:
            main(["sweep", str(tmp_path / "my sweep.yaml"), *options])
        return stop.value.code, "".join(capsys.readouterr())

    return sweep


@pytest.mark.emulator
@pytest.mark.slow
def test_a_crash_costs_only_itself_and_a_rerun_skips_what_finished(sweep, tmp_path, monkeypatch):
    (tmp_path / ".aside").mkdir()  # A hidden folder is no part of the fingerprint.
    monkeypatch.setattr(doctor, "visible_gpus", lambda: ["5", "7"])
    text = "notebooks: mine.ipynb\nout: runs\ngrid:\n  fate: [<b>, crash, longer]\n"
    status, output = sweep(text)
    assert status == 1 and "fate crash: failed" in output and output.count(": finished") == 2
    page = (tmp_path / "runs" / "index.html").read_text()
    assert ": 3.00×" in page and ": 6.00×" in page
    assert "fate &lt;b&gt;" in page and "&lt;i&gt;" in page

    (tmp_path / ".aside/mended").touch()
    status, output = sweep(text)
    assert status == 0 and output.count("finished earlier") == 2
    ran = [json.loads(line) for line in (tmp_path / ".aside/ran.txt").read_text().splitlines()]
    assert sorted(fate for fate, *_ in ran) == ["<b>", "crash", "longer"]
    for gpu in ("5", "7"):
        times = [moment for _, used, *ends in ran if used == gpu for moment in ends]
        assert times == sorted(times)
    assert {gpu for _, gpu, *_ in ran} <= {"5", "7"}


KERNEL = """
text = open("fill.cu").read()
import gpukit
lab = gpukit.Experiment("mine", globals())
kernel, y = gpukit.Kernel(text, "fill"), gpukit.empty(1)
work = {"fill": lambda: kernel(y, grid=1, block=1) or y}
lab.sweep("one", lambda: gpukit.Trial(work, gpukit.matches([1.0])))
lab.finish()
"""


@pytest.mark.emulator
@pytest.mark.slow
def test_a_job_is_run_again_after_an_edit_and_strict_fails_a_wrong_one(sweep, tmp_path):
    def outcome(value, *options):
        (tmp_path / "fill.cu").write_text(f"__global__ void fill(float* y) {{ *y = {value}; }}")
        status, output = sweep("notebooks: mine.ipynb", *options)
        return status, "finished earlier" in output, "WRONG" in output

    notebook(tmp_path / "mine.ipynb", "", KERNEL)
    assert outcome(1, "--strict") == (0, False, False)
    assert outcome(1) == (0, True, False)
    (tmp_path / "read by exec.txt").write_text("1")
    assert outcome(1) == (0, False, False)
    assert outcome(2) == (0, False, True)
    assert outcome(2, "--strict") == (1, False, True)


@pytest.mark.emulator
@pytest.mark.slow
def test_a_job_that_overruns_is_stopped(sweep):
    status, output = sweep(
        "notebooks: [mine.ipynb]\ntimeout_minutes: 0.05\nparameters: {fate: hang}"
    )
    assert status == 1 and "timed out" in output


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("notebook: [mine.ipynb]", "Did you mean notebooks?"),
        ("notebooks: [mine.ipynb]\nslurm: {partiton: a}", "Did you mean partition?"),
        ("notebooks: [mine.ipynb]\ngrid: {sed: [1]}", "Did you mean seed?"),
        ("notebooks: [mine.ipynb]\ngrid: {seed: [1, x]}", "seed cannot be 'x'"),
        ("notebooks: [mine.ipynb]\ngrid: {seed: 1}", "grid.seed"),
        ("notebooks: [mine.ipynb]\ngrid: {seed: []}", "0 jobs"),
        ("notebooks: [mine.ipynb]\ngrid: {seed: [1]}\nparameters: {seed: 2}", "two places"),
        ("notebooks: [mine.ipynb]\nexecutor: cloud", "executor"),
        ("notebooks: [mine.ipynb]\nout: mine.ipynb/below", "Cannot write"),
        ("notebooks: [absent]", "no notebook called"),
        (
            f"notebooks: [mine.ipynb]\ngrid: {dict(zip('abc', [[*range(100)]] * 3, strict=True))}",
            "1 to 10,000",
        ),
    ],
    ids=lambda text: text[-30:],
)
def test_a_bad_sweep_gets_one_line_and_changes_nothing(sweep, tmp_path, text, words):
    status, output = sweep(text)
    assert status == 2 and words in output and output.count("\n") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.ipynb", "my sweep.yaml"]


def test_a_notebook_is_not_repeated_for_a_parameter_that_it_lacks(tmp_path):
    text = "notebooks: [maxout_parallelism, softmax_dims]\ngrid: {pieces: [2, 3], seed: [0, 1]}"
    (tmp_path / "s.yaml").write_text(text)
    assert [job.label for job in batch.read(tmp_path / "s.yaml")[1]][3:] == [
        "pieces 3, seed 1",
        "seed 0",
        "seed 1",
    ]
