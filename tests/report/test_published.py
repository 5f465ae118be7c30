"""The pages in reports/, as they are committed."""

import functools
from urllib.parse import urlsplit

import pytest
from bs4 import BeautifulSoup

import gpukit
from gpukit import files
from gpukit.report import across, export

HOME = files.PUBLISHED.resolve().parent
FOLDERS = [HOME / "h100", HOME / "h200"]
each_gpu = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


@functools.cache
def parsed(path):
    return BeautifulSoup(path.read_text(), "html.parser")


def test_the_page_across_gpus_has_every_claim_of_the_published_runs():
    page = parsed(HOME / "across.html")
    assert page.text == BeautifulSoup(across.page(FOLDERS, HOME), "html.parser").text
    links = {link["href"] for link in page.find_all("a")}
    for folder in FOLDERS:
        for name, summary in export.reports_in(folder).items():
            assert {f"{folder.name}/{name}#{each.anchor}" for each in summary.verdicts} <= links


def test_every_link_among_the_pages_leads_somewhere():
    pages = sorted(path for folder in (HOME, *FOLDERS) for path in folder.glob("*.html"))
    ids = {page: {"", *(tag["id"] for tag in parsed(page).find_all(id=True))} for page in pages}
    reached = set()
    for page in pages:
        links = {urlsplit(link["href"]) for link in parsed(page).find_all("a", href=True)}
        for link in (link for link in links if not link.scheme):
            target = (page.parent / link.path).resolve() if link.path else page
            assert link.fragment in ids[target], (page, link)
            if target != page:
                reached.add(target)
    assert reached == set(pages)


@each_gpu
def test_each_verdict_leads_to_its_own_numbers(folder):
    reports = export.reports_in(folder)
    assert len(reports) == len(list((files.ROOT / "notebooks").glob("*.ipynb")))
    for name, summary in reports.items():
        for verdict in summary.verdicts:
            text = parsed(folder / name).find(id=verdict.anchor).text
            assert verdict.claimed in text and verdict.number in text


def test_the_readmes_race_has_the_published_output():
    race = gpukit.load("softmax_dims")["discussed"].one(shape=(128, 1000, 1000), axis=1)
    output = f"{race.time('composed')} {race.time('tuned')}\n{race.speedup('tuned', 'composed')}"
    assert f"```text\n{output}\n```" in (files.ROOT / "README.md").read_text()


@each_gpu
def test_an_index_has_the_answers_in_under_900_words(folder):
    body = BeautifulSoup(files.index_in(folder).read_text(), "html.parser").body
    for folded in body.find_all("details"):
        folded.decompose()
    assert len(body.get_text(" ").split()) < 900
    assert all(summary.reply in body.text for summary in export.reports_in(folder).values())


@each_gpu
def test_a_run_opens_by_the_name_of_its_gpu(folder):
    run = gpukit.load(f"{folder.name}/maxout_parallelism")
    assert folder.name.upper() in run.machine.gpu


def test_one_call_plots_a_sweep_on_both_gpus():
    case = {"shape": (128, 1000, 1000)}
    here = gpukit.load("softmax_dims")["peers"].where(**case)
    there = gpukit.load("h200/softmax_dims")["peers"]
    panels = {axes.get_title(): axes for axes in here.plot("axis", H200=there).axes}
    assert list(panels) == ["from this run", "from H200"]
    for axes, sweep in zip(panels.values(), (here, there.where(**case)), strict=True):
        drawn = {us for line in axes.lines for us in line.get_ydata()}
        assert {each.time("tuned").value for each in sweep} <= drawn
