"""Each side of a race runs its own revision, and a race of a revision against itself says so."""

import functools
import os
import subprocess
from pathlib import Path

import pytest

import gpukit
from gpukit import digests, files
from gpukit.errors import UsageError
from gpukit.lab import display
from gpukit.measure.race import verify

FILL = "__global__ void fill(float* y) { const int where = threadIdx.x; y[where] = VALUE; }\n"
LAUNCH = "#include <assert.h>\nvoid run(float* y) { assert(y); fill<<<1, 1>>>(y); }\n"
BY_FILE = """import gpukit, pathlib
kernel = gpukit.Kernel(%s, "fill", VALUE=1)
def run(y): kernel(y, grid=1, block=1)
"""


@pytest.fixture
def race(monkeypatch):
    """Races what ``make`` gives for the folders of two revisions, and gives the summary."""
    ended = []
    monkeypatch.setattr(display, "end", lambda summary, *_: ended.append(summary))

    def race(make, before="HEAD", after=None):
        def setup():
            y = gpukit.empty(1)
            sides = {"before": make(gpukit.revision(before)), "after": make(gpukit.revision(after))}
            if make is in_a_process:
                return gpukit.Trial(sides, check="before")
            works = {name: lambda run=run: (run(y), y)[1] for name, run in sides.items()}
            return gpukit.Trial(works, check="before")

        lab = gpukit.Experiment("mine", {"out": "../out"})
        lab.sweep("one", setup)
        lab.finish()
        return ended[-1]

    return race


def outcomes(summary):
    return [each.outcome for each in summary.problems]


BENCH = """import gpukit
def case():
    from pkg.op import run
    y = gpukit.empty(1)
    return lambda: (run(y), y)[1]
"""


def in_a_process(folder):
    Path("../bench.py").write_text(BENCH)
    return gpukit.isolated("../bench.py:case", folder)()


def launcher(folder):
    return gpukit.Module(folder / "k.cu", include=[folder / "common"]).function("run")


def test_a_header_of_the_work_tree_is_refused_by_its_name(git, race):
    git.commit({"k.cu": f"#include <v.h>\n{FILL}{LAUNCH}", "common/v.h": "#define VALUE 1"})
    Path("common/v.h").write_text("#define VALUE 2")
    with pytest.raises(UsageError, match=r"HEAD \(\w+\) reads the work tree's common/v.h"):
        race(lambda folder: gpukit.Module(folder / "k.cu", flags=["-Icommon"]).function("run"))
    summary = race(launcher)
    assert outcomes(summary) == ["wrong"] and "+#define VALUE 2" in summary.diff


@pytest.mark.parametrize("origin", ['"k.cu"', 'open("k.cu").read()'])
def test_a_revisions_python_finds_its_own_kernel(git, race, origin):
    git.commit({"k.cu": FILL, "pkg/op.py": BY_FILE % origin})
    Path("k.cu").write_text(FILL.replace("VALUE", "2"))
    summary = race(in_a_process)
    assert outcomes(summary) == ["wrong"] and "y[where] = 2" in summary.diff


# One copy of a number can be quicker than an empty launch, which would put its time in doubt.
SET = "[y.set(numpy.float32([VALUE])) for _ in range(8)]"


@pytest.mark.parametrize("name", ["H100.json", "H100.log"])
def test_an_untracked_file_is_part_of_the_change(git, race, name):
    op = "import numpy, glob\nVALUE = 1 + sum(float(open(n).read()) for n in glob.glob('H100.*'))"
    git.commit({"pkg/op.py": f"{op}\ndef run(y): {SET}"})
    Path(name).write_text("2")
    summary = race(in_a_process)
    assert outcomes(summary) == ["wrong"] and f"{name} is untracked" in summary.diff


@pytest.mark.parametrize("folder", ["my-packages", "dist-packages"])
def test_a_project_under_a_folder_named_packages_is_no_library(git, race, monkeypatch, folder):
    op = f"import numpy\nfrom mine import VALUE\ndef run(y): {SET}"
    git.commit({"pkg/op.py": op, f"{folder}/mine.py": "VALUE = 1"})
    Path(folder, "mine.py").write_text("VALUE = 2")
    monkeypatch.setenv("PYTHONPATH", str(Path(folder).resolve()), prepend=os.pathsep)
    with pytest.raises(UsageError, match=rf"the work tree's {folder}/mine\.py"):
        race(in_a_process)


def test_a_side_may_transpose_a_weight_beside_a_large_tracked_file(git):
    bench = """import gpukit, numpy, op
def case():
    open(__file__.replace("bench.py", "weights.bin")).close()
    x, weight = numpy.random.rand(2, 4, 4)
    return gpukit.Trial({"work": op.product}, args=[x, op.pack(weight)])
"""
    Path("weights.bin").write_bytes(bytes(digests.MAX_HASHED_BYTES + 1))
    git("add", "weights.bin")
    git.commit({"bench.py": bench, "op.py": "pack = lambda w: w\nproduct = lambda x, w: x @ w"})
    Path("op.py").write_text("pack = lambda w: w.T.copy()\nproduct = lambda x, w: x @ w.T")
    sides = {n: gpukit.isolated("bench.py:case", gpukit.revision(n))() for n in ("HEAD", "")}
    race, _ = verify(gpukit.Trial({"before": sides["HEAD"], "after": sides[""]}, check="before"))
    assert race["after"].result == "right"


def test_the_cache_is_bounded_and_keeps_what_is_in_use(tmp_path):
    folders = [tmp_path / f"build{number}" for number in range(files.MAX_KEPT + 9)]
    in_use = []
    for number, folder in enumerate(folders):
        held = files.hold_in_cache(folder)
        os.utime(held.name, (number, number))
        folder.mkdir()
        in_use.append(held) if number < 3 else held.close()
    assert [each.exists() for each in folders] == [True] * 3 + [False] * 5 + [True] * 17


SOURCE = f"#define VALUE 1\n{FILL}{LAUNCH}"


@pytest.mark.parametrize(
    ("files", "before", "why"),
    [
        ({}, "HEAD", "no file that was used differs"),
        ({"unused.h": "#define VALUE 2"}, "HEAD", "no file that was used differs"),
        ({"k.cu": SOURCE.replace("where", "place") + "// More."}, "HEAD", "the same machine code"),
        ({"k.cu": SOURCE.replace("<<<1", "<<<2")}, "", "before and after are the same code"),
        ({"k.cu": SOURCE.replace("<<<1", "<<<2")}, "HEAD", None),
    ],
)
def test_a_revision_that_is_raced_against_itself_says_so_first(git, race, files, before, why):
    git.commit({"k.cu": SOURCE, "common/none.h": "", "unused.h": ""})
    for name, text in files.items():
        Path(name).write_text(text)
    summary = race(launcher, before)
    assert summary.sound == (why is None)
    if why:
        assert str(summary).startswith("NO CHANGE") and why in str(summary).splitlines()[0]
        assert "**NO CHANGE**" in Path("../out/mine.md").read_text().splitlines()[2]


def test_two_sides_that_both_fail_are_not_called_the_same(git, race):
    git.commit({"k.cu": SOURCE, "common/none.h": ""})
    Path("k.cu").write_text(SOURCE.replace("<<<1", "<<<2"))
    summary = race(lambda folder: functools.partial(launcher(folder), "one too many"))
    assert set(outcomes(summary)) == {"failed"}


@pytest.mark.slow
def test_nvcc_gives_the_same_machine_code_only_for_the_same_code(git, nvcc):
    private = f"namespace {{ {FILL.replace('y[where]', 'assert(y); y[where]')} }}\n"
    text = "#include <assert.h>\n#define VALUE 1\n" + private + LAUNCH
    text += "const char* home() { return __builtin_FILE(); }\n"
    git.commit({"k.cu": text})
    edits = [
        text,
        text.replace("where", "place"),
        text.replace("E 1", "E 2"),
        text.replace("<1", "<2"),
    ]

    def code(name):
        module = gpukit.Module(gpukit.revision(name) / "k.cu", arch="sm_80")
        return module._built().machine_code[1]

    found = [Path("k.cu").write_text(each) and code(None) for each in edits]
    assert code("HEAD") == found[0] == found[1] and len(set(found)) == 3


def test_an_untracked_module_is_named_and_never_shown(git, race):
    op = "import numpy\ntry: import local_settings\nexcept ImportError: pass\n"
    op += f"VALUE = 1\ndef run(y): {SET}"
    git.commit({"pkg/op.py": op})
    Path("local_settings.py").write_text("KEY = 'hunter2'")
    summary = race(in_a_process)
    assert summary.private == ["work tree:local_settings.py"]
    assert "local_settings.py" in summary.diff and "hunter2" not in summary.model_dump_json()


def test_the_merge_base_is_where_the_change_began(git):
    def base(**options):
        return (gpukit.revision("merge-base", **options) / "a").read_text()

    git.commit({"a": "old"})
    git("branch", "master")
    git.commit({"a": "fork"})
    assert base() == "fork"
    git("checkout", "-qb", "feature")
    git.commit({"a": "one"})
    git.commit({"a": "two"})
    git("checkout", "-q", "main")
    git.commit({"a": "later"})
    assert (base(), base(of="feature")) == ("later", "fork")
    git("update-ref", "refs/remotes/origin/main", "main~")
    assert base() == "fork"
    git("checkout", "-q", "feature")
    assert base() == "fork"


def test_a_folder_is_mended_and_a_submodule_filled_in_later(git, tmp_path):
    Path("lib").mkdir()
    git("-C", "lib", "init", "-q")
    Path("lib/a.h").write_text("header")
    git("-C", "lib", "add", "-A")
    git("-C", "lib", "commit", "-qm", "A header")
    git("update-index", "--add", "lib")
    git.commit({"b.txt": str(tmp_path)})
    Path("lib").rename(tmp_path / "away")
    folder = gpukit.revision("HEAD")
    assert not (folder / "lib" / "a.h").exists()
    (tmp_path / "away").rename("lib")
    (folder / "b.txt").write_text("spoilt")
    folder = gpukit.revision("HEAD")
    assert [(folder / n).read_text() for n in ("lib/a.h", "b.txt")] == ["header", str(tmp_path)]


@pytest.fixture(params=[None, pytest.param("sm_80", marks=pytest.mark.slow)])
def arch(request):
    if request.param:
        request.getfixturevalue("nvcc")
    return request.param


def test_an_edit_to_a_system_header_or_a_library_is_built_in(tmp_path, monkeypatch, arch):
    monkeypatch.chdir(tmp_path)
    Path("vendor").mkdir()
    Path("a.cu").write_text("#include <h.h>\nint value() { return H + linked(); }")

    def value(header, library):
        Path("vendor/h.h").write_text(
            f"#pragma GCC system_header\nint linked();\n#define H {header}"
        )
        Path("h.cpp").write_text(f"int linked() {{ return {library}; }}")
        subprocess.run("g++ -c -fPIC h.cpp && ar rcs vendor/libh.a h.o", shell=True, check=True)
        return function() if function else None

    def made():
        flags = ["-isystem", "vendor", "-Lvendor", "-lh"]
        return gpukit.Module("a.cu", flags=flags, arch=arch).function("value")

    function = None
    value(1, 10)
    function = made()
    assert [function(), value(2, 10), value(2, 20), made()()] == [11, 12, 22, 22]


def test_a_second_shared_library_of_one_name_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.cu").write_text("int linked();\nint value() { return linked(); }")

    def value(number):
        Path("h.cpp").write_text(f"int linked() {{ return {number}; }}")
        subprocess.run("g++ -shared -fPIC h.cpp -o libtwice.so", shell=True, check=True)
        return gpukit.Module("a.cu", flags=["-L.", "-ltwice"]).function("value")()

    assert value(1) == 1
    with pytest.raises(gpukit.CompileError, match=r"another libtwice\.so is already loaded"):
        value(2)
