"""The atlas's cases: some that nobody picked, drawn from a seed, and those of published models."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpukit.check.trial import Trial
from gpukit.device.current import limited_to
from gpukit.device.interface import Work
from gpukit.errors import UnavailableError
from gpukit.ladders import layernorm, maxout, softmax
from gpukit.peers import impatient
from gpukit.results.timing import Timing

NO_CLUSTERS = "no clusters"  # This contender is ours, planned as for a GPU from before Hopper.
KINDS = list(itertools.product(("softmax", "layernorm", "maxout"), ("forward", "backward")))
DTYPES = ("float32", "bfloat16", "float64", "float16")
MIN_BYTES = 2**15
LONGEST = 10_000_000
LANDMARKS = (2, 50_257, LONGEST)  # Every kind of case gets each of these lengths once.


def draw(count: int, megabytes: float, seed: int) -> list[dict[str, Any]]:
    """Draw cases that each move up to about ``megabytes``. A short draw starts a longer one."""
    rng = np.random.default_rng(seed)
    cases = []
    most = max(megabytes * 1e6, MIN_BYTES)
    for number in range(count):
        turn, kind = divmod(number, len(KINDS))
        operation, direction = KINDS[kind]
        dtype = str(rng.choice(DTYPES))
        each = _bytes_for_each(operation, direction, dtype)
        size = _log_uniform(rng, MIN_BYTES, most) / each
        if turn < len(LANDMARKS) and LANDMARKS[turn] * 2 <= most:
            length = LANDMARKS[turn]
            inner = 1
            size = _log_uniform(rng, most / 16, most) / each
        else:
            inner = _inner(rng, size / 2) if operation == "softmax" else 1
            # Most models' rows are shorter than 65,536, so half of ours are sure to be.
            longest = min(size / inner, rng.choice([2**16, LONGEST]))
            length = _shaped(rng, _log_uniform(rng, 2, longest))
        cases.append(
            {
                "operation": operation,
                "direction": direction,
                "dtype": dtype,
                "outer": max(round(size / (length * inner)), 1),
                "length": length,
                "inner": inner,
                "offset": int(rng.choice([0, 1, 3], p=[0.8, 0.1, 0.1])),
            }
        )
    return cases


def _bytes_for_each(operation: str, direction: str, dtype: str) -> float:
    arrays = 2.0 if direction == "forward" else 3.0
    if operation == "maxout":
        arrays = 1.5
    return arrays * np.dtype(dtype).itemsize


def draw_lstms(count: int, seed: int) -> list[dict[str, Any]]:
    """Sizes are drawn again until a training step takes no more than some tens of milliseconds."""
    rng = np.random.default_rng([seed, 1])
    cases = list[dict[str, Any]]()
    while len(cases) < count:
        steps, batch = (round(_log_uniform(rng, *ends)) for ends in [(20, 512), (0.6, 1024)])
        hidden, other = (max(_shaped(rng, _log_uniform(rng, 64, 2300)), 64) for _ in range(2))
        width = other // 2 if rng.random() < 0.5 else hidden
        ragged = rng.random() < 0.25
        if hidden <= 2048 and steps * batch * (hidden + width) <= min(3e7, 3e10 / hidden):
            dtype = ("float16", "float32", "bfloat16", "float32", "float64")[len(cases) % 5]
            sizes = {"steps": steps, "batch": batch, "hidden": hidden, "width": width}
            cases.append({"dtype": dtype, **sizes, "ragged": ragged})
    return cases


def draw_crfs(count: int, seed: int) -> list[dict[str, Any]]:
    """Draw CRFs, the first with 2 and 1,024 tags. PyTorch keeps all pairs, which limits sizes."""
    rng = np.random.default_rng([seed, 2])
    cases = list[dict[str, Any]]()
    while len(cases) < count:
        ranges = [(16, 256), (0.6, 512), (2, 1024)]
        steps, batch, tags = (round(_log_uniform(rng, *ends)) for ends in ranges)
        tags = (2, 1024)[len(cases)] if len(cases) < 2 else tags
        if steps * max(batch, 8) * tags**2 <= 2e8:
            cases.append({"steps": steps, "batch": batch, "tags": tags})
    return cases


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(max(low, high))))


def _inner(rng: np.random.Generator, most: float) -> int:
    sizes = [1, 1, 3, _shaped(rng, _log_uniform(rng, 2, 1000))]
    sizes.append(_shaped(rng, _log_uniform(rng, 1024, 10_000)))
    return int(rng.choice([size for size in sizes if size <= most]))


def _shaped(rng: np.random.Generator, size: float) -> int:
    """Return a size near this one: as it comes, a multiple of 8, a power of two or a prime."""
    whole = round(size)
    prime = next(n for n in range(whole, 1, -1) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return int(rng.choice([whole, whole // 8 * 8 or whole, 2 ** int(math.log2(whole)), prime]))


def trial(
    contenders: Sequence[str],
    operation: str,
    direction: str,
    dtype: str,
    outer: int,
    length: int,
    inner: int,
    offset: int = 0,
    seed: int = 0,
) -> Trial:
    """``offset`` is how many elements past an aligned address the large inputs start."""
    absent = {"softmax": [], "layernorm": ["cudnn"], "maxout": ["cudnn", "liger"]}[operation]
    names = [name for name in contenders if name not in (NO_CLUSTERS, *absent)]
    options: dict[str, Any] = {"direction": direction, "seed": seed, "offset": offset}
    if operation == "softmax":
        shape = (outer, length, inner) if inner > 1 else (outer, length)
        made = softmax.trial(names, shape, 1, dtype, **options)
    elif operation == "layernorm":
        made = layernorm.trial(names, outer, length, dtype, **options)
    else:
        made = maxout.trial(names, outer, 1, length, dtype, **options)

    works = dict(made.contenders)
    if NO_CLUSTERS in contenders:
        works[NO_CLUSTERS] = functools.partial(without_clusters, works["tuned"])
    for name in set(contenders) & set(absent):
        works[name] = functools.partial(_lacks, name, operation)
    for name in {"cudnn", "liger"} & set(names):
        works[name] = impatient(works[name], works["torch"]) if "torch" in works else works[name]
    return replace(made, contenders={name: works[name] for name in contenders})


def _lacks(name: str, operation: str) -> None:
    raise UnavailableError(f"gpukit has no {name} contender for {operation}")


def without_clusters(work: Work) -> Any:
    with limited_to(cluster=1):
        return work()


def reads_twice(timing: Timing) -> bool:
    """Say whether our plan reads twice, which kernels/common/staged.cuh does in three launches."""
    return sum("/tuned" in launch.file for launch in timing.launches) >= 3


# These are softmax, layernorm and maxout at the sizes that published models give them. Widths,
# heads, contexts and vocabularies are those of each model's published configuration. The batch and
# the dtype are ours, chosen so that a case moves between 50 MB and 1 GB.
#
# The models were split into two halves before any plan was fitted to them. Fit plans to TUNING
# alone: a figure from JUDGING counts only while no plan has been shaped by it.

F, B, BOTH = ["forward"], ["backward"], ["forward", "backward"]
OPERATIONS = {
    "norm": "layernorm",
    "attention": "softmax",
    "vocabulary": "softmax",
    "segmentation": "softmax",
    "maxout": "maxout",
}

# Each row has a model, a layer, the (outer, length) or (outer, length, inner) that it reduces along
# its length, a dtype and the directions. The factors of `outer` are the batch, heads and tokens.
Layer = tuple[str, str, tuple[int, ...], str, list[str]]
TUNING: list[Layer] = [
    ("GPT-2 XL", "norm", (8 * 1024, 1600), "bfloat16", B),
    ("GPT-2 XL", "attention", (4 * 25 * 1024, 1024), "bfloat16", BOTH),
    ("GPT-2 XL", "vocabulary", (2 * 1024, 50_257), "bfloat16", F),
    ("GPT-J", "norm", (8 * 2048, 4096), "bfloat16", B),
    ("Falcon-7B", "norm", (4 * 2048, 4544), "bfloat16", BOTH),
    ("OPT-13B", "norm", (8 * 2048, 5120), "float16", B),
    ("OPT-66B", "norm", (2 * 2048, 9216), "float16", B),
    ("OPT-175B", "norm", (4 * 2048, 12_288), "float16", B),
    ("Nemotron-4 340B", "norm", (4096, 18_432), "bfloat16", B),
    ("Nemotron-4 340B", "vocabulary", (512, 256_000), "bfloat16", B),
    ("Swin-T", "norm", (128 * 56 * 56, 96), "float16", BOTH),
    ("Swin-T", "attention", (128 * 3 * 56 * 56, 49), "float16", F),
    ("DeepLabV3", "segmentation", (8, 21, 520 * 520), "float32", F),
    ("Whisper large", "norm", (16 * 1500, 1280), "float16", BOTH),
    ("Whisper large", "attention", (2 * 20 * 1500, 1500), "float16", F),
    ("DiT-XL/2", "norm", (128 * 256, 1152), "bfloat16", B),
    ("FLUX.1", "norm", (4096 + 512, 3072), "bfloat16", B),
]
JUDGING: list[Layer] = [
    ("BERT base", "norm", (64 * 512, 768), "float16", BOTH),
    ("BERT base", "attention", (32 * 12 * 512, 512), "float16", B),
    ("BERT base", "vocabulary", (4 * 512, 30_522), "float32", B),
    ("StableLM-3B", "norm", (4 * 4096, 2560), "bfloat16", B),
    ("StarCoder2-7B", "norm", (2 * 4096, 4608), "bfloat16", B),
    ("GPT-NeoX-20B", "norm", (4 * 2048, 6144), "float16", B),
    ("OPT-30B", "norm", (2 * 2048, 7168), "float16", B),
    ("Falcon-180B", "norm", (2 * 2048, 14_848), "bfloat16", BOTH),
    ("Qwen2", "vocabulary", (512, 151_936), "float32", F),
    ("spaCy", "maxout", (65_536 * 96, 3), "float32", BOTH),
    ("BLIP-2", "norm", (64 * 257, 1408), "float16", B),
    ("BLIP-2", "attention", (64 * 16 * 257, 257), "float16", F),
    ("ConvNeXt-T", "norm", (128 * 28 * 28, 192), "float32", F),
    ("SegFormer", "segmentation", (16, 150, 128 * 128), "float32", BOTH),
    ("XLS-R 2B", "norm", (16 * 499, 1920), "float16", B),
    ("Stable Diffusion 1.5", "norm", (16 * 4096, 320), "float16", B),
    ("Stable Diffusion 1.5", "attention", (16 * 8 * 4096, 77), "float16", F),
]


def model_cases(half: str) -> list[dict[str, Any]]:
    """Return the cases of the ``"tuning"`` or the ``"judging"`` half, for ``trial``."""
    return [
        {
            "model": model,
            "layer": layer,
            "half": half,
            "operation": OPERATIONS[layer],
            "direction": direction,
            "dtype": dtype,
            **dict(zip(("outer", "length", "inner"), (*shape, 1), strict=False)),
        }
        for model, layer, shape, dtype, directions in {"tuning": TUNING, "judging": JUDGING}[half]
        for direction in directions
    ]
