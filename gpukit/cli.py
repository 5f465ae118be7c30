"""The command line. Exit status: 0 done, 1 a failed run or a regression, 2 wrong usage."""

import os
import shlex
import signal
import sys
import threading
import time
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from gpukit import files
from gpukit.backends import doctor
from gpukit.errors import GpukitError, RecordError, UsageError

app = typer.Typer(
    help="Re-run GPU performance discussions, with a verdict on every claim.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


class Source(StrEnum):
    auto = "auto"
    gpu = "gpu"
    recorded = "recorded"


class Format(StrEnum):
    terminal = "terminal"
    markdown = "markdown"
    html = "html"


@app.command()
def run(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME|NOTEBOOK]...", help="Default: all that `gpukit list` shows."),
    ] = None,
    parameter: Annotated[
        list[str] | None,
        typer.Option("-p", "--parameter", metavar="KEY VALUE", help="Set a notebook's parameter."),
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option("-f", "--file", help="A YAML file of parameters. -p overrides it."),
    ] = None,
    source: Annotated[
        Source | None, typer.Option(help="Default auto: the GPU if there is one, else the record.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Default: reports/runs.")] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 1 on a wrong, failed or unchecked contender.")
    ] = False,
) -> None:
    """Run notebooks and write their reports."""
    from gpukit import parameters
    from gpukit.measure.record_source import record_to_replay
    from gpukit.results.record import load
    from gpukit.runner import notebooks

    given: dict[str, Any] = parameters.read_file(file) if file else {}
    for pair in parameter or []:
        key, separator, value = pair.partition(_PAIR)
        if not separator:
            raise UsageError(f"-p takes a name and a value, as in `-p seed 1`, but got {pair!r}.")
        given[key] = value
    chosen = [notebooks.find(name) for name in dict.fromkeys(names or notebooks.bundled())]
    notebooks.require_known(given, chosen)
    if source:
        given["source"] = source.value
    for key in filter(given.get, parameters.PATHS):  # a notebook runs in its own folder
        given[key] = str(Path(str(given[key])).resolve())
    named_out = given.pop("out", None)
    folder = (out or Path(str(named_out or files.runs_folder()))).resolve()

    if not names and not given.get("record"):
        chosen = [notebook for notebook in chosen if _can_run(notebook.name, given.get("source"))]
    plans = [(notebook, notebook.values(given)) for notebook in chosen]
    for notebook, values in plans:
        if notebook.path.parent == folder:
            raise UsageError(f"The executed copy would overwrite {notebook.path}: change --out.")
        if "source" in notebook.parameters:
            wanted = values.get("source", notebook.parameters["source"].default)
            if replayed := record_to_replay(notebook.name, wanted, values.get("record", "")):
                load(replayed)
        elif given.get("source", "auto") != "auto":
            raise UsageError(f"{notebook.path.name} has no parameter `source` to set.")
        files.require_free(folder, notebook.name, ".html", ".ipynb", ".md", ".csv")
    files.require_writable(folder)

    failures = unsound = 0
    for notebook, values in plans:
        print(f"Running {notebook.name}", flush=True)
        began = time.monotonic()
        try:
            summary = notebooks.run(notebook, values, folder)
        except notebooks.RunError as error:
            failures += 1
            print(f"{notebook.name} failed. {error}", file=sys.stderr, flush=True)
            continue
        if summary:
            _print_findings(summary)
        elif strict:
            print("UNCHECKED: the notebook never calls lab.finish(), so nothing is known of it.")
        unsound += not (summary and summary.sound)
        print(
            f"Wrote {folder / notebook.name}.html in {time.monotonic() - began:.0f} s\n", flush=True
        )
    if failures < len(plans):
        print(f"Open {files.index_in(folder)}")
    raise typer.Exit(1 if failures or (strict and unsound) else 0)


def _print_findings(summary: Any) -> None:
    for problem in summary.problems:
        print(f"{'Expected' if problem.on_purpose else problem.outcome.upper()}: {problem}")
    print(summary.banner)
    for verdict in summary.verdicts:
        caveats = "".join(f" ({each})" for each in verdict.caveats)
        print(f"  {verdict.outcome:<20}  {verdict.claim}{caveats}")
    for target in summary.targets:
        print(f"  {target.outcome:<20}  {target.text}: {target.reached}")


def _can_run(name: str, source: str | None) -> bool:
    """Among all the notebooks, one that has no record must not stop the others' re-analysis."""
    from gpukit.measure.record_source import without_gpu

    replaying = source == "recorded" or (source in (None, "auto") and without_gpu())
    if replaying and not (files.PUBLISHED / f"{name}.json").exists():
        print(f"Leaving out {name}: no record of it is published, so it needs a GPU.\n")
        return False
    return True


@app.command("list")
def list_notebooks() -> None:
    """Show the notebooks and their parameters."""
    from gpukit.runner import notebooks

    for notebook in map(notebooks.find, notebooks.bundled()):
        print(f"{notebook.name}: {notebook.title}")
        for name, parameter in notebook.parameters.items():
            print(f"    {name} = {parameter.default!r}")


@app.command("doctor")
def examine() -> None:
    """Say what is here and what to do about the rest. Exit status 1 if a GPU cannot be used."""
    required = list(doctor.required())
    for findings, lack in ((required, "MISSING"), (doctor.optional(), "absent")):
        for found in findings:
            remedy = "" if found.ok else f". {found.remedy}"
            print(f"{'ok' if found.ok else lack:<8} {found.part:<14} {found.detail}{remedy}")
    if not all(found.ok for found in required):
        print(f"\nThis machine cannot measure. {doctor.WITHOUT_A_GPU}")
        raise typer.Exit(1)
    import gpukit

    gpukit.softmax([0.0, 0.0])
    print("\nA kernel compiled and ran. This machine can measure.")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(context: typer.Context) -> None:
    """Open JupyterLab on the notebooks, copied here if need be. Further options go to it."""
    # JupyterLab starts `python` from PATH, which must be the one that has gpukit.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    root = files.ROOT
    if not files.in_checkout():
        from gpukit.runner.scaffold import copy_notebooks

        root = Path.cwd()
        copy_notebooks(root / "notebooks")
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={root}"]
    command += ["--LabApp.default_url=/lab/tree/notebooks", *context.args]
    os.execve(sys.executable, command, os.environ | {"PATH": path, "JUPYTER_PREFER_ENV_PATH": "1"})


@app.command()
def new(name: Annotated[str, typer.Argument(help="Of the experiment and its two files.")]) -> None:
    """Start an experiment of your own: a notebook, and a kernel before and after."""
    from gpukit.runner.scaffold import new_experiment

    notebook, kernel = new_experiment(name)
    print(f"Wrote {notebook} and {kernel}. Next: gpukit run {shlex.quote(str(notebook))}")


@app.command()
def sweep(file: Annotated[Path, typer.Argument(help="A YAML file: see docs/batch.md.")]) -> None:
    """Run a grid of notebooks and parameters, here or on Slurm, and compare the runs."""
    from gpukit.runner import batch

    settings, jobs = batch.read(file)
    outcomes = {}
    with closing(batch.run(settings, jobs)) as ended:
        for job, outcome in ended:
            outcomes[job.folder] = outcome
            log = "" if job.page.exists() else f"; see {job.folder / 'log.txt'}"
            lines = [f"{each.outcome.upper()}: {each}" for each in job.problems]
            lines += [
                f"[{len(outcomes)}/{len(jobs)}] {job.notebook.stem}, {job.label}: {outcome}{log}"
            ]
            print(*lines, sep="\n", flush=True)
    print(f"Open {batch.write_page(file.stem, jobs, outcomes)}")
    raise typer.Exit(0 if all(job.page.exists() for job in jobs) else 1)


@app.command()
def compare(
    old: Annotated[Path, typer.Argument(help="A record, or a folder of records.")],
    new: Annotated[Path, typer.Argument(help="Likewise.")],
    threshold: Annotated[
        str, typer.Option(metavar="PERCENT", help="Smaller changes do not count, however sure.")
    ] = "1%",
    format: Annotated[Format, typer.Option(help="Of what is printed.")] = Format.terminal,
    out: Annotated[
        Path | None, typer.Option(help="A folder for compare.md and compare.html.")
    ] = None,
) -> None:
    """Compare two runs. Exit status 1 on a real regression, or a newly wrong or failed result."""
    from gpukit.report import comparison as shown
    from gpukit.results import compare as comparing

    share = _percent(threshold)
    result = comparing.compare(comparing.load_run(old), comparing.load_run(new), share)
    if out:
        files.require_writable(out)
        files.require_free(out, "compare", ".md", ".html")
        files.write_atomically(out / "compare.md", shown.markdown(result))
        files.write_atomically(out / "compare.html", shown.page(result))
    if format == Format.terminal:
        Console(width=None if sys.stdout.isatty() else 240).print(shown.terminal(result))
        print(f"\n{result.headline}")
        if out or not result.same_gpu:
            print(f"Open {out / 'compare.html'}" if out else "Add --out DIR for the figure.")
    else:
        print(shown.markdown(result) if format == Format.markdown else shown.page(result))
    raise typer.Exit(1 if result.failed else 0)


def _percent(text: str) -> float:
    try:
        value = float(text.strip().removesuffix("%"))
    except ValueError:
        value = -1
    if not 0 <= value < float("inf"):
        raise UsageError(f"--threshold must be a percentage such as 5%, not {text!r}.")
    if 0 < value < 1 and "%" not in text:
        raise UsageError(f"--threshold {text} is ambiguous: write {text}% or {100 * value:g}%.")
    return value / 100


_PAIR = "\0"  # no argument can hold this


def _join_pairs(arguments: list[str]) -> list[str]:
    """Typer has no option that both repeats and takes two values, so each pair becomes one."""
    joined, rest = [], list(arguments)
    while rest:
        joined.append(rest.pop(0))
        if joined[0] == "run" and joined[-1] in ("-p", "--parameter") and len(rest) >= 2:
            joined.append(rest.pop(0) + _PAIR + rest.pop(0))
    return joined


class _Stopped(BaseException):
    """By a signal. Typer would swallow a KeyboardInterrupt."""


def _stop(number: int, _: Any) -> None:
    for each in _SIGNALS:
        signal.signal(each, signal.SIG_IGN)  # a second one must not cut the clearing up short
    raise _Stopped(number)


_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main(arguments: list[str] | None = None) -> None:
    # jsonschema would import this optional parser, which takes seconds. Notebooks hold no IRIs.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    in_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {each: signal.signal(each, _stop) for each in _SIGNALS if in_main_thread}
    try:
        app(_join_pairs(sys.argv[1:] if arguments is None else arguments), prog_name="gpukit")
    except (GpukitError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError | RecordError) else 1)
    except _Stopped as stop:
        print("Stopped. The same command carries on from the finished cases.", file=sys.stderr)
        sys.exit(128 + stop.args[0])
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
