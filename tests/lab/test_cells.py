"""Cells that are edited, run again, run out of order or fail."""

import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from IPython.core.getipython import get_ipython

from gpukit import code_digest
from gpukit.lab import replay
from gpukit.lab.cells import follow
from gpukit.results.record import load

FILL = "__global__ void fill(float* y) { y[threadIdx.x] = VALUE; }"
PARAMETERS = 'sizes: list[int] = [2, 3]\nsource: str = "gpu"\nrecord: str = ""\nout: str = "out"'
BEGIN = 'import gpukit\nlab = gpukit.Experiment("mine", globals())'
KERNEL = 'fill = gpukit.Kernel("fill.cu", "fill")'
SETUP = """
def setup(n):
    y = gpukit.empty(n)
    works = {"before": lambda: fill(y, grid=1, block=n) or y}
    return gpukit.Trial(works, gpukit.matches([1.0] * n))
"""
SWEEP = 'results = lab.sweep("sizes", setup, n=sizes)'
CLAIM = 'lab.claim("It is level.", lambda: results.speedup("before", "before", n=3), about=1)'
LAST = f"lab.show(results.table)\n{CLAIM}\nlab.finish()"
CELLS = {"p": PARAMETERS, "b": BEGIN, "k": KERNEL, "s": SETUP, "w": SWEEP, "l": LAST}


def write_kernel(value):
    Path("fill.cu").write_text(FILL.replace("VALUE", str(value)))


def written():
    return {path.name: path.read_bytes() for path in Path("out").glob("mine.*")}


@pytest.fixture
def ran(cell, timed):
    write_kernel(1)
    shown = [cell(name, text) for name, text in CELLS.items()]
    assert "reproduced" in shown[-1] and len(written()) == 3
    return written()


@pytest.mark.parametrize(
    ("name", "text", "why"),
    [
        (None, "", "fill.cu has changed"),
        ("k", f"%%kernel fill VALUE=2\n{FILL}", "its code or its input has changed"),
        ("s", SETUP.replace("[1.0]", "[2.0]"), "its code or its input has changed"),
        ("w", f"1 / 0\n{SWEEP}", "its cell failed"),
        ("w", SWEEP.replace("n=sizes", "m=sizes"), "it did not finish"),
        ("other", BEGIN, "begun again"),
        ("second", f"%%kernel fill VALUE=2\n{FILL}", "has defined the kernel fill"),
    ],
)
def test_a_result_that_is_out_of_date_is_said_first_and_replaces_nothing(
    cell, ran, name, text, why
):
    if name == "second":
        cell("k", f"%%kernel fill VALUE=1\n{FILL}")
        cell("w", SWEEP)
    cell(name, text) if name else write_kernel(2)
    shown = cell("l", LAST)
    assert "out of date" in shown.splitlines()[0] and "right" not in shown
    assert why in shown or "was run again" in shown
    assert "Out of date, so nothing was written" in shown and written() == ran

    write_kernel(1)
    assert "reproduced" in [cell(name, text) for name, text in CELLS.items()][-1]


def test_a_parameter_that_changed_is_not_passed_off_as_the_one_that_ran(cell, ran):
    cell("p", PARAMETERS.replace("[2, 3]", "[3]"))
    assert "a parameter has changed" in cell("l", LAST) and written() == ran


def test_a_claim_from_before_its_sweep_was_run_again_is_out_of_date(cell, ran):
    cell("w", SWEEP)
    assert "the claim “It is level.”: it rests on the sweep" in cell("f", "lab.finish()")
    assert written() == ran


def test_cells_that_are_run_again_unchanged_leave_all_current(cell, ran):
    for name in "pksl":
        shown = cell(name, f"{CELLS[name]}\n# A comment is no edit.")
    assert "reproduced" in shown and "ut of date" not in shown


@pytest.mark.parametrize("named", [True, False])
def test_only_what_the_cells_now_say_is_kept(cell, timed, named):
    def run(name, text):
        return cell(name if named else None, text)

    write_kernel(2)
    assert "is wrong" in "".join(run(name, text) for name, text in CELLS.items())
    write_kernel(1)
    run("w", SWEEP.replace("sizes)", "[3, 4])"))
    assert "Wrote" in run("l", LAST.replace("It is level", "It is the same"))
    summary = Path("out/mine.md").read_text()
    assert "It is the same" in summary and "It is level" not in summary and "rong" not in summary
    assert [case.parameters["n"] for case in load(Path("out/mine.json")).cases] == [3, 4]


@pytest.mark.parametrize("named", [True, False])
def test_a_later_cell_may_define_the_same_names_for_another_sweep(cell, timed, named):
    write_kernel(1)
    cells = {name: CELLS[name] for name in "pbk"} | {"one": f"{SETUP}\n{SWEEP}"}
    cells["two"] = cells["one"].replace("gpukit.empty(n)", "gpukit.empty((n,))")
    cells["two"] = cells["two"].replace('"sizes"', '"others"')
    for _ in range(2):
        for name, text in cells.items():
            cell(name if named else None, text)
        assert "Wrote" in cell("l" if named else None, LAST)
        assert len(load(Path("out/mine.json")).cases) == 4


@pytest.mark.parametrize("named", [True, False])
def test_running_the_imports_again_costs_nothing(cell, timed, named):
    write_kernel(1)
    cells = CELLS | {"l": CLAIM, "b2": f"import math\n{BEGIN}", "h": "def helper(): pass"}
    for name, text in cells.items():
        cell(name[0] if named else None, text)
    shown = cell("f" if named else None, "lab.finish()")
    assert "in them: “sizes”" in shown and "It is level" in Path("out/mine.md").read_text()


def test_other_parameters_lose_no_claim_without_a_word(cell, ran):
    cell("p", PARAMETERS.replace("[2, 3]", "[3]"))
    cell("b", BEGIN)
    assert "the sweep “sizes”: a parameter has changed" in cell("f", "lab.finish()")
    cell("w", SWEEP)
    assert "the claim “It is level.”" in cell("f", "lab.finish()")
    assert "reproduced" in cell("l", LAST)


def test_a_cell_that_reuses_a_name_can_be_run_again_alone(cell, timed):
    write_kernel(1)
    cells = {name: CELLS[name] for name in "pbk"} | {"one": f"{SETUP}\n{SWEEP}"}
    cells["two"] = cells["one"].replace("empty(n)", "empty((n,))").replace('"sizes"', '"others"')
    for name in [*cells, "one", "two", "two", "one"]:
        cell(name, cells[name])
        assert "ut of date" not in cell("f", "lab.finish()")
    cell("k", f"%%kernel fill VALUE=2\n{FILL}")
    assert cell("f", "lab.finish()").count("- the sweep") == 2


def test_a_claim_that_is_reworded_in_colab_replaces_the_old_one(cell, ran):
    metadata = {"colab": {"cell_id": "l"}}
    kernel = SimpleNamespace(get_parent=lambda: {"metadata": metadata})
    follow(get_ipython())._kernel = kernel
    cell(None, LAST.replace("It is level", "It is the same").replace("about=1", "about=1.01"))
    summary = Path("out/mine.md").read_text()
    assert "It is the same" in summary and "It is level" not in summary


def test_one_version_of_a_kernel_may_be_swept_after_another(cell, timed):
    cells = {name: CELLS[name] for name in "pb"}
    for name, body in (("one", FILL), ("two", FILL.replace("{", "{ __syncthreads();"))):
        cells[f"kernel {name}"] = f"%%kernel fill VALUE=1\n{body}"
        cells[name] = SETUP + SWEEP.replace('"sizes"', repr(name))
    for _ in range(2):
        for name, text in cells.items():
            cell(name, text)
        assert "in them: “one”, “two”" in cell("f", "lab.finish()")


def test_a_second_kernel_cell_that_does_not_compile_outdates_the_sweep_until_it_does(cell, timed):
    cells = {name: CELLS[name] for name in "pb"}
    cells |= {"kernel": f"%%kernel fill VALUE=1\n{FILL}", "sweep": SETUP + SWEEP}
    for name, text in cells.items():
        cell(name, text)
    cell("other", "%%kernel fill\na syntax error")
    assert "Wrote" not in cell("f", "lab.finish()")
    cell("other", cells["kernel"])
    cell("sweep", cells["sweep"])
    assert "Wrote" in cell("f", "lab.finish()")


def test_old_times_can_be_read_and_say_that_they_are_old(cell, ran):
    Path("fill.cu").write_text("a syntax error")
    shown = cell("t", "table = results.table(); results.speedups('before', 'before')")
    assert shown.count("Out of date: the sweep “sizes”: fill.cu has changed") == 1
    assert set(cell.names["table"].result) == {"out of date"}


def test_under_autoreload_running_the_cell_clears_an_edit(cell, timed, monkeypatch):
    monkeypatch.syspath_prepend(".")
    write_kernel(1)
    Path("reloaded.py").write_text("def one():\n    return 1\n")
    cell("a", "%load_ext autoreload\n%autoreload 2\nimport reloaded")
    for name, text in CELLS.items():
        cell(name, text)
    Path("reloaded.py").write_text("def one():\n    return 1  # A comment.\n")
    assert "reloaded.py has changed" in cell("l", LAST)
    cell("w", SWEEP)
    assert "reproduced" in cell("l", LAST)


def test_an_empty_run_replaces_no_results(cell, ran):
    cell("other", BEGIN)
    assert "this run has no case" in cell("f", "lab.finish()") and written() == ran


def reanalyse(cell, **edits):
    parameters = PARAMETERS.replace('"gpu"', '"auto"').replace(
        'record: str = ""', "record: str = 'out'"
    )
    cells = CELLS | {"p": parameters.replace('= "out"', '= "again"')}
    for name, (old, new) in edits.items():
        cells[name] = cells[name].replace(old, new)
    return {name: cell(name, text) for name, text in cells.items()}


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("edit", "outcome"),
    [
        ({"s": ("empty(n)", "empty((n,))")}, "is right under the CPU emulator"),
        ({"s": ("or y}", 'or y, "mine": lambda: 1 / 0}')}, "mine failed"),
        ({"s": ("block=n", "block=1")}, "before is wrong"),
        ({"s": ("y = gpukit", "y = gpukid")}, "NameError"),
        ({"w": ("n=sizes", "n=[3, 7]")}, "is right under the CPU emulator"),
        ({"k": (KERNEL, f"%%kernel fill VALUE=2\n{FILL}")}, "before is wrong"),
    ],
)
def test_an_edited_trial_gets_no_times_from_the_record_and_is_checked(cell, ran, edit, outcome):
    shown = reanalyse(cell, **edit)
    assert shown["w"].startswith("The sweep “sizes” was edited") and outcome in shown["w"]
    statuses = cell.names["results"].table().set_index("n").status
    assert "timed" not in set(statuses[[7] if "w" in edit else [2, 3]])
    assert "**EDITED**" in Path("again/mine.md").read_text().splitlines()[2]


def test_a_list_counts_as_the_user_left_it_and_not_as_measuring_did():
    variants, visited = ["a", "b"], []

    def setup():
        visited.append(list(variants))

    digests = code_digest.Portable((), str)
    first = digests.of(setup)
    with digests.measuring(setup):
        setup()
    assert digests.of(setup) == first
    variants.remove("b")
    assert digests.of(setup) != first


def test_comments_and_layout_are_no_edit(cell, ran):
    layout = (
        "    y = gpukit.empty(n)",
        '    """Why."""\n\n    y = gpukit.empty(\n        n,  # Sic.\n    )',
    )
    shown = reanalyse(cell, s=layout)
    assert "edited" not in "".join(shown.values()) and "reproduced" in shown["l"]


@pytest.mark.emulator
def test_an_edit_that_would_keep_the_emulator_for_ever_is_stopped(cell, ran, monkeypatch):
    monkeypatch.setattr(replay, "MAX_SECONDS_PER_SWEEP", 0.3)
    shown = reanalyse(cell, s=("    y =", "    while True: pass\n    y ="))
    assert "did not finish it in 0.3 s" in shown["w"]


def test_the_command_for_the_report_has_the_parameters_on_the_screen(cell, ran):
    command = reanalyse(cell, p=("[2, 3]", "[3]"))["l"].splitlines()[-1]
    words = "gpukit run mine.ipynb --out again -p record again/mine.json -p sizes [3]"
    assert shlex.split(command) == words.split()


def test_a_module_that_was_edited_and_not_imported_again_is_out_of_date(cell, timed, monkeypatch):
    monkeypatch.syspath_prepend(".")
    write_kernel(1)
    Path("own_setup.py").write_text(f"import gpukit\n{KERNEL}\n{SETUP}")
    for name, text in (CELLS | {"s": "from own_setup import setup"}).items():
        assert "ut of date" not in cell(name, text)
    Path("own_setup.py").write_text("")
    cell("w", SWEEP)
    assert "own_setup.py has changed since it was imported" in cell("l", LAST)


def test_no_path_of_this_machine_is_written(cell, timed, tmp_path):
    places = ["/home/somebody/my data/x", "/mnt/x", "/srv/other/x", str(tmp_path / "in here" / "x")]
    cell("p", f"{PARAMETERS}\ndata: str = {places[0]!r}")
    cell("b", BEGIN)
    work = "lambda file: gpukit.Trial({'a': lambda: open(file)})"
    cell("w", f"found = lab.sweep('files', {work}, file={places})")
    cell("o", f"lab.observe('seen', lambda: {{'in': 'It is in {places[2]}.'}})")
    assert "Wrote" in cell("l", "lab.finish()")
    text = b"".join(written().values()).decode()
    assert not [each for each in ("/home", "somebody", "/mnt", "/srv", "/tmp") if each in text]
    assert [len(cell.names["found"].where(file=each)) for each in places] == [1] * 4


SCRATCH = """
import os, subprocess, tempfile

def setup(n):
    with tempfile.NamedTemporaryFile() as single, tempfile.TemporaryDirectory() as folder:
        for name in (single.name + ".o", folder + "/built", "moved"):
            subprocess.run(["cp", "fill.cu", name])
            open(name).read()
        os.remove(single.name + ".o")
        os.replace("moved", "kept")
    y = gpukit.empty(n)
    works = {"before": lambda: fill(y, grid=1, block=n) or y}
    return gpukit.Trial(works, gpukit.matches([1.0] * n))
"""


def test_a_compilers_temporary_files_do_not_make_a_result_out_of_date(cell, timed):
    write_kernel(1)
    shown = [cell(name, text) for name, text in (CELLS | {"s": SCRATCH}).items()]
    assert "reproduced" in shown[-1] and len(written()) == 3
