"""One page with every claim on each of several GPUs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from gpukit.errors import UsageError
from gpukit.report.export import reports_in
from gpukit.report.templating import render
from gpukit.results.claims import Verdict

UNDECIDED = ("not measured", "inconclusive")


def page(folders: Sequence[Path]) -> str:
    """Return the page for some folders, each of which holds the reports of one GPU."""
    runs = {folder: list(reports_in(folder).values()) for folder in dict.fromkeys(folders)}
    for folder, summaries in runs.items():
        if not summaries:
            raise UsageError(f"{folder} holds no report. `gpukit run --out {folder}` writes them.")
        if len({each.machine.gpu for each in summaries}) > 1:
            raise UsageError(f"{folder} holds reports from several GPUs: give each its own folder.")
    gpus = {folder: summaries[0].machine.gpu for folder, summaries in runs.items()}
    twice = {gpu for gpu, count in Counter(gpus.values()).items() if count > 1}
    claims: dict[str, dict[str, list[tuple[str, Verdict]]]] = defaultdict(lambda: defaultdict(list))
    for number, (folder, summaries) in enumerate(runs.items(), start=1):
        if gpus[folder] in twice:
            gpus[folder] += f" (run {number})"
        name = gpus[folder]
        for summary in summaries:
            for verdict in summary.verdicts:
                claims[summary.title or summary.name][verdict.claim].append((name, verdict))
    decided = {
        (title, claim): [v.outcome for _, v in each if v.outcome not in UNDECIDED]
        for title, found in claims.items()
        for claim, each in found.items()
    }
    values = {
        "gpus": list(gpus.values()),
        "claims": claims,
        "compared": sum(len(outcomes) > 1 for outcomes in decided.values()),
        "differing": {key for key, outcomes in decided.items() if len(set(outcomes)) > 1},
    }
    return render("across.html", title="Do the claims hold on other GPUs?", **values)
