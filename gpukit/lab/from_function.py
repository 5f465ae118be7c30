"""Reading a function's parameters, for the notebook that ``gpukit new --from`` writes."""

import ast
import keyword
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gpukit import revisions
from gpukit.device.module import declarations
from gpukit.device.module.build import Unit
from gpukit.device.module.compiler import Nvcc
from gpukit.device.module.declarations import FUNCTION, KERNEL, Declaration, candidates
from gpukit.errors import CompileError, UsageError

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
    r"np|gpukit|functools|sum|seed|run|function|version|before|after|both|contenders|nbytes|written"
    r"|returned"
)


class Argument(NamedTuple):
    name: str
    written: str  # This is the declaration as the source has it.
    type: str  # Qualifiers, typedefs and the pointer are taken off.
    pointer: bool

    def dtype_among(self, table: dict[str, str]) -> str:
        return next((name for name, form in table.items() if re.fullmatch(form, self.type)), "")


def laid_out(target: str, notebook: Path) -> dict[str, Any]:
    """Return what the notebook's template needs to know of ``FILE:FUNCTION``."""
    parts = re.fullmatch(r"(.+?\.\w+):(.+)", target)
    if not parts:
        raise UsageError(f"--from takes FILE:FUNCTION, as in src/norm.cu:norm, not {target!r}.")
    path = Path(parts[1]).resolve()
    if not path.is_file():
        raise UsageError(f"There is no file {parts[1]}.")
    name = parts[2].strip()
    top = Path(revisions.revision(repo=path.parent))
    include = [each for each in (".", "include") if (top / each).is_dir()]
    text = path.read_text("utf-8-sig", "replace")
    kind, arguments = _of_python(text, name) if path.suffix == ".py" else _of_cuda(path, name, top)
    sizes = [each for each in arguments if not each.pointer and each.dtype_among(_INTEGERS)]
    size = "n" if len(sizes) == 1 else BLANK  # A lone integer is most likely the arrays' length.
    arrays = [each for each in arguments if each.pointer and _value(each, 0, size) != "None"]
    return {
        "file": path.relative_to(top).as_posix(),
        "repo": os.path.relpath(top, notebook.resolve().parent),
        "function": name,
        "kind": kind,
        "include": include,
        "size": size,
        "arguments": arguments,
        "values": {each.name: _value(each, n, size) for n, each in enumerate(arguments)},
        "arrays": [each.name for each in arrays],
        "written": [a.name for a in arrays if not re.search(r"\bconst\b.*[*\[]", a.written)],
    }


def _value(argument: Argument, number: int, size: str) -> str:
    """Return the Python that makes this argument, with a blank for what cannot be guessed."""
    floats = argument.dtype_among(_FLOATS)
    integers = argument.dtype_among(_INTEGERS)
    if re.fullmatch(r"cudaStream_t|CUstream|cublasHandle_t", argument.type):
        return "None"
    if not argument.pointer:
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


def _of_python(text: str, name: str) -> tuple[str, list[Argument]]:
    try:
        found = {n.name: n.args for n in ast.parse(text).body if isinstance(n, ast.FunctionDef)}
    except SyntaxError as error:
        raise UsageError(f"The file is not Python: {error}") from None
    if name not in found:
        raise UsageError(f"The file has no function {name!r}. It has: {', '.join(found)}.")
    given = [*found[name].posonlyargs, *found[name].args]
    needed = given[: len(given) - len(found[name].defaults)]
    return "python", [
        Argument(_variable(each.arg, n), ast.unparse(each), "", False)
        for n, each in enumerate(needed)
    ]


def _of_cuda(path: Path, name: str, top: Path) -> tuple[str, list[Argument]]:
    """The file goes through the preprocessor if it can, so that its typedefs are known."""
    declared = declarations.declared(path.read_text("utf-8-sig", "replace"))
    with suppress(CompileError):
        declared = Unit(Nvcc("sm_80"), [path], [f"-I{top}", f"-I{top}/include"], {}).declared
    base = re.split(r"[<(]", name)[0].strip()
    kind = KERNEL if any(d.name == base and d.kind == KERNEL for d in declared) else FUNCTION
    try:
        found = candidates(name, kind, declared, path.name)
    except ValueError as error:
        raise UsageError(str(error)) from None
    count = name.partition("(")[2].count(",") + 1
    chosen = next((each for each in found if len(each.parameters) == count), found[0])
    return kind, [_argument(n, *each, declared) for n, each in enumerate(chosen.parameters)]


def _argument(number: int, written: str, name: str, declared: list[Declaration]) -> Argument:
    aliases = {each.name: each.head for each in declared if each.kind == declarations.ALIAS}
    # The last use of the name is the parameter's own, and what is left is its type.
    text = re.sub(rf"\b{name}\b(?!.*\b{name}\b)", "", written) if name else written
    for _ in aliases:  # One alias may stand for another. The cut ends one that stands for itself.
        text = re.sub(r"\w+", lambda word: aliases.get(word[0], word[0]), text)[:200]
    words = re.sub(r"\b(const|volatile|struct)\b|std::|[*&]|\[.*\]", " ", text).split()
    pointer = "*" in text or "[" in text
    return Argument(_variable(name, number), written, " ".join(words), pointer)
