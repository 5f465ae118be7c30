"""What a CUDA file declares at its top level, as tree-sitter reads it."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import tree_sitter
import tree_sitter_cuda

FUNCTION = "host function"
KERNEL = "kernel"
VARIABLE = "device variable"
HOST_VARIABLE = "host variable"
PROTOTYPE = "prototype"
ALIAS = "alias"
OTHER = "other"
# A Module has a method for finding each of these kinds.
METHODS = {FUNCTION: "function", KERNEL: "kernel", VARIABLE: "symbol"}
_SCOPES = ("declaration_list", "linkage_specification", "template_declaration", "ERROR")
_NAMES = ("identifier", "type_identifier", "qualified_identifier", "template_function")


class Declaration(NamedTuple):
    kind: str
    name: str  # The name includes its namespaces.
    head: str  # This is the text before the name, or what a typedef stands for.
    parameters: list[tuple[str, str]]  # Each has its whole text and its name.
    template: bool
    words: frozenset[str]  # The declaration mentions these names.

    @property
    def last_name(self) -> str:
        return self.name.rpartition("::")[2]

    def __str__(self) -> str:
        name = f"{self.name}<...>" if self.template else self.name
        if self.kind == VARIABLE:
            return name
        return f"{name}({', '.join(text for text, _ in self.parameters)})"


def parse(text: str) -> Any:
    parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_cuda.language()))
    return parser.parse(text.encode()).root_node


def text_of(node: Any) -> str:
    return " ".join(node.text.decode().split()) if node else ""


def declared(text: str) -> list[Declaration]:
    return list(_within(parse(text), "", False))


def _within(scope: Any, prefix: str, template: bool) -> Iterator[Declaration]:
    for node in scope.named_children:
        if node.type == "namespace_definition":
            name = text_of(node.child_by_field_name("name"))
            yield from _within(node, f"{prefix}{name}::" if name else prefix, False)
        elif node.type in _SCOPES or node.type.startswith("preproc_"):
            yield from _within(node, prefix, node.type == "template_declaration")
        elif node.type.endswith(("definition", "declaration", "specifier")):
            yield from _of(node, prefix, template)


def _of(node: Any, prefix: str, template: bool) -> Iterator[Declaration]:
    words = frozenset(re.findall(r"[A-Za-z_]\w*", text_of(node)))
    written_type = node.child_by_field_name("type")
    for named in (node, written_type):  # Either may declare a struct or an alias.
        defines = named and (named is node or named.child_by_field_name("body"))
        if defines and (own_name := text_of(named.child_by_field_name("name"))):
            kind = ALIAS if node.type == "alias_declaration" else OTHER
            yield Declaration(kind, prefix + own_name, text_of(written_type), [], template, words)
    for declarator in node.children_by_field_name("declarator"):
        chain = list(_inwards(declarator))
        if chain[-1].type not in _NAMES:
            continue
        head = " ".join(node.text[: chain[-1].start_byte - node.start_byte].decode().split())
        # The preprocessor turns __global__ and its like into attributes.
        marks = set(re.findall(r"(?:\b__|\(\(\s*)(global|host|device|constant|managed)", head))
        call = chain[-2] if chain[1:] and chain[-2].type == "function_declarator" else None
        name = text_of(chain[-1])
        parameters = []
        if node.type == "type_definition":
            kind = ALIAS
            head = text_of(written_type) + "*" * len(chain[1:])
        elif call and node.type == "declaration":
            kind = PROTOTYPE
        elif call:
            listed = call.child_by_field_name("parameters").named_children
            parameters = [_parameter(p) for p in listed if p.type != "comment"]
            callable_ = chain[-1].type == "identifier" and marks & {"host", "device"} != {"device"}
            kind = KERNEL if "global" in marks else FUNCTION
            kind = kind if callable_ and name != "main" else OTHER
        elif "constexpr" in head or (re.search(r"\bconst\b[^*]*$", head) and not marks):
            kind = OTHER
        else:
            kind = VARIABLE if marks else HOST_VARIABLE
        parameters = [each for each in parameters if each[0] != "void"]
        yield Declaration(kind, prefix + name.partition("<")[0], head, parameters, template, words)


def _inwards(declarator: Any) -> Iterator[Any]:
    """Walk from a declarator such as ``*name[3]`` in to ``name``."""
    while declarator:
        yield declarator
        if not declarator.type.endswith("declarator"):
            return
        inner = declarator.child_by_field_name("declarator")
        declarator = inner or next(reversed(declarator.named_children), None)


def _parameter(node: Any) -> tuple[str, str]:
    *_, last = [node, *_inwards(node.child_by_field_name("declarator"))]
    text = re.sub(r"\s*\b__restrict(__)?\b", "", text_of(node).partition("=")[0]).strip()
    return text, text_of(last) if last.type == "identifier" else ""


def reached_from(start: Iterable[Declaration], everything: list[Declaration]) -> set[str]:
    """Return the names that these mention, and that those do in turn. It errs towards more."""
    words = {word for each in start for word in each.words}
    while more := {w for d in everything if d.last_name in words for w in d.words} - words:
        words |= more
    return words


def candidates(name: str, kind: str, declared: list[Declaration], label: str) -> list[Declaration]:
    """Return the declarations that ``name`` may mean. If that is unclear, the error lists them."""
    base = re.split(r"[<(]", name)[0].strip()
    if found := [each for each in declared if each.name == base and each.kind == kind]:
        if base == name and (found[1:] or found[0].template) and kind != VARIABLE:
            listed = "".join(f"\n  {each}" for each in found)
            how = f"{base}<float, 4>" if found[0].template else f"{base}(float*, int)"
            raise ValueError(f"Say which {base}, in the form {how!r}:{listed}")
        return found
    owners = [
        d for d in declared if d.kind == OTHER and re.match(rf"{re.escape(d.name)}(<.*>)?::", name)
    ]
    if owners and kind == FUNCTION:  # This is a static method, which the compiler must find.
        return owners
    if other := next((d for d in declared if d.name == base and d.kind in METHODS), None):
        raise ValueError(f"{base} is a {other.kind}: use module.{METHODS[other.kind]}({name!r})")
    others = [each for each in declared if each.kind == kind]
    others.sort(key=lambda each: -difflib.SequenceMatcher(None, base, each.name).ratio())
    listed = "".join(f"\n  {each}" for each in others[:20]) or " none"
    raise ValueError(f"{label} has no {kind} called {base!r}. It has:{listed}")
