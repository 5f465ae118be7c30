import json
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest

from gpukit.cli import main
from gpukit.errors import UsageError
from gpukit.parameters import convert, declared, read_file
from gpukit.run import execution, notebooks
from tests.test_cli import notebook
from tests.test_jupyter import papermill

CELL = """
sizes: list[int] = [1]  # annotated
shapes: list[list[int]] = [[1, 2]]
peers: list[str] = []
cold: bool = True
count: int = 1
share: float = 0.5
label: str = ""
guessed = [1, 2]
anything = None
computed: list[int] = [2**20]
count = 2
shape: tuple = (2, 3)
pair: tuple[int, float] = (2, 3)
any_length: Tuple[int, ...] = (2,)
untyped = (2, 3)
tag: str | None = None
limit: Optional[int] = None
way: Literal["up", "down", 3] = "up"
positive: NonEmpty[Size] = [1]
folder = Path("data")
files: list[pathlib.Path] = []
release = os.getenv("RELEASE")
width = count * 8
options = {"tile": 8}
weights: np.ndarray = np.ones(3)
"""


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        *[("sizes", text, [1, 64]) for text in ("[1,64]", "1,64", " 1, 64 ", "(1, 64)", (1, "64"))],
        *[("sizes", one, [64]) for one in ("64", 64, 64.0)],
        ("sizes", "1e3,2.5e3", [1000, 2500]),
        ("sizes", "010", [10]),
        ("sizes", "[]", []),
        ("shapes", "4,5", [[4, 5]]),
        ("shapes", "[[4,5]]", [[4, 5]]),
        ("shapes", "(4,5),(6,7)", [[4, 5], [6, 7]]),
        ("peers", "torch,torch.compile", ["torch", "torch.compile"]),
        ("peers", "no,1.10", ["no", "1.10"]),
        ("peers", "", []),
        *[("cold", text, True) for text in ("true", "True", True)],
        ("cold", "False", False),
        ("count", "1e3", 1000),
        ("share", "1e-3", 0.001),
        ("label", "=1+1", "=1+1"),
        ("label", "1e3", "1e3"),
        ("guessed", "3", [3]),
        ("computed", "3", [3]),
        ("anything", "[1, true]", [1, True]),
        *[
            (name, text, (4, 5))
            for name in ("shape", "any_length", "untyped")
            for text in ("(4,5)", "[4, 5]")
        ],
        ("shape", "(4,)", (4,)),
        ("pair", "4,5", (4, 5.0)),
        ("tag", "1.10", "1.10"),
        ("tag", "None", None),
        ("limit", "1e3", 1000),
        ("way", "3", 3),
        ("positive", "7", [7]),
        ("folder", "2024_01", Path("2024_01")),
        ("files", "1.10,a (1)", [Path("1.10"), Path("a (1)")]),
        *[("release", text, text) for text in ("1.10", "2024_01", "007", "no", "1:30", "a: b")],
        ("anything", "16", 16),
        ("anything", "1e-3", 0.001),
        ("width", "1_000", 1000),
        ("options", "{tile: 16, tag: 1.10}", {"tile": 16, "tag": "1.10"}),
    ],
)
def test_values_as_people_type_them(name, given, expected):
    assert repr(convert(name, given, declared(CELL)[name].type)) == repr(expected)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        *[("sizes", text) for text in ("a,b", "[1,", "1.5", "1 64", "1:30", "[[1,2],[3]]")],
        ("sizes", "4,096"),
        ("count", True),
        ("label", 1.1),  # This is what plain papermill makes of 1.10.
        ("cold", "maybe"),
        ("share", None),
        ("pair", "1,2,3"),
        ("limit", "1.5"),
        ("way", "Up"),
        *[("positive", text) for text in ("0", "3,-1", "[]", "")],
    ],
)
def test_a_value_of_the_wrong_kind_names_its_parameter(name, given):
    with pytest.raises(UsageError, match=f"parameter {name} cannot be"):
        convert(name, given, declared(CELL)[name].type)


def test_a_given_value_is_set_before_anything_uses_it(tmp_path):
    cell = """!true
from pathlib import Path
from types import SimpleNamespace
é = "é"; heads = 8
gpus = !echo 0
folder = Path(
    "absent"
)
width = heads * 8
if heads > 8:
    name = folder.name"""
    mine = notebooks.find(str(notebook(tmp_path / "mine.ipynb", cell)))
    values = mine.values({"heads": "16", "folder": "2024_01"})
    names = {"get_ipython": lambda: SimpleNamespace(system=str, getoutput=str)}
    exec(mine.with_values(values).cells[0].source, names)
    assert (names["width"], names["name"], names["é"]) == (128, "2024_01", "é")


WORK = """import gpukit
lab = gpukit.Experiment("mine", globals())
print("it has", width, release, sizes, file=open(OUT, "a"))
lab.finish()"""


@pytest.mark.emulator
@pytest.mark.slow
def test_the_command_that_papermill_prints_repeats_the_run(tmp_path):
    (folder := tmp_path / "sub").mkdir()
    cell = "heads = 8\nwidth = heads * 8\nrelease = None\nsizes: list[int] = [1]\nout = 'results'"
    notebook(folder / "other name.ipynb", cell, WORK.replace("OUT", repr(str(tmp_path / "ran"))))
    options = ["-p", "heads", "16", "-r", "release", "1.10", "-p", "sizes", "1,64", "-k", "python3"]
    run = papermill("sub/other name.ipynb", "out.ipynb", *options, "-l", "python", folder=tmp_path)
    assert run.returncode == 0, run.stderr
    shown = nbformat.read(tmp_path / "out.ipynb", 4).cells[-1].outputs[-1].data["text/plain"]
    _, emulator, _, *arguments = shlex.split(shown.splitlines()[-1])
    assert emulator == "GPUKIT_DEVICE=emulator"
    subprocess.run([sys.executable, "-m", "gpukit", *arguments], cwd=folder, check=True)
    assert (tmp_path / "ran").read_text().splitlines() == ["it has 128 1.10 [1, 64]"] * 2
    assert {"mine.md", "other name.html"} <= {each.name for each in tmp_path.glob("results/*")}


def test_a_run_says_where_relative_paths_start(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(execution, "run", lambda *_: None)
    Path("sub").mkdir()
    notebook(Path("sub/mine.ipynb"), "data = ''")
    with pytest.raises(SystemExit):
        main(["run", "sub/mine.ipynb", "-p", "data", "inputs"])
    assert "Running mine in sub, where relative paths start" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    text = "sizes:\n  - 1\n  - 1e3\nlabel: é\ncold: no\nshare:  0.25\n".replace("\n", newline)
    (tmp_path / "p.yaml").write_bytes(text.encode(encoding))
    kinds = declared(CELL)
    found = {k: convert(k, v, kinds[k].type) for k, v in read_file(tmp_path / "p.yaml").items()}
    assert found == {"sizes": [1, 1000], "label": "é", "cold": False, "share": 0.25}


def test_a_file_that_json_wrote_reads_back(tmp_path):
    content = {"label": "é🙂", "tag": None, "word": "null"}
    (tmp_path / "p.json").write_text(json.dumps(content))
    assert read_file(tmp_path / "p.json") == content


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: 1\nb: [1,\n", "line 3"),
        ("- 1\n", "name: value"),
        ("a: 1\na: 2\n", "twice"),
        ("a: " + "[" * 5000, "nested"),
        ("a: &x [1]\nb: *x\n", "alias"),
        ("a: " + "1" * 2**21, "longer"),
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_file_gets_one_line(tmp_path, text, words):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(UsageError, match=rf"^\S+p\.yaml.*{words}.*$"):
        read_file(tmp_path / "p.yaml")
