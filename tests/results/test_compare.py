import numpy as np
import pytest

from gpukit.cli import main
from gpukit.report import comparison
from gpukit.results.compare import RUN_NOISE_SHARE, compare
from gpukit.results.kernels import KernelRun
from gpukit.results.record import FIRST_TIMER
from gpukit.results.timing import Conditions


def verdicts(old, new, threshold=0.01):
    return [row.verdict for row in compare([old], [new], threshold).rows]


def test_every_kind_of_row(made_up):
    old = made_up({1: 100, 2: 100, 3: 100, 4: 100, 5: "wrong", 6: "wrong", 7: 100, 8: 100})
    new = made_up({1: 120, 2: 80, 3: 100.2, 4: "wrong", 5: "wrong", 6: 9, 7: "skipped", 9: 100})
    assert verdicts(old, new) == [
        *("slower", "faster", "no difference", "newly wrong", "still wrong", "now right"),
        *("not timed", "only in old", "only in new"),
    ]
    assert verdicts(old, new, threshold=0.25)[:2] == ["under threshold"] * 2


@pytest.mark.parametrize(("slower", "printed"), [(3, 40), (60, 60)])
def test_a_long_comparison_prints_its_first_rows_and_every_regression(made_up, slower, printed):
    old = made_up(dict.fromkeys(range(100), 100))
    new = made_up({n: 150 if n >= 100 - slower else 100 for n in range(100)})
    result = compare([old], [new], 0.01)
    _, _, *rows, rest, _, _ = comparison.terminal(result).splitlines()
    assert len(rows) == printed and rest.startswith(f"{100 - printed} more rows")
    assert sum(row.endswith("slower") for row in rows) == slower
    assert comparison.markdown(result).count("| kernel |") == 100


def test_other_methods_get_no_verdict_and_a_new_failure_counts(made_up):
    old, new = made_up({1: 100, 2: 100}), made_up({1: 150, 2: "failed"})
    assert verdicts(old, new) == ["slower", "newly failed"]
    new.cases[0]["kernel"].method = "graph"
    first_timer = old.model_copy(update={"timer": FIRST_TIMER})
    for pair in [(old, new), (first_timer, made_up({1: 150, 2: "failed"}))]:
        assert verdicts(*pair) == ["timed differently", "newly failed"]
        assert "different methods" in compare(*([each] for each in pair), 0.01).headline


def test_noise_between_runs_over_many_cases_raises_no_alarm(made_up):
    rng = np.random.default_rng(1)
    old, new = (
        made_up(dict(enumerate(500 * (1 + RUN_NOISE_SHARE * rng.standard_normal(1000)))))
        for _ in range(2)
    )
    assert set(verdicts(old, new, threshold=0)) == {"no difference"}
    alone, among_many = (
        compare([old.model_copy(update={"cases": old.cases[:count]})], [new], 0).rows[0].ratio
        for count in (1, 1000)
    )
    assert among_many.high / among_many.low > alone.high / alone.low


@pytest.fixture
def run(made_up, tmp_path, capsys):
    def run(old, new, *options, new_gpu="A GPU"):
        for name, record in {"old": made_up(old), "new": made_up(new, new_gpu)}.items():
            (tmp_path / name).mkdir(exist_ok=True)
            record.save(tmp_path / name / "made.json")
        with pytest.raises(SystemExit) as stop:
            main(["compare", str(tmp_path / "old"), str(tmp_path / "new" / "made.json"), *options])
        return stop.value.code, "".join(capsys.readouterr())

    return run


def test_exit_status(run):
    assert run({1: 100}, {1: 100.1, 2: 5})[0] == 0
    status, text = run({1: 100}, {1: 120})
    assert status == 1 and "1 slower" in text
    assert run({1: 100}, {1: 120}, "--threshold", "25%")[0] == 0
    assert run({1: 100}, {1: "wrong"}, "--threshold", "25")[0] == 1
    for bad in ("-1", "nan", "much", "0.05"):
        assert run({1: 100}, {1: 100}, "--threshold", bad)[0] == 2


@pytest.mark.parametrize("cases", [2, 30])
def test_two_gpus_get_a_figure_and_no_regression_verdict(run, tmp_path, cases):
    old, new = (dict.fromkeys(range(cases), us) for us in (100, 300))
    status, text = run(old, new, "--out", str(tmp_path / "out"), new_gpu="Another GPU")
    page = (tmp_path / "out" / "compare.html").read_text()
    assert status == 0 and "slower" not in text and "Another GPU" in text
    assert "\nAt the median, the new run on Another GPU takes 3.00× the time" in text
    assert 'alt="At the median, the new run takes 3.0' in page
    assert run(old, old, "--out", str(tmp_path / "out"))[0] == 0  # Its own files are replaced.


def test_labels_stay_text(run):
    times = {"<b>x</b> | [red]y $^$": 100}
    assert "<b>x</b> | [red]y" in run(times, times)[1]
    assert r"\<b\>x\</b\> \| \[red\]y" in run(times, times, "--format", "markdown")[1]
    page = run(times, times, "--format", "html")[1]
    assert "&lt;b&gt;x" in page and "<b>x" not in page


@pytest.mark.parametrize(
    ("old", "new", "gpu", "words"),
    [
        ({1: 100}, {2: 100}, "A GPU", "no timed case in common"),
        ({1: 100, 2: "wrong"}, {1: 100, 2: "wrong"}, "A GPU", "kernel is wrong"),
        ({1: 100}, {1: 100, 2: "failed"}, "A GPU", "kernel is failed"),
        ({1: 100, 2: 100}, {1: 100, 2: "unavailable"}, "A GPU", "no time to compare"),
        ({1: 100, 2: 100}, {1: 100, "renamed": 1000}, "A GPU", "kernel is gone in 1 of the cases"),
        ({1: 100}, {1: 100}, "Another GPU", "different GPUs"),
        ({1: 0.3}, {1: 0.4}, "A GPU", "too noisy"),
    ],
)
def test_strict_fails_unless_all_is_shown_to_be_well(run, old, new, gpu, words):
    status, text = run(old, new, "--strict", new_gpu=gpu)
    assert status == 1 and words in text and run(old, new, new_gpu=gpu)[0] == 0


def test_a_contender_that_is_gone_or_unchecked_is_a_doubt(made_up):
    old, new = made_up({1: 100}), made_up({1: 100})
    assert compare([old], [new], 0).doubts() == []
    old.cases[0].timings["peer"] = old.cases[0]["kernel"]
    new.cases[0]["kernel"].checked = False
    doubts = compare([old], [new], 0).doubts()
    assert [each.split(" in ")[0] for each in doubts] == ["kernel is unchecked", "peer is gone"]


def test_a_whole_notebook_that_is_gone_is_a_doubt_and_a_new_one_is_none(made_up):
    one, other = made_up({1: 100}), made_up({1: 100}).model_copy(update={"notebook": "other"})
    assert compare([one, other], [one], 0).doubts() == ["kernel is gone in 1 of the cases"]
    assert compare([one], [one, other], 0).doubts() == []


def test_cases_on_one_side_are_summed_up(run):
    status, text = run(dict.fromkeys(range(2000), 100), {1: 100, -1: 100})
    assert status == 0 and len(text.splitlines()) < 8
    assert "Cases only in new: 1. Cases only in old: 1,999." in text


def test_a_slower_clock_alone_is_no_regression(made_up):
    old, new = made_up({1: 100, 2: 100}), made_up({1: 106, 2: 130})
    for record, mhz in ((old, 1980), (new, 1860)):
        for case in record.cases:
            case.conditions = Conditions(sm_mhz=mhz, throttled=[], other_processes=0)
    assert verdicts(old, new) == ["within the clocks' difference", "slower"]
    assert "old: 1,980 MHz; new: 1,860" in compare([old], [new], 0.01).headline


def test_a_change_of_source_or_of_kernels_is_said(made_up):
    old, new = made_up({1: 100, 2: 100}), made_up({1: 130, 2: 100})
    assert "differ " not in comparison.terminal(compare([old], [new], 0.01))
    launch = {"grid": (1, 1, 1), "block": (32, 1, 1), "shared_bytes": 0, "local_bytes": 0}
    for record, digest, registers in ((old, "a", (32, 32)), (new, "b", (64, 32))):
        record.sources = {"scale.cu": digest, "same.cu": "c"}
        for case, each in zip(record.cases, registers, strict=True):
            case["kernel"].kernels = [KernelRun(name="f", calls=1, us=9, registers=each, **launch)]
    text = comparison.terminal(compare([old], [new], 0.01))
    assert "code differs in scale.cu. Kernels or their launches differ in 1 of the rows" in text
    assert text.count("f: registers 32 / 64") == 1
