"""Each figure in the README's findings, as it is worked out from a published record's summary."""

import re

from gpukit import files

FINDINGS = (files.ROOT / "README.md").read_text().partition("## Install")[0]
FIGURE = r"\d[\d.]*[×%]"


def require_true(summary):
    """Every ratio and share in the README's words on this run is one that the run gives."""
    verdicts = {v.claim.partition(". ")[0]: v for v in summary.verdicts}
    found = {number: v.measured.value for number, v in verdicts.items()}
    words = globals()[summary.name](found, summary)
    for phrase in words:
        assert phrase in " ".join(FINDINGS.split())

    for row in re.findall(rf"(?m)^\|.*{summary.name}\.html.*", FINDINGS):
        _, _, _, verdict, ours, _ = row.split("|")
        assert verdict.strip().lower().startswith(f"**{summary.main_verdict.outcome}**")
        if summary.name not in ("lstm_backward", "crf_gpu_utilization"):  # The atlas gives theirs.
            verdict += ours
        assert set(re.findall(FIGURE, verdict)) <= set(re.findall(FIGURE, " ".join(words)))


def reached(summary, words):
    """Return the values of the targets whose text has these words."""
    texts = [each.reached for each in summary.targets if words in each.text]
    return [float(text.rstrip("×%")) for text in texts]


def maxout_parallelism(found, summary):
    (share,) = reached(summary, "Lowest share")
    return [f"{found['1']:.1f}× at the size", f"{share:.0f}% of the copy limit"]


def softmax_dims(found, summary):
    return [
        ", ".join(f"{found[number]:.1f}×" for number in ("1a", "1b", "1c")),
        f"{summary.standings[0].over_peer:.2f}× the fastest peer, forward",
        f"fast call {found['2a']:.2f}× the time, and our kernel {found['2b']:.2f}×",
    ]


def layernorm_block_size(found, summary):
    least = min(reached(summary, "Forward speed-up"))
    return [f"up to {found['6']:.1f}× the time", f"{least:.1f}× the fastest peer on long rows"]


def lstm_backward(found, summary):
    return [f"**: {found['1']:.2f}×"]


def crf_gpu_utilization(found, summary):
    return [f"**: {found['1a']:.0%} idle"]


def shape_atlas(found, summary):
    lstm, crf, *_ = summary.standings
    mean, median, worst = re.findall(FIGURE, summary.reply)[1:4]
    return [
        f"{lstm.over_peer:.2f}× cuDNN on random shapes, and {lstm.least_over_peer:.2f}× at worst",
        f"{crf.over_peer:.0f}× PyTorch on random shapes, and {crf.least_over_peer:.1f}× at worst",
        f"{mean} the fastest peer's speed, with a median of {median} and {worst} at worst",
    ]
