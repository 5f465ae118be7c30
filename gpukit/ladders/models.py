"""These are softmax, layernorm and maxout at the sizes that published models give them.

Widths, heads, contexts and vocabularies are those of each model's published configuration. The
batch and the dtype are ours, chosen so that a case moves between 50 MB and 1 GB.

The models were split into two halves before any plan was fitted to them. Fit plans to TUNING
alone: a figure from JUDGING counts only while no plan has been shaped by it.
"""

from typing import Any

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


def cases(half: str) -> list[dict[str, Any]]:
    """Return the cases of the ``"tuning"`` or the ``"judging"`` half, for ``atlas.trial``."""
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
