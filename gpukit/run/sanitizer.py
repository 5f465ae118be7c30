"""Taking a user's notebook through compute-sanitizer, before it is run and timed.

``check`` starts each of the three tools on ``run_cells``, which runs the cells up to the last
sweep. There each contender is called once, on its sweep's smallest case, between two marks in the
output. So whatever a tool prints between them is about that contender. The findings go to the real
run by a variable of the environment, and make those contenders wrong there.
"""

import itertools
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from gpukit import files, processes
from gpukit.device import doctor
from gpukit.device.copies import private_copy
from gpukit.device.current import current
from gpukit.errors import UnavailableError, UsageError
from gpukit.lab import cells
from gpukit.lab.experiment import Experiment
from gpukit.lab.request import LiveCase, Provenance, Request, trial_of
from gpukit.lab.session import SanitizerResult, Session
from gpukit.lab.settings import without_gpu
from gpukit.paths import label_of, without_paths
from gpukit.processes import log_tail
from gpukit.results.record import Case
from gpukit.results.timing import WHOLE_CASE, Timing
from gpukit.run.notebooks import Notebook

TOOLS = {
    "memcheck": ["--padding", "256", "--destroy-on-device-error", "kernel"],
    "racecheck": [],
    "initcheck": ["--check-api-memory-access", "no"],
}
MARK = "gpukit calls "
THE_END = None, "the end"  # This last mark shows that the GPU was still working.
_UNTIMED = "nothing is timed under compute-sanitizer"
_PRINTING_SECONDS = 0.05  # The sanitizer prints from another process, which needs a moment.
MAX_SECONDS = 600
_PROGRESS_SECONDS = 15
# A tool says nothing after this many reports, of which each thread can cause one.
MAX_REPORTS = 5000
# Failed API calls are not counted, since the bindings and gpukit probe the driver with them.
_OPTIONS = ["--report-api-errors", "no", "--show-backtrace", "no", "--launch-timeout", "120"]
_OPTIONS += ["--target-processes", "application-only", "--print-limit", str(MAX_REPORTS)]
_PROGRAM = "import sys; from gpukit.run.sanitizer import run_cells; run_cells(sys.argv[1])"
_FINDING = re.compile(
    r"^=+ (?:Error: )?(?P<what>(?:Invalid|Uninitialized|Out-of-range|Misaligned) [^\n]*|Race "
    r"reported between \w+ access)\s+(?:=+\s+)?at (?P<kernel>[^\n]+?)\+0x[0-9a-f]+"
    r"(?: in (?P<file>[^\n]+):(?P<line>\d+))?",
    re.MULTILINE,
)
# Older toolkits write "at 0x70 in FILE:LINE:KERNEL", or without the file and line.
_OLDER_PLACE = re.compile(r"\bat (0x[0-9a-f]+) in (?:([^\n:]+:\d+):)?([^\n]+)")
_REPORT = re.compile(r"^=+ (Error: |Warning: |Invalid|Uninitialized|Out-of-range|Misaligned)", re.M)
_BANNER = "COMPUTE-SANITIZER"
_NO_ERRORS = re.compile(
    r"ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards displayed \(0 errors, 0 warnings\)"
)
_TROUBLE = re.compile(r"SUMMARY|error|warning|not supported", re.IGNORECASE)
# Libraries copy padding that nobody wrote, and use tricks that the tools take for races. Most of
# their kernels have no line numbers. These are known by name too.
_LIBRARY_KERNEL = re.compile(
    r"nvjet|cublas|cudnn|xmma|/aten/src/ATen/"
    r"|^(void )?(at::|(at_cuda|sm\d+|ampere|turing|volta|triton_(poi|red|per|tem))_)"
)
_OWN_CUDA = re.compile(r"^%%kernel\b|^[^#\n]*(?<![\w.])(gpukit\.)?(Kernel|Module)\(", re.MULTILINE)
_IMPORT = re.compile(r"^\s*(?:from|import) (\w[\w.]*)", re.MULTILINE)


def check(notebook: Notebook, values: dict[str, Any], wanted: bool | None) -> SanitizerResult:
    """Return what the sanitizer finds in the notebook, or why it was not asked.

    If ``wanted`` is None, it is asked only about CUDA source of the user's own.
    """
    source = values.get("source") or getattr(notebook.parameters.get("source"), "default", "")
    if without_gpu() or source == "recorded" or values.get("record"):
        return SanitizerResult(why_not="it needs a GPU")
    if wanted is False:
        return SanitizerResult(why_not="--no-sanitize was given")
    if not wanted and notebook.path.parent == files.NOTEBOOKS:
        return SanitizerResult(why_not="gpukit's own kernels go through it in its tests")
    if not (cells := _cells_up_to_last_sweep(notebook, values)):
        return SanitizerResult(why_not="the notebook has no sweep")
    if not wanted and not _has_own_cuda(cells, notebook.path.parent):
        return SanitizerResult(
            why_not="a notebook with no Kernel or Module of its own needs --sanitize"
        )
    if not shutil.which("compute-sanitizer"):
        if wanted:
            raise UsageError("--sanitize needs the CUDA toolkit's compute-sanitizer on PATH.")
        return SanitizerResult(why_not="it is not installed")
    print("Checking it with compute-sanitizer first", file=sys.stderr, flush=True)
    found = _sanitize(cells, notebook.path.parent)
    if trouble := found.doubt or (not found.sweeps and found.stopped):
        print(f"  {trouble}", file=sys.stderr, flush=True)
    return found


def _has_own_cuda(cells: list[str], folder: Path) -> bool:
    """Look in the cells, and in the modules that they import from the notebook's folder."""
    code = "\n".join(cells)
    stems = [folder / name.replace(".", "/") for name in _IMPORT.findall(code)]
    paths = [path for stem in stems for path in (stem.with_suffix(".py"), stem / "__init__.py")]
    modules = [path.read_text(errors="replace") for path in paths if path.is_file()]
    return any(map(_OWN_CUDA.search, [code, *modules]))


def _sanitize(cells: list[str], cwd: Path) -> SanitizerResult:
    found = SanitizerResult(why_not="it reached no sweep")
    finished: dict[str, set[str]] = {}
    pending = list(TOOLS)
    at_once = 1 if doctor.is_exclusive() else len(TOOLS)
    while pending:
        tools, pending = pending[:at_once], pending[at_once:]
        for tool, output in _run(tools, cells, cwd, found).items():
            marks = [section[:2] for section in _sections(_up_to_print_limit(output))]
            finished[tool] = {sweep for sweep, name in marks if sweep and not name}
            new = list(findings_in(tool, output))
            for sweep, name, finding in new:
                found.findings.setdefault(sweep, {}).setdefault(name, finding)
            if not new:
                found.doubt = found.doubt or _doubt(tool, output)
                reasons = (why for sweep, why in marks if why and not sweep and why != THE_END[1])
                found.stopped = found.stopped or without_paths(next(reasons, ""))
            elif THE_END not in marks:
                # A faulty contender can use up a tool's output, or end its process. The others are
                # then taken again without it.
                pending.append(tool)
    found.sweeps = sorted(set.intersection(*finished.values()))
    return found


def _doubt(tool: str, output: str) -> str:
    """Quote the tool, unless it ended with a summary of no errors in each of its processes."""
    lines = re.findall(r"(?m)^={9} +(\S.*)", output)
    others = [line for line in lines if line != _BANNER and not _NO_ERRORS.fullmatch(line)]
    if any(map(_TROUBLE.search, others)):
        return f"{tool} printed “{without_paths(others[0])[:200]}”"
    if sum(bool(_NO_ERRORS.fullmatch(line)) for line in lines) < max(lines.count(_BANNER), 1):
        return f"{tool} gave no summary: it failed, or took over {MAX_SECONDS} s"
    return ""


def _cells_up_to_last_sweep(notebook: Notebook, values: dict[str, Any]) -> list[str]:
    cells = [cell.source for cell in notebook.with_values(values).cells if cell.cell_type == "code"]
    if not any("Experiment" in cell for cell in cells):
        return []
    # A sweep may also be called by a function from elsewhere, and then every cell is needed.
    last = max((n for n, cell in enumerate(cells) if ".sweep(" in cell), default=len(cells))
    is_in_a_function = last < len(cells) and re.search(r"(?m)^[ \t].*\.sweep\(", cells[last])
    return cells if is_in_a_function else cells[: last + 1]


def _run(
    tools: Sequence[str], cells: list[str], cwd: Path, found: SanitizerResult
) -> dict[str, str]:
    """Run the tools side by side, and return what each has printed."""
    with tempfile.TemporaryDirectory(prefix="gpukit") as folder, ExitStack() as stack:
        script = Path(folder) / "cells.json"
        script.write_text(json.dumps(cells))
        environment = os.environ | {
            "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
            "NVCC_APPEND_FLAGS": f"{os.environ.get('NVCC_APPEND_FLAGS', '')} -lineinfo",
            "GPUKIT_OUT": folder,
            "MPLBACKEND": "Agg",
        }
        running = []
        began = time.monotonic()
        for tool in tools:
            command = ["compute-sanitizer", "--tool", tool, *_OPTIONS, *TOOLS[tool]]
            settings = {
                "findings": found.findings,
                "command": command,
                "environment": dict(os.environ),
            }
            process = processes.start(
                [*command, sys.executable, "-c", _PROGRAM, script],
                cwd=cwd,
                env=environment | {processes.SANITIZING: json.dumps(settings)},
                stdout=stack.enter_context((Path(folder) / tool).open("ab")),
            )
            stack.callback(processes.stop, process)
            running.append(process)
        for tool, process in zip(tools, running, strict=True):
            while not _has_ended(process) and (seconds := time.monotonic() - began) < MAX_SECONDS:
                # A revision's build takes place here, and can take minutes.
                latest = log_tail(Path(folder) / tool).rpartition("\n")[2].strip()
                print(f"  {tool}, {seconds:.0f} s: {latest[:100]}", file=sys.stderr, flush=True)
        return {tool: (Path(folder) / tool).read_text(errors="replace") for tool in tools}


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_PROGRESS_SECONDS)
    return process.returncode is not None


def _up_to_print_limit(output: str) -> str:
    """Cut the output where the tool fell silent, since nothing later was seen to be clean."""
    last = next(itertools.islice(_REPORT.finditer(output), MAX_REPORTS - 1, None), None)
    return output[: last.start()] if last else output


def _sections(output: str) -> Iterator[tuple[str | None, str | None, str]]:
    """Yield the sweep and the contender of each mark, with what was printed after it."""
    for section in output.split(f"\n{MARK}")[1:]:
        mark, _, text = section.partition("\n")
        sweep, contender = json.loads(mark)
        yield sweep, contender, text


def findings_in(tool: str, output: str) -> Iterator[tuple[str, str, str]]:
    """Yield the sweep, the name and the first finding of each contender that has one."""
    for sweep, contender, text in _sections(output):
        found = _FINDING.finditer(_OLDER_PLACE.sub(_to_current_format, text))
        if tool != "memcheck":
            found = (e for e in found if e["file"])
            found = (e for e in found if not _LIBRARY_KERNEL.search(f"{e['kernel']} {e['file']}"))
        if sweep and contender and (first := next(found, None)):
            yield sweep, contender, f"compute-sanitizer's {tool} found {_describe(first)}"


def _to_current_format(place: re.Match[str]) -> str:
    offset, line, kernel = place.groups()
    return f"at {kernel}+{offset}" + (f" in {line}" if line else "")


def _describe(finding: re.Match[str]) -> str:
    what = finding["what"].strip().replace("__", "")
    what = (
        "a race on shared memory" if what.startswith("Race") else f"an {what[0].lower()}{what[1:]}"
    )
    kernel = re.sub(r"^void |<unnamed>::|\(anonymous namespace\)::|[<(].*", "", finding["kernel"])
    if not finding["file"]:
        return f"{what}, in {kernel}, which was built without line numbers"
    file = finding["file"]
    label = label_of(Path(file)) if Path(file).is_absolute() else file
    return f"{what}, in {kernel} at {label}:{finding['line']}"


def run_cells(file: str) -> None:
    """Run under a tool. Stop at a cell that fails, since a later one may do harm without it."""
    Experiment._session_type = _UntimedSession
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    cells.load_ipython_extension(shell)
    for cell in json.loads(Path(file).read_text()):
        result = shell.run_cell(cell, store_history=True)
        if error := result.error_before_exec or result.error_in_exec:
            start = cell.strip().partition("\n")[0]
            why = f"{type(error).__name__}: {error}".partition("\n")[0]
            return _print_mark(None, f"the cell that starts `{start}` stopped it with {why}")
    _mark(*THE_END)


class _UntimedSession(Session):
    """It calls each contender once between two marks, and times and writes nothing."""

    def sweep(self, request: Request) -> tuple[list[LiveCase], Provenance]:
        if request.cases:
            _, setup = min(request.cases, key=lambda case: _size(case[0]))
            with suppress(UnavailableError, MemoryError):
                _call_each(request.name, setup)
        return self.observe(request)

    def observe(self, request: Request) -> tuple[list[LiveCase], Provenance]:
        timings = {WHOLE_CASE: Timing(status="unavailable", note=_UNTIMED)}
        cases = [Case(sweep=request.name, parameters=p, timings=timings) for p, _ in request.cases]
        return [LiveCase.of(case) for case in cases], Provenance()

    def finish(self, *_: Any) -> Any:
        raise UsageError(_UNTIMED)


def _size(value: Any) -> float:
    """Return the product of a case's numbers, which stands for its size."""
    if isinstance(value, dict):
        return _size(list(value.values()))
    if isinstance(value, list):
        return math.prod(map(_size, value))
    return max(abs(value), 1) if isinstance(value, int | float) else 1


def _call_each(sweep: str, setup: Any) -> None:
    if cupy := sys.modules.get("cupy"):
        cupy.cuda.set_allocator(None)  # A pool would hide overruns.
    already_wrong = processes.sanitizer_setting("findings").get(sweep, {})
    trial = trial_of(setup)
    with trial.start_remote() as remote:
        works = dict(trial.contenders)
        works.update({r.entry.name: lambda *_, r=r: r.ask("call_once") for r in remote})
        for name, work in works.items():
            if name not in already_wrong:
                if trial.reset:
                    trial.reset()
                args = private_copy(trial.args).value
                _mark(sweep, name)
                with suppress(Exception):  # The race itself will say why it fails.
                    work(*args)
                _mark(None, None)
    for each in remote:
        if each.worker:
            each.worker.hang_up()  # The tool prints no summary for a process that is killed.
    _mark(sweep, None)


def _mark(sweep: str | None, contender: str | None) -> None:
    current().synchronize()
    _print_mark(sweep, contender)


def _print_mark(sweep: str | None, text: str | None) -> None:
    time.sleep(_PRINTING_SECONDS)
    os.write(1, f"\n{MARK}{json.dumps([sweep, text])}\n".encode())
