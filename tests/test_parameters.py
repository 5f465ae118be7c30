import pytest

from gpukit.errors import UsageError
from gpukit.parameters import convert, declared, read_file, settle

CELL = """
%matplotlib inline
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
    ],
)
def test_values_as_people_type_them(name, given, expected):
    assert repr(convert(name, given, declared(CELL)[name].type)) == repr(expected)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        *[("sizes", text) for text in ("a,b", "[1,", "1.5", "1 64", "1:30", "[[1,2],[3]]")],
        ("count", True),
        ("cold", "maybe"),
        ("share", None),
        ("pair", "1,2,3"),
        ("limit", "1.5"),
        ("way", "Up"),
        *[("positive", text) for text in ("0", "3,-1", "[]", "")],
    ],
)
def test_a_value_of_the_wrong_kind_names_its_parameter(name, given):
    with pytest.raises(UsageError, match=f"parameter {name} must be"):
        convert(name, given, declared(CELL)[name].type)


def test_a_notebook_converts_what_plain_papermill_injected():
    namespace = {"In": [CELL, 'sizes = "1,64"'], "sizes": "1,64", "other": "1,64"}
    namespace |= {"count": "3", "weights": object()}  # set twice, and not a parameter
    assert settle(namespace) == {"sizes": [1, 64], "count": 3}
    assert (namespace["sizes"], namespace["other"]) == ([1, 64], "1,64")


def test_which_names_are_parameters_without_an_annotation():
    cells = ["seed = 0; cold = True; n = 1; m = 1; source = 'a kernel'; out = 'plot.png'"]
    values = {"seed": "7", "cold": False, "n": "2", "m": 1, "source": "a kernel", "out": "plot.png"}
    namespace = {"In": [*cells, "# Parameters\nseed = '7'\nn = '2'"], **values}
    assert settle(namespace) == {"seed": 7, "cold": False, "n": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    text = "sizes:\n  - 1\n  - 1e3\nlabel: é\ncold: no\nshare:  0.25\n".replace("\n", newline)
    (tmp_path / "p.yaml").write_bytes(text.encode(encoding))
    kinds = declared(CELL)
    found = {k: convert(k, v, kinds[k].type) for k, v in read_file(tmp_path / "p.yaml").items()}
    assert found == {"sizes": [1, 1000], "label": "é", "cold": False, "share": 0.25}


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
