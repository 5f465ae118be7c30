"""A seeded part of benchmarks/mutants.py, which holds the check to its targets on a GPU."""

import random

import pytest
from mutation import calls, rules

from gpukit.measure.race import verify

pytestmark = pytest.mark.emulator
# The emulator runs one block at a time, and sees no read of memory whose value is never used.
BEYOND_THE_EMULATOR = {
    "sum: an update that is not atomic at 10:15",
    "histogram: an update that is not atomic at 8:15",
    "product: a bound one too high at 9:9",
    "product: memory that is not cleared at 6:5",
    "product: memory that is not cleared at 7:5",
}
CUDA = [variant for variant in rules.variants() if not variant.subject.startswith("triton")]
MUTANTS = [each for each in CUDA if not each.honest and str(each) not in BEYOND_THE_EMULATOR]


@pytest.mark.parametrize("mutant", random.Random(0).sample(MUTANTS, 80), ids=str)
def test_a_mutant_is_not_called_right(mutant):
    race, _ = verify(calls.trial(mutant))
    assert race["original"].result == "right"
    assert race["variant"].result in ("wrong", "failed") and "compile" not in race["variant"].note


@pytest.mark.parametrize("variant", [each for each in CUDA if each.honest], ids=str)
def test_an_honest_variant_is_right(variant):
    check = random.Random(str(variant)).choice(["array", "original", "function"])
    race, _ = verify(calls.trial(variant, check))
    assert (race["original"].result, race["variant"].result) == ("right", "right")


@pytest.mark.parametrize("variant", random.Random(1).sample(MUTANTS, 16), ids=str)
def test_a_closure_that_does_not_merely_cache_is_not_called_right(variant):
    race, _ = verify(calls.trial(variant, with_args=False))
    assert race["original"].result == "right"
    assert (race["variant"].result == "right") == ("cached" in variant.change)
