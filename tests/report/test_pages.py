import base64
import re
import shutil

import nbformat
import numpy as np
import pytest
from bs4 import BeautifulSoup

from gpukit import files
from gpukit.cli import main
from gpukit.report import export, macro
from gpukit.report.export import as_html
from gpukit.results.claims import outcome_of
from gpukit.results.statistics import Estimate
from tests.test_cli import gpukit, in_view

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


@pytest.mark.parametrize(("about", "low", "high"), [(10, 5.6, 18), (1.1, 1.07, 1.13)])
def test_the_rule_beside_the_table_is_the_one_that_judges(about, low, high):
    assert f" {about}×" in macro("verdict_key")() and f"{low}× to {high}×" in macro("verdict_key")()
    values = np.geomspace(1, 30, 5000)
    reproduced = [
        v for v in values if outcome_of(Estimate(v, v, v), about, None, None) == "reproduced"
    ]
    assert (reproduced[0], reproduced[-1]) == pytest.approx((low, high), rel=0.015)


ARTICLE = {
    "parameters": "",
    "": """
import gpukit, pandas as pd, seaborn as sns
lab = gpukit.Experiment("mine", globals())
table = pd.DataFrame({"x": [1, 2, 1, 2], "us": [3, 4, 5, 6], "side": list("aabb")})
lab.show(lambda: sns.lineplot(table, x="x", y="us").set_title("Shown first").axes)
lab.claim("1. One.", lambda: gpukit.Estimate(2, 2, 2), about=2, assuming="a size")""",
    "main": """
grid = sns.relplot(table, x="x", y="us", hue="side", col="side")
grid.figure.suptitle("<The answer>")
lab.show(lambda: grid)
lab.claim("2. Two.", lambda: gpukit.Estimate(1, 1, 1), about=2)""",
    "notebook-only": "print('Try this')",
    "appendix": "lab.show(lambda: 'A detail.'); lab.answer(lambda _: 'Half holds.'); lab.finish()",
}


@pytest.mark.emulator
@pytest.mark.slow
def test_tags_arrange_a_report_and_each_claim_leads_to_the_figure_before_it(tmp_path):
    cells = [nbformat.v4.new_markdown_cell("# Mine\n\nSaid in [a project](https://example.com/1).")]
    for tag, code in ARTICLE.items():
        cells.append(nbformat.v4.new_code_cell(code, metadata={"tags": [tag] if tag else []}))
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "mine.ipynb")
    run = gpukit("run", tmp_path / "mine.ipynb", "--out", tmp_path / "out")
    assert run.returncode == 0, run.stderr

    page = BeautifulSoup((tmp_path / "out" / "mine.html").read_text(), "html.parser")
    captions = [each.text for each in page.find_all("figcaption")]
    assert captions == ["Figure 1. <The answer>", "Figure 2. Shown first"]
    assert len(page.find_all("source")) == 2  # Each is laid out again for a phone.
    assert [row.a["href"] for row in page.select("tr[id^=claim]")] == ["#figure-2", "#figure-1"]
    assert "Try this" not in page.text
    assert all(
        words in page.text and words not in in_view(page) for words in ("A detail", "a size")
    )

    (row,) = BeautifulSoup((tmp_path / "out" / "index.html").read_text(), "html.parser")("article")
    assert row.img["src"] == page.img["src"] and row.find(href="https://example.com/1")
    assert all(words in row.text for words in ("One.", "Half holds.", "1 contradicted"))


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
    assert re.search(r"1 of\s+2 claims. Another 4 cannot", (tmp_path / "across.html").read_text())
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
