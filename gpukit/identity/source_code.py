"""Taking a digest of Python source that comments, layout and Python's version do not change."""

import ast
import functools
import linecache
from types import CodeType
from typing import Any

from gpukit.identity import contents


def of_module(text: str | bytes) -> str:
    return contents.of_text(_plain(ast.parse(text)))


def of_function(code: CodeType) -> str:
    """The digest is empty if the source cannot be found. Lambdas that share a line share one."""
    functions = _functions_in("".join(linecache.getlines(code.co_filename)))
    found = functions.get((code.co_name, code.co_firstlineno))
    return contents.of_text([_plain(node) for node in found]) if found else ""


@functools.lru_cache(maxsize=64)
def _functions_in(text: str) -> dict[tuple[str, int], list[ast.AST]]:
    found: dict[tuple[str, int], list[ast.AST]] = {}
    try:
        tree = ast.parse(text)
    except SyntaxError:
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = min(each.lineno for each in (node, *node.decorator_list))
            found.setdefault((node.name, first_line), []).append(node)
    return found


def _plain(node: Any) -> Any:
    """``ast.dump`` will not do: each Python adds fields of its own, which are empty here."""
    if isinstance(node, list):
        return [_plain(each) for each in node if not _is_docstring(each)]
    if isinstance(node, ast.JoinedStr):  # Some Pythons put empty text between its parts.
        return [part for part in _plain(node.values) if part != "''"]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = [(name, _plain(value)) for name, value in ast.iter_fields(node)]
        return [type(node).__name__, *(each for each in fields if each[1] not in (None, []))]
    return node


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
