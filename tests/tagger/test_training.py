import itertools

import numpy as np
import pytest

import gpukit
from gpukit.tagger import corpus, cpu, gpu, model
from gpukit.tagger.corpus import Example
from gpukit.tagger.training import CPU_ONLY, GRAPH, Trainer

SIZES = model.Sizes(layers=2, mixed=16, cells=8)


def sentence(rng):
    """A rule that position alone cannot tell: ducks do things, and bread has them done to it."""
    words = list(rng.choice(["ducks", "bread", "the", "wet"], rng.integers(2, 8)))
    at = int(rng.integers(len(words)))
    words[at] = "eat"
    roles = [{"ducks": "ARG0", "bread": "ARG1", "eat": "V"}.get(word, "_") for word in words]
    return Example(words, at, "eat", roles)


EXAMPLES = [sentence(np.random.default_rng(seed)) for seed in range(60)]
VOCABULARY = corpus.Vocabulary(EXAMPLES)


def first_batches(count, size=4):
    encoded = [VOCABULARY.encode(example) for example in EXAMPLES]
    return list(itertools.islice(corpus.shuffled(encoded, size, 0), count))


def test_the_gpus_gradients_are_the_cpus_and_those_match_a_finite_difference():
    (batch,), weights = first_batches(1), model.initial_weights(VOCABULARY.size, 4, SIZES, 0)
    loss, expected = model.gradients(cpu, weights, *batch, "host")
    placed = {name: gpukit.to_device(value) for name, value in weights.items()}
    there = [gpukit.to_device(array) for array in batch]
    with gpukit.no_transfers():
        found_loss, found = model.gradients(gpu, placed, *there, "tuned")
    np.testing.assert_allclose(found_loss.get(), loss, rtol=1e-5)
    assert found.keys() == weights.keys()
    for name, gradient in expected.items():
        np.testing.assert_allclose(found[name].get(), gradient, atol=2e-5, err_msg=name)
        step = 0.02 * gradient / np.linalg.norm(gradient)
        ahead, behind = (
            model.gradients(cpu, weights | {name: weights[name] + s}, *batch, "host")[0].sum()
            for s in (step, -step)
        )
        assert (ahead - behind) / 2 == pytest.approx((gradient * step).sum(), rel=0.02), name


@pytest.mark.parametrize("way", ["per_sequence_double_copy", "tuned", GRAPH])
@pytest.mark.paths
def test_every_way_trains_alike(way):
    trainers = [Trainer(VOCABULARY, each, 4, 0.02, SIZES) for each in (CPU_ONLY, way)]
    for trainer, batch in itertools.product(trainers, first_batches(4)):
        trainer.step(batch)
    np.testing.assert_allclose(trainers[1].losses(), trainers[0].losses(), rtol=1e-3)


def test_it_learns_to_tag_sentences_that_it_has_not_seen():
    trainer = Trainer(VOCABULARY, CPU_ONLY, 80, 0.02, SIZES)
    for batch in first_batches(80, size=7):
        trainer.step(batch)
    unseen = [sentence(np.random.default_rng(seed)) for seed in range(100, 150)]
    features, tags, lengths = corpus.pad([VOCABULARY.encode(each) for each in unseen], 50)
    emissions, _ = model.emissions_of(cpu, trainer.weights, features, lengths)
    scores = (trainer.weights[name] for name in ("transitions", "start", "end"))
    found = gpukit.crf_decode(emissions, *scores, lengths=lengths, variant="host").tags
    assert (found == tags).sum() / lengths.sum() > 0.97
