import itertools
import xml.dom.minidom

import pandas as pd
import pytest

import gpukit
from gpukit import figures, files
from gpukit.errors import GpukitError, RecordError
from gpukit.plots import style
from gpukit.results.race import Race
from gpukit.results.record import Case
from gpukit.results.sweep import Sweep
from gpukit.results.timing import NotMeasured, Timing

LONG = "a name of ninety characters " * 3 + "really"


def sweep_of(names=("_old", LONG), **axes):
    def timings(number):
        return {
            n: Timing(status="timed", checked=True, samples=[number + len(n)] * 12) for n in names
        }

    every = enumerate(itertools.product(*axes.values()))
    return Sweep(
        [
            Case(sweep="s", parameters=dict(zip(axes, v, strict=True)), timings=timings(n))
            for n, v in every
        ]
    )


def points(figure):
    return [[len(line.get_xdata()) for line in axes.lines] for axes in figure.axes]


@pytest.mark.parametrize(
    "values",
    [
        [0, 1, 2],
        [-1, 1.5],
        ["float16", "$x$"],
        [[2, 3], [4, 5, 6]],
        [True, False],
        [None, 3],
        [1, 1000],
    ],
    ids=str,
)
def test_any_parameter_can_be_plotted_and_no_case_is_lost(values):
    figure = sweep_of(x=values).plot("x")
    assert points(figure) == [[len(values)] * 2]
    assert xml.dom.minidom.parseString(style.as_svg(figure))
    low, high = figure.axes[0].get_xlim()
    assert all(low <= x <= high for x in figure.axes[0].lines[0].get_xdata())
    shown = [" ".join(text.get_text().split()) for text in figure.legends[0].texts]
    assert shown == ["_old", LONG]


def test_other_parameters_get_panels_or_else_no_lines():
    figure = sweep_of(n=[1, 10, 100], axis=[0, 1], fixed=[5]).plot("n")
    assert points(figure) == [[3, 3]] * 2
    assert [axes.get_title() for axes in figure.axes] == ["axis 0", "axis 1"]
    (axes,) = sweep_of(n=[1, 10], other=range(20)).plot("n").axes
    assert [(len(line.get_xdata()), line.get_linestyle()) for line in axes.lines] == [
        (40, "None")
    ] * 2
    with pytest.raises(ValueError, match="Did you mean axis"):
        sweep_of(axis=[0]).plot("axes")


def test_long_values_without_spaces_are_told_apart():
    values = ["x" * 50 + "1", "x" * 50 + "2"]
    (axes,) = sweep_of(path=values).plot("path").axes
    assert [label.get_text().replace("\n", "") for label in axes.get_xticklabels()] == values


def test_a_sweep_that_only_observed_says_that_it_has_no_times():
    with pytest.raises(NotMeasured, match="nothing was timed"):
        gpukit.load("crf_gpu_utilization")["timeline"].plot("batch")


def test_bars_keep_a_name_with_an_underscore():
    figure = figures.bars(sweep_of(n=[1]).times(), ["n"], "us", title="Bars")
    assert figure.legends[0].texts[0].get_text().strip() == "_old"
    style.as_svg(figure)


def test_a_stored_run_by_name_path_or_folder():
    run = gpukit.load("softmax_dims")
    assert "grid" in run.sweeps and run._ipython_key_completions_() == run.sweeps
    assert "H100" in repr(run) and "cudnn" in run._repr_html_()
    assert len(run["grid"].where(axis=0).plot("shape").axes) == 1
    timed = [name for name in run.sweeps if any(case.timings for case in run[name])]
    assert list(dict.fromkeys(run.table().sweep)) == timed
    assert gpukit.load(files.PUBLISHED / "softmax_dims.json").sweeps == run.sweeps
    every = gpukit.load(files.PUBLISHED)
    assert len(every["softmax_dims/grid"]) == len(run["grid"]) and len(every.table()) > len(
        run.table()
    )
    with pytest.raises(KeyError, match="Did you mean grid"):
        run["gird"]
    with pytest.raises(RecordError, match="Did you mean softmax_dims"):
        gpukit.load("softmax")


def test_an_error_in_jupyter_is_its_message(capsys):
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell()
    result = shell.run_cell("import gpukit.errors as e; raise e.CompileError('one\\ntwo')")
    assert isinstance(result.error_in_exec, GpukitError)
    assert capsys.readouterr().out.split() == ["CompileError:", "one", "two"]


@pytest.mark.parametrize(
    ("asked", "message"),
    [("['grid'].where(axis=7).plot('shape')", "no such case"), ("['gird']", "Did you mean grid")],
)
def test_what_a_run_lacks_is_one_line_in_jupyter(capsys, asked, message):
    from IPython.core.interactiveshell import InteractiveShell

    InteractiveShell().run_cell(f"import gpukit; gpukit.load('softmax_dims'){asked}")
    (line,) = capsys.readouterr().out.splitlines()
    assert message in line


def test_a_listing_takes_the_lines_between_its_marks_and_cannot_close_its_fence(tmp_path):
    (path := tmp_path / "k.cu").write_bytes(
        b"\xef\xbb\xbfone\r\ntwo // ```\r\n<b>three\r\nfour\r\n"
    )
    shown = gpukit.figures.source(path, "two", "four").data
    assert shown.splitlines()[2:] == ["two // ```", "<b>three", "````"]
    with pytest.raises(ValueError, match="no line with 'five'"):
        gpukit.figures.source(path, end="five")


def test_a_table_of_untimed_cases_shows_no_empty_columns():
    untimed = {"one": Timing(status="checked", checked=True)}
    shown = Race(timings=untimed)._repr_html_()
    assert "right" in shown and "µs" not in shown and "None" not in shown
    assert (
        "time (µs)" in Race(timings={"one": Timing(status="timed", samples=[1] * 12)})._repr_html_()
    )


def test_a_category_has_one_mark_whichever_others_are_drawn():
    def marks(values):
        bands = pd.cut(values, [0, 1, 2, 3], labels=["low", "middle", "high"])
        table = pd.DataFrame({"x": values, "y": values, "band": bands})
        (axes,) = figures.points(table, "x", "y", title="Bands", hue="band").axes
        return {each.get_label(): each[0].get_marker() for each in axes.containers}

    assert marks([3, 2]).items() < marks([1, 2, 3]).items()


def test_colours_that_have_run_out_are_used_again_evenly():
    colours = list(style.palette(f"variant {n}" for n in range(18)).values())
    assert {colours.count(colour) for colour in colours} == {2}


def test_the_choice_that_an_ambiguous_case_suggests_is_enough():
    sweep = gpukit.load("layernorm_block_size")["block sizes"].where(rows=64)
    with pytest.raises(gpukit.errors.UsageError, match="choose one") as refusal:
        sweep.speedup("cap 512", over="cap 256")
    choice = eval(f"dict({str(refusal.value).partition('as with ')[2]})")
    assert sweep.speedup("cap 512", over="cap 256", **choice).value > 0
