"""The command exits with 0 when done, 1 for a failed run or a regression, and 2 for wrong usage.

Each command imports what it needs, so that the quick ones need not wait for papermill.
"""

import os
import shlex
import signal
import sys
import time
import warnings
from contextlib import closing
from pathlib import Path
from typing import Any

import click

import gpukit
from gpukit import files
from gpukit.device import doctor
from gpukit.errors import GpukitError, RecordError, UsageError
from gpukit.paths import without_passwords

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@click.group()
@click.version_option(package_name="gpukit")
def app() -> None:
    """Re-run GPU performance discussions, with a verdict on every claim."""


@app.command()
@click.argument("names", nargs=-1, metavar="[NAME|NOTEBOOK]...")
@click.option("-p", "--parameter", nargs=2, multiple=True, metavar="KEY VALUE", help="Set one.")
@click.option("-f", "--file", type=Path, help="A YAML file of parameters. -p overrides it.")
@click.option("--source", metavar="auto|gpu|recorded", help="auto: a GPU if any, else the record.")
@click.option("--out", type=Path, help="Default: reports/runs.")
@click.option("--strict", is_flag=True, help="Exit 1 unless all that ran is checked and right.")
@click.option(
    "--sanitize/--no-sanitize",
    default=None,
    help="Run compute-sanitizer first. Default: only for CUDA source of your own.",
)
def run(
    names: list[str],
    parameter: Any,
    file: Path,
    source: str,
    out: Path,
    strict: bool,
    sanitize: bool | None,
) -> None:
    """Run notebooks, by default the five discussions, and write their reports."""
    from gpukit import fingerprint, parameters
    from gpukit.run import execution, notebooks

    given = (parameters.read_file(file) if file else {}) | dict(parameter)
    if source:
        given["source"] = source
    plans, folder = notebooks.prepare(names, given, out)
    if strict:
        click.get_current_context().with_resource(fingerprint.no_reuse())
    failures = 0
    all_sound = True
    for number, (notebook, values) in enumerate(plans, 1):
        progress = f", notebook {number} of {len(plans)}" if len(plans) > 1 else ""
        home = notebook.path.parent
        is_elsewhere = given and home not in (Path.cwd(), files.NOTEBOOKS)
        place = f" in {os.path.relpath(home)}, where relative paths start" if is_elsewhere else ""
        print(f"Running {notebook.name}{place}{progress}", flush=True)
        began = time.monotonic()
        try:
            summary = execution.run(notebook, values, folder, sanitize)
        except execution.RunError as error:
            failures += 1
            print(
                without_passwords(f"{notebook.name} failed. {error}"), file=sys.stderr, flush=True
            )
            continue
        if summary or strict:
            print(summary or "UNCHECKED: it never calls lab.finish(), so nothing is known of it.")
        if not (summary and summary.sound):
            all_sound = False
        also = f", and {summary.name}.md" if summary and summary.name != notebook.name else ""
        seconds = time.monotonic() - began
        click.echo(f"Wrote {folder / notebook.name}.html{also} in {seconds:.0f} s\n")
    if failures < len(plans):
        print(f"Open {files.index_in(folder)}")
    sys.exit(1 if failures or (strict and not all_sound) else 0)


@app.command("list")
def list_notebooks() -> None:
    """Show the notebooks and their parameters."""
    from gpukit.run import notebooks

    for notebook in map(notebooks.find, notebooks.bundled()):
        print(f"{notebook.name}: {notebook.title}")
        for name, parameter in notebook.parameters.items():
            print(f"    {name} = {parameter.code}")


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
        sys.exit(1)
    gpukit.softmax([0.0, 0.0])
    print("\nA kernel compiled and ran. This machine can measure.")


@app.command(context_settings={"ignore_unknown_options": True})
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
def lab(options: list[str]) -> None:
    """Open JupyterLab on the notebooks, copied here if need be. Further options go to it."""
    from gpukit.run import jupyterlab

    jupyterlab.start(options)


@app.command()
@click.argument("name")
@click.option("--from", "function", metavar="FILE:FUNCTION", help="Race this at two git revisions.")
@click.option("--call", metavar="FILE:FUNCTION", help="Likewise, for Python that makes the work.")
@click.option("--build", metavar="COMMAND", help="Builds a revision into $GPUKIT_SITE, for --call.")
@click.option("--against", multiple=True, metavar="FILE:FUNCTION", help="A rival in the same tree.")
def new(
    name: str, function: str | None, call: str | None, build: str | None, against: list[str]
) -> None:
    """Start an experiment of your own: a notebook, and a kernel before and after."""
    from gpukit.review.from_function import BLANK
    from gpukit.review.scaffold import new_experiment

    written = new_experiment(name, function, call, against, build)
    notebook = written[0]
    steps = shlex.join(["gpukit", "run", str(notebook)])
    if unfinished := next((each for each in written if BLANK.encode() in each.read_bytes()), None):
        place = "it" if unfinished == notebook else unfinished
        steps = f"replace each {BLANK} in {place}, and then {steps}"
    print(f"Wrote {' and '.join(map(str, written))}. Next: {steps}")


@app.command()
@click.argument("file", type=Path)
@click.option("--strict", is_flag=True, help="Exit 1 unless every job passes `run --strict`.")
def sweep(file: Path, strict: bool) -> None:
    """Run a YAML file's grid of notebooks and parameters, here or on Slurm: see docs/batch.md."""
    from gpukit import fingerprint
    from gpukit.run import batch

    settings, jobs = batch.read(file)
    if strict:
        click.get_current_context().with_resource(fingerprint.no_reuse())
    with closing(batch.run(settings, jobs)) as ended:
        for number, job in enumerate(ended, start=1):
            for problem in job.problems:
                print(f"{problem.outcome.upper()}: {problem}")
            log = "" if job.page.exists() else f"; see {job.folder / 'log.txt'}"
            click.echo(f"[{number}/{len(jobs)}] {job.name}, {job.label}: {job.outcome}{log}")
    print(f"Open {batch.write_page(file.stem, jobs)}")
    finished = all(job.page.exists() for job in jobs)
    sys.exit(1 if not finished or (strict and not all(job.sound for job in jobs)) else 0)


@app.command()
@click.argument("old", type=Path)
@click.argument("new", type=Path)
@click.option("--threshold", default="1%", help="Smaller changes than this do not count: 1%.")
@click.option("--format", default="terminal", type=click.Choice(["terminal", "markdown", "html"]))
@click.option("--out", type=Path, help="A folder for compare.md and compare.html.")
@click.option("--strict", is_flag=True, help="Exit 1 unless it is shown that all is well.")
def compare(old: Path, new: Path, threshold: str, format: str, out: Path, strict: bool) -> None:
    """Compare two records, or folders of them. Exit status 1 on a regression or a new fault."""
    from gpukit.report import comparison as shown
    from gpukit.results import compare as comparing

    share = _percent(threshold)
    result = comparing.compare(comparing.load_run(old), comparing.load_run(new), share)
    names = shown.names_of(old, new)
    if out:
        files.require_writable(out)
        files.require_free(out, "compare", ".md", ".html")
        files.write_atomically(out / "compare.html", shown.html(result, names))
        files.write_atomically(out / "compare.md", shown.markdown(result))
    click.echo(shown.html(result, names) if format == "html" else getattr(shown, format)(result))
    if format == "terminal" and (out or not result.same_gpu):
        print(f"Open {out / 'compare.html'}" if out else "Add --out DIR for the figure.")
    doubts = result.doubts() if strict else []
    for doubt in doubts:
        print(f"Not shown to be well: {doubt}.", file=sys.stderr)
    sys.exit(1 if result.failed or doubts else 0)


@app.command()
@click.argument("folders", nargs=-1, required=True, type=Path)
@click.option("--out", type=Path, help="A folder for across.html. Default: reports/runs.")
def across(folders: list[Path], out: Path | None) -> None:
    """Write one page with every claim on each GPU, given a folder of reports from each."""
    from gpukit.report.across import page
    from gpukit.report.export import write_index

    folder = out or files.runs_folder()
    text = page(folders, folder)
    files.require_writable(folder)
    files.require_free(folder, "across", ".html")
    files.write_atomically(folder / "across.html", text)
    for each in folders:
        if each.resolve().parent == folder.resolve():  # Its index can then lead to the page.
            write_index(each)
    print(f"Open {folder / 'across.html'}")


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


def _stop(number: int, _: Any) -> None:
    for each in _SIGNALS:
        signal.signal(each, signal.SIG_IGN)  # A second signal must not cut the clearing up short.
    os.write(2, b"Stopped. The same command carries on from the finished cases.\n")
    sys.exit(128 + number)


def main(arguments: list[str] | None = None) -> None:
    # jsonschema would import this optional parser, which takes seconds. Notebooks hold no IRIs.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    # Colab's ipykernel and jupyter_client would warn of things that are nothing to the user.
    os.environ.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")
    warnings.filterwarnings("ignore", "Parsing dates", DeprecationWarning)
    if arguments is None:  # A caller in Python keeps its own handlers.
        for each in _SIGNALS:
            signal.signal(each, _stop)
    try:
        app(arguments, prog_name="gpukit")
    except (GpukitError, OSError) as error:
        print(without_passwords(str(error)), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError | RecordError) else 1)
