import base64
import re
import shutil

import nbformat
import pytest

from gpukit import files
from gpukit.cli import main
from gpukit.report import export, tracks
from gpukit.report.prose import as_html
from gpukit.results.claims import judge
from gpukit.results.statistics import Estimate

PIXELS = base64.b64encode(b"not really pixels").decode()


def test_images_and_tex_are_inside_the_page(tmp_path):
    (tmp_path / "mon dessin.png").write_bytes(base64.b64decode(PIXELS))
    text = r"""![pasted](attachment:image.png) ![local](mon%20dessin.png) <img src='mon dessin.png'>
![gone](gone.png) ![far](https://example.com/a.png) $\frac{n}{p}$ and `$code$`

$$a < b \text{<script>x</script>}$$ $\frac{$"""
    cell = nbformat.v4.new_markdown_cell(text, attachments={"image.png": {"image/png": PIXELS}})
    page = export.page(
        nbformat.v4.new_notebook(cells=[cell]), tmp_path / "a.ipynb", "", tmp_path / "i"
    )
    assert page.count(f"data:image/png;base64,{PIXELS}") == page.count("<img") == 3
    assert "<mfrac>" in page and "$code$" in page and "gone.png is missing" in page
    assert "<script>" not in page and r"\frac{n}" not in page


def test_a_file_that_is_no_image_stays_out(tmp_path):
    (tmp_path / "secret.txt").write_text("secret")
    assert "data:" not in as_html("![](secret.txt) ![](attachment:none.png)", tmp_path)


@pytest.mark.parametrize(
    "claimed",
    [{"about": 4.7}, {"about": 0.6}, {"about": 1}, {"below": 2}, {"about": 0.8, "share": True}],
    ids=str,
)
def test_the_band_that_is_drawn_is_where_a_claim_is_reproduced(claimed):
    for value in [0.05 * 1.03**n for n in range(100 if "share" in claimed else 200)]:
        verdict = judge(
            "", lambda v=value: Estimate(v, v, v), claimed_on="", measured_on="", **claimed
        )
        (low, high), ((scale, _),) = tracks.region(verdict), tracks.by_scale([verdict])
        assert (low < value < high) == (verdict.outcome == "reproduced")
        assert 0 < scale.at(value) < 100 and 1 <= len(scale.ticks) <= 8


def across(capsys, *folders):
    with pytest.raises(SystemExit) as stop:
        main(["across", *map(str, folders[1:]), "--out", str(folders[0])])
    return stop.value.code, capsys.readouterr().err


def test_claims_across_gpus(tmp_path, capsys):
    """The second GPU is made up, by editing a page's summary."""
    page = (files.PUBLISHED / "maxout_parallelism.html").read_text()
    other = page.replace("NVIDIA H100 80GB HBM3", "<b>Other").replace(
        "larger than claimed", "reproduced"
    )
    for name, text in {"one": page, "two": other}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "maxout_parallelism.html").write_text(text)
        shutil.copy(files.PUBLISHED / "maxout_parallelism.json", tmp_path / name)
    assert across(capsys, tmp_path, tmp_path / "one", tmp_path / "two")[0] == 0
    text = (tmp_path / "across.html").read_text()
    assert re.search(r"differ for 1 of\s+3 claims", text) and "<b>Other" not in text
    differing, agreeing = text.split("<h2>Verdicts that agree")
    assert "1. A thread per output" in differing and "1. A thread per output" not in agreeing
    for folder in ("one", "two"):
        (anchor,) = re.findall(rf'href="{folder}/maxout_parallelism.html#(.+?)"', differing)
        assert f'id="{anchor}"' in page and f'href="{folder}/index.html"' in differing
    assert "cannot be compared" not in text

    (tmp_path / "two" / "maxout_parallelism.html").write_text(
        other.replace("contradicted", "inconclusive")
    )
    shutil.copy(files.PUBLISHED / "lstm_backward.html", tmp_path / "one")
    assert across(capsys, tmp_path, tmp_path / "one", tmp_path / "two")[0] == 0
    assert re.search(r"1 of\s+2 claims. Another 7 cannot", (tmp_path / "across.html").read_text())
    status, message = across(capsys, tmp_path, tmp_path / "one", tmp_path / "none")
    assert status == 2 and "holds no report" in message


def digest_of(label):
    return rf'("{label}": ")\w', r"\1-"


@pytest.mark.parametrize(
    ("end", "edit", "reason"),
    [
        ("json", digest_of("kernels/maxout/per_row.cu"), "runs: kernels/maxout/per_row.cu."),
        ("json", digest_of("kernels/measure/timer.cu"), ""),
        ("json", (r'"kernels/maxout/tuned.cu"', '"kernels/maxout/other.cu"'), ""),
        ("json", (r'("code":")\w', r"\1-"), "set-ups differ between the runs"),
        ("json", (r'("created": ")\d', r"\g<1>1"), "is not beside its report"),
        ("json", (r"(?s).+", ""), "is not beside its report"),
        ("html", (r'(\\"cold\\":)true', r"\1false"), "parameters differ between the runs: cold."),
        ("html", (r'(\\"seed\\":)\d', r"\g<1>7"), ""),
    ],
)
def test_only_runs_of_the_same_work_are_set_side_by_side(tmp_path, capsys, end, edit, reason):
    folders = [tmp_path / name for name in ("one", "two", "three")]
    for folder in folders:
        folder.mkdir()
        for path in files.PUBLISHED.glob("maxout_parallelism.*"):
            shutil.copy(path, folder)
    edited = folders[-1] / f"maxout_parallelism.{end}"
    text, edits = re.subn(*edit, edited.read_text())
    assert edits
    edited.write_text(text)

    assert across(capsys, tmp_path, *folders)[0] == 0
    page = (tmp_path / "across.html").read_text()
    assert reason in page and ("had to be" in page) == bool(reason)
    assert ("1. A thread per output" in page) == ("verdicts differ for 0" in page) == (not reason)
