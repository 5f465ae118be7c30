"""Reading a function's parameters, for the notebook that ``gpukit new --from`` writes."""

import ast
import itertools
import keyword
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpukit import git
from gpukit.device.module import declarations
from gpukit.device.module.build import Nvcc, Unit
from gpukit.device.module.declarations import FUNCTION, KERNEL, Declaration, candidates
from gpukit.errors import CompileError, UsageError
from gpukit.review import revisions

BLANK = "FILL_IN"
_FLOATS = {
    "float32": r"float[234]?",
    "float64": r"double[234]?",
    "float16": r"(__)?half2?",
    "bfloat16": r"(__)?nv_bfloat162?",
}
_INTEGERS = {
    "int32": r"int|int32_t",
    "uint32": r"unsigned( int)?|uint|uint32_t",
    "int64": r"long( long)?( int)?|int64_t|ptrdiff_t",
    "uint64": r"unsigned long( long)?( int)?|uint64_t|size_t",
    "int16": r"short|int16_t",
    "uint16": r"unsigned short|uint16_t",
    "int8": r"(signed )?char|int8_t",
    "uint8": r"unsigned char|uint8_t",
    "bool": r"bool",
}
# The notebook's own code uses these names.
_TAKEN = re.compile(
    r"np|gpukit|functools|sum|seed|run|function|version|before|after|revision|contenders|nbytes"
    r"|functions|returned|sys|importlib"
)
_NEEDS_ITS_OWN_BUILD = re.compile(r'(?m)^\s*#\s*include\s*[<"]((?:torch|ATen|c10|pybind11)/[^>"]+)')
_NVIDIAS_LIBRARY = re.compile(r"cu(blas|dnn|fft|rand|solver|sparse)|nccl|nvtx")
_OBJECT = re.compile(r"\b(Tensor|TensorView|vector|string|optional)\b")
_THE_OTHER_WAY = """Call it from Python instead. Write a bench.py such as

    def case(n, seed):
        import gpukit, torch, your_package
        x = torch.randn(n, 1024, device="cuda")
        return gpukit.Trial({"work": your_package.your_function}, args=(x,))

and give the command that builds the project, if it needs one:

    gpukit new NAME --call bench.py:case \\
        --build 'python -m pip install --no-deps --no-build-isolation --target "$GPUKIT_SITE" .'"""


class Argument(NamedTuple):
    name: str
    written: str  # This is the declaration as the source has it.
    type: str  # Qualifiers, typedefs and the pointer are taken off.
    pointer: bool

    def dtype_among(self, table: dict[str, str]) -> str:
        return next((name for name, form in table.items() if re.fullmatch(form, self.type)), "")


class Function(NamedTuple):
    path: Path
    name: str
    kind: str  # This is "python", or whether it is a kernel or a host function.
    arguments: list[Argument]
    include: list[str]  # These folders of the repository hold its headers.


def describe(target: str, against: Sequence[str], notebook: Path) -> dict[str, Any]:
    """Return what the notebook's template needs to know of ``FILE:FUNCTION`` and its rivals."""
    top = Path(revisions.revision(repo=_split(target)[0].parent))
    *rivals, function = every = [_read(*_split(each), top) for each in (*against, target)]
    if any(_form(each) != _form(function) for each in rivals):
        raise UsageError(f"The functions take different parameters. {_THE_OTHER_WAY}")
    files = [each.path.relative_to(top).as_posix() for each in every]
    sides = {name: (files[0], function.name, name) for name in ("before", "after")}
    if against:
        names = contenders_names([f"{f}:{each.name}" for f, each in zip(files, every, strict=True)])
        sides = {n: (f, e.name, "revision") for n, f, e in zip(names, files, every, strict=True)}

    if function.kind == "python":
        return _through_isolated(every, sides, top, notebook)

    arguments = function.arguments
    sizes = [each for each in arguments if not each.pointer and each.dtype_among(_INTEGERS)]
    size = "n" if len(sizes) == 1 else BLANK  # A lone integer is most likely the arrays' length.
    arrays = [each for each in arguments if each.pointer and _value(each, 0, size) != "None"]
    uses_cublas = any("cublas" in each.path.read_text(errors="replace") for each in every)
    return {
        "file": files[-1],
        "repo": os.path.relpath(top, notebook.resolve().parent),
        "function": function.name,
        "against": bool(against),
        "sides": sides,
        "kind": function.kind,
        "include": list(dict.fromkeys(folder for each in every for folder in each.include)),
        "flags": ["-lcublas"] if uses_cublas else [],
        "size": size,
        "arguments": arguments,
        "values": {each.name: _value(each, n, size) for n, each in enumerate(arguments)},
        "arrays": [each.name for each in arrays],
        "written": [a.name for a in arrays if not re.search(r"\bconst\b.*[*\[]", a.written)],
    }


def _through_isolated(
    functions: list[Function], sides: dict[str, tuple[str, str, str]], top: Path, notebook: Path
) -> dict[str, Any]:
    """A revision's Python needs a process of its own, so it is called from a file of cases."""
    cases = []
    for number, function in enumerate(functions, start=1):
        folder = next(each for each in function.path.parents if not (each / "__init__.py").exists())
        root = top if folder == function.path.parent else folder
        module = ".".join(function.path.relative_to(root).with_suffix("").parts)
        name = f"case_{number}" if len(functions) > 1 else "case"
        place = os.path.relpath(folder, top)
        cases.append({"name": name, "folder": place, "module": module, "function": function.name})
    file = f"{notebook.stem}_case.py"
    targets = itertools.cycle(f"{file}:{case['name']}" for case in cases)
    return {
        "case_file": file,
        "cases": cases,
        "arguments": [each.name for each in functions[-1].arguments],
        "target": functions[-1].name,
        "against": len(functions) > 1,
        "sides": {name: (next(targets), side[2]) for name, side in sides.items()},
        "repo": os.path.relpath(top, notebook.resolve().parent),
        "build": None,
        "size": "n",
        "takes_seed": True,
        "blanks": [],
    }


def contenders_names(targets: Sequence[str]) -> list[str]:
    """Name each ``FILE:FUNCTION`` by its function alone, if that tells them apart."""
    if len(set(targets)) < len(targets):
        raise UsageError("--against must name another function.")
    functions = [target.partition(":")[2] for target in targets]
    return functions if len(set(functions)) == len(targets) else list(targets)


def _split(target: str) -> tuple[Path, str]:
    if not (parts := re.fullmatch(r"(.+?\.\w+):(.+)", target)):
        raise UsageError(f"--from takes FILE:FUNCTION, as in src/norm.cu:norm, not {target!r}.")
    if not Path(parts[1]).is_file():
        raise UsageError(f"There is no file {parts[1]}.")
    return Path(parts[1]).resolve(), parts[2].strip()


def _read(path: Path, name: str, top: Path) -> Function:
    if not path.is_relative_to(top):
        raise UsageError(f"{path.name} is in another repository.")
    if path.suffix != ".py":
        return _of_cuda(path, name, top)
    parameters = python_parameters(path.read_text("utf-8-sig", "replace"), name)
    given = [*parameters.posonlyargs, *parameters.args]
    needed = given[: len(given) - len(parameters.defaults)]
    arguments = [
        Argument(_variable(a.arg, n), ast.unparse(a), "", False) for n, a in enumerate(needed)
    ]
    return Function(path, name, "python", arguments, [])


def _form(function: Function) -> Any:
    return function.kind, [(each.type, each.pointer) for each in function.arguments]


def _value(argument: Argument, number: int, size: str) -> str:
    """Return the Python that makes this argument, with a blank for what cannot be guessed."""
    floats = argument.dtype_among(_FLOATS)
    integers = argument.dtype_among(_INTEGERS)
    if re.fullmatch(r"cudaStream_t|CUstream|cublasHandle_t", argument.type):
        return "None"
    if not argument.pointer:
        if integers and argument.name == "n":  # It is the swept size, which must stay as it is.
            return "n"
        return size if integers and integers != "bool" else BLANK
    if integers:
        # The type does not say whether these are indices, a mask or counts. Any guess is either out
        # of range, or so dull that a kernel which ignores the array would pass.
        return f'gpukit.to_device(np.asarray({BLANK}, "{integers}"))'
    dtype = f'"{floats}"' if floats else BLANK
    return f"gpukit.random({size}, {dtype}, seed + {number})"


def _variable(name: str, number: int) -> str:
    if keyword.iskeyword(name) or _TAKEN.fullmatch(name):
        return f"{name}_"
    return name or f"argument_{number + 1}"


def python_parameters(text: str, name: str) -> ast.arguments:
    try:
        found = {n.name: n.args for n in ast.parse(text).body if isinstance(n, ast.FunctionDef)}
    except SyntaxError as error:
        raise UsageError(f"The file is not Python: {error}") from None
    if name not in found:
        raise UsageError(f"The file has no function {name!r}. It has: {', '.join(found)}.")
    return found[name]


def _preprocessed(path: Path, top: Path) -> tuple[list[Declaration], list[str]]:
    """Return the file's declarations with its typedefs known, and the folders of its headers.

    Without nvcc, or if the file needs a define, the declarations are those of its own text.
    """
    text = path.read_text("utf-8-sig", "replace")
    if found := _NEEDS_ITS_OWN_BUILD.search(text):
        raise UsageError(
            f"{path.name} includes {found[1]}, so it needs its own build. {_THE_OTHER_WAY}"
        )
    include = ["include"] if (top / "include").is_dir() else []
    while True:
        try:
            flags = [f"-I{top / each}" for each in (".", *include)]
            return Unit(Nvcc("sm_80"), [path], flags, {}).declared, include
        except CompileError as error:
            missing = re.search(r"fatal error: (.+): No such file", str(error))
            if not missing or _NVIDIAS_LIBRARY.match(missing[1]):  # The GPU's machine may have it.
                return declarations.declared(text), include
        headers = (each.relative_to(top).as_posix() for each in git.files_in(top)[0])
        tail = f"/{missing[1]}"
        folders = {each.removesuffix(tail) for each in headers if each.endswith(tail)} - {*include}
        if not folders:
            raise UsageError(
                f"{path.name} needs {missing[1]}, which the repository lacks. {_THE_OTHER_WAY}"
            )
        include.append(min(folders, key=len))


def _of_cuda(path: Path, name: str, top: Path) -> Function:
    declared, include = _preprocessed(path, top)
    base = re.split(r"[<(]", name)[0].strip()
    kind = KERNEL if any(d.name == base and d.kind == KERNEL for d in declared) else FUNCTION
    try:
        found = candidates(name, kind, declared, path.name)
    except ValueError as error:
        raise UsageError(str(error)) from None
    count = name.partition("(")[2].count(",") + 1
    chosen = next((each for each in found if len(each.parameters) == count), found[0])
    arguments = [_argument(n, *each, declared) for n, each in enumerate(chosen.parameters)]
    if objects := [each.written for each in arguments if _OBJECT.search(each.type)]:
        raise UsageError(f"{name} takes `{objects[0]}`, which Python cannot make. {_THE_OTHER_WAY}")
    return Function(path, name, kind, arguments, include)


def _argument(number: int, written: str, name: str, declared: list[Declaration]) -> Argument:
    aliases = {each.name: each.head for each in declared if each.kind == declarations.ALIAS}
    # The last use of the name is the parameter's own, and what is left is its type.
    text = re.sub(rf"\b{name}\b(?!.*\b{name}\b)", "", written) if name else written
    for _ in aliases:  # One alias may stand for another. The cut ends one that stands for itself.
        text = re.sub(r"\w+", lambda word: aliases.get(word[0], word[0]), text)[:200]
    words = re.sub(r"\b(const|volatile|struct)\b|std::|[*&]|\[.*\]", " ", text).split()
    pointer = "*" in text or "[" in text
    return Argument(_variable(name, number), written, " ".join(words), pointer)
