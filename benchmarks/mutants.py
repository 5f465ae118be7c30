"""Hold the check to its targets, on right kernels that are broken by rule. This needs a GPU.

    python benchmarks/mutants.py [--closures]

Each variant races the right kernel with default settings. A mutant is checked against a fixed
answer, which is the weakest check, and an honest variant against each of the three kinds. Mutants
that the race calls right then go through compute-sanitizer, as `gpukit run` would take them. The
arrays are given in `args=`. With `--closures` they are not, and there is no target for mutants.
"""

import json
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import nbformat
from mutation.calls import trial
from mutation.rules import Variant, variants

import gpukit
from gpukit.device.current import current
from gpukit.measure.race import measure
from gpukit.run import notebooks, sanitizer

MAX_CALLED_RIGHT = 0.02
PROCESSES = 6
WITH_ARGS = "--closures" not in sys.argv
MAX_SECONDS = 120  # A variant that takes longer has hung.
_NOTEBOOK = """import gpukit
from mutation import calls, rules
lab = gpukit.Experiment("mutants", globals())
for variant in rules.variants():
    if str(variant) in names:
        lab.sweep(str(variant), lambda: calls.trial(variant, with_args=with_args))"""

Outcome = tuple[str, str]  # This is the result, and the note.


def outcome_of(variant: Variant) -> Outcome:
    """Return the worst that any of the checks says."""
    for check in ("array", "original", "function") if variant.honest else ("array",):
        race, _ = measure(trial(variant, check, WITH_ARGS), cold=True, budget=1, seed=0)
        if variant.honest and race["original"].result != "right":
            return race["original"].result, f"the original: {race['original'].note}"
        if race["variant"].result != "right":
            break
    return race["variant"].result, race["variant"].note


def _serve(pending: list[Variant], results: Connection) -> None:
    for variant in pending:
        try:
            found = outcome_of(variant)
            current().synchronize()
        except gpukit.DeviceError as error:
            results.send(("faulted", str(error)))
            os._exit(0)
        results.send(found)


def outcomes_of(share: list[Variant]) -> dict[Variant, Outcome]:
    """A mutant may fault the GPU, which ends its process. Another then takes the rest."""
    found: dict[Variant, Outcome] = {}
    context = multiprocessing.get_context("spawn")
    while pending := share[len(found) :]:
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(pending, writer))
        process.start()
        writer.close()
        for variant in pending:
            found[variant] = reader.recv() if reader.poll(MAX_SECONDS) else ("hung", "")
            if found[variant][0] in ("faulted", "hung"):
                break
        process.kill()
    return found


def sanitizer_findings(chosen: list[Variant]) -> dict[str, dict[str, str]]:
    cells = [f"names = {json.dumps(list(map(str, chosen)))}\nwith_args = {WITH_ARGS}", _NOTEBOOK]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    notebook.cells[0].metadata.tags = ["parameters"]
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "mutation").symlink_to(Path(__file__).resolve().with_name("mutation"))
        nbformat.write(notebook, path := Path(folder) / "mutants.ipynb")
        found = sanitizer.check(notebooks.find(str(path)), {}, wanted=True)
    if missed := set(map(str, chosen)) - {*found.sweeps, *found.findings}:
        print(f"compute-sanitizer did not get through {len(missed)} variants: {found.why_not}")
    return found.findings


def main() -> None:
    every = sorted(variants(), key=lambda variant: variant.subject.startswith("triton"))
    with ThreadPoolExecutor(PROCESSES) as threads:
        shares = threads.map(outcomes_of, [every[n::PROCESSES] for n in range(PROCESSES)])
        found = {variant: outcome for share in shares for variant, outcome in share.items()}
    mutants = [variant for variant in every if not variant.honest]
    honest = [variant for variant in every if variant.honest]
    for title, group in (("mutants", mutants), ("honest variants", honest)):
        print(f"{len(group)} {title} in a race:", dict(Counter(found[each][0] for each in group)))

    survivors = [variant for variant in mutants if found[variant][0] == "right"]
    print("Left for compute-sanitizer:", *survivors, sep="\n  ", flush=True)
    doubted = [*survivors, *honest]
    with ThreadPoolExecutor(PROCESSES) as threads:
        parts = threads.map(sanitizer_findings, [doubted[n::PROCESSES] for n in range(PROCESSES)])
        findings = {name: finding for part in parts for name, finding in part.items()}
    for variant in survivors:
        print(f"  {variant}: {findings.get(str(variant), {}).get('variant', 'CALLED RIGHT')}")
    blamed = [each for each in honest if found[each][0] != "right" or str(each) in findings]
    for variant in blamed:
        print(f"  HONEST {variant}: {findings.get(str(variant)) or found[variant]}")
    for variant in mutants:
        if found[variant][0] in ("unchecked", "failed", "hung"):
            print(f"  {variant}: {found[variant][0]}, {found[variant][1][:120]}")

    right = sum(str(variant) not in findings for variant in survivors)
    print(f"Called right: {right} of {len(mutants)} mutants, where {MAX_CALLED_RIGHT:.0%} may be.")
    print(f"Not called right: {len(blamed)} of {len(honest)} honest variants, where none may be.")
    sys.exit(bool(blamed) or (WITH_ARGS and right > MAX_CALLED_RIGHT * len(mutants)))


if __name__ == "__main__":
    main()
