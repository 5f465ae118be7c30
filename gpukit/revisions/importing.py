"""Importing a revision's Python, apart from the work tree's and from any other revision's.

Each load has its own table of modules. That table stands in ``sys.modules`` only while one of its
imports runs, be that at once or later, from inside a function.
"""

import builtins
import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from gpukit.identity import contents
from gpukit.revisions import folders


def load(folder: Path, path: Path) -> ModuleType:
    root = next(each for each in path.parents if not (each / "__init__.py").exists())
    dotted = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    with _Table(folder, root, dotted).in_place():
        return importlib.import_module(dotted)


class _Table:
    def __init__(self, folder: Path, root: Path, first: str) -> None:
        known = folders.home_of(folder / "any")
        self._folder = known.folder if known else folder
        self._work_tree = known.work_tree if known else folder
        roots = [root, folder, folder / "src", *self._counterparts_on_the_path()]
        self._roots = [each for each in dict.fromkeys(roots) if each.is_dir()]
        self._names = {
            path.relative_to(each).parts[0].removesuffix(".py")
            for each in self._roots
            for pattern in ("*.py", "*/__init__.py")
            for path in each.glob(pattern)
        }
        self._names -= {"gpukit", "__main__", *sys.stdlib_module_names} - {first}
        self._modules: dict[str, ModuleType] = {}
        self._imported: dict[tuple[Any, ...], ModuleType] = {}
        self._active = False
        self.builtins = vars(builtins) | {"__import__": self._import}

    def _counterparts_on_the_path(self) -> list[Path]:
        """A folder of the work tree on ``PYTHONPATH`` means the same folder of the revision."""
        entries = [Path(each).resolve() for each in sys.path if not contents.is_library(f"{each}/")]
        inside = [each for each in entries if each.is_relative_to(self._work_tree)]
        return [self._folder / each.relative_to(self._work_tree) for each in inside]

    def _lies_in(self, folder: Path, module: Any) -> bool:
        members = getattr(module, "__dict__", {})
        places = [members.get("__file__")]
        if places == [None]:  # It may be a package without an __init__.py.
            places = getattr(members.get("__path__"), "_path", [])
        files = [each for each in places if isinstance(each, str) and not contents.is_library(each)]
        return any(Path(each).is_relative_to(folder) for each in files)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        hidden = {
            name: sys.modules.pop(name)
            for name, module in list(sys.modules.items())
            if name != "__main__"
            if name.split(".")[0] in self._names or self._lies_in(self._work_tree, module)
        }
        sys.modules.update(self._modules)
        path = sys.path[:]
        sys.path[:0] = map(str, self._roots)
        writes_bytecode = not sys.dont_write_bytecode
        sys.dont_write_bytecode = True  # The work tree must not be touched.
        self._active = True
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        importlib.invalidate_caches()
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            sys.path[:] = path
            sys.dont_write_bytecode = not writes_bytecode
            self._active = False
            for name, module in list(sys.modules.items()):
                if name != "__main__" and self._lies_in(self._folder, module):
                    self._modules[name] = sys.modules.pop(name)
            sys.modules.update(hidden)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if not (spec and spec.origin and type(spec.loader) is SourceFileLoader):
            return None
        if contents.is_library(spec.origin) or not Path(spec.origin).is_relative_to(self._folder):
            return None
        spec.loader = _Loader(name, spec.origin, self)
        return spec

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        """An import inside a function runs at every call, so its result is kept."""
        if self._active:
            return builtins.__import__(name, globals, locals, fromlist, level)
        key = name, level and globals.get("__package__"), level, tuple(fromlist or ())
        if key not in self._imported:
            with self.in_place():
                self._imported[key] = builtins.__import__(name, globals, locals, fromlist, level)
        return self._imported[key]


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, table: _Table) -> None:
        super().__init__(name, path)
        self._table = table

    def get_code(self, fullname: str) -> CodeType:
        """Cached bytecode misses an edit that keeps a file's size and its second."""
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        folders.loaded.add(Path(self.path).resolve())
        vars(module)["__builtins__"] = self._table.builtins
        super().exec_module(module)
