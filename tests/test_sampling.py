import hashlib

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from steerlet import keys
from steerlet.lm.sampling import draw, top
from steerlet.models.settings import Sampling


@pytest.mark.parametrize("vocabulary", [7, 512, 700])
@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(0.6), Sampling(top_k=5), Sampling(top_p=0.7), Sampling(1.5, 300, 0.9)]
)
def test_draws_follow_the_distribution_that_transformers_filters_give(vocabulary, sampling):
    count = 20_000
    logits = 2 * torch.randn(1, vocabulary, generator=torch.Generator().manual_seed(1))
    filtered = TemperatureLogitsWarper(sampling.temperature)(None, logits)
    filtered = TopPLogitsWarper(sampling.top_p)(None, TopKLogitsWarper(sampling.top_k or vocabulary)(None, filtered))
    expected = count * filtered.softmax(-1)[0]

    uniforms = torch.from_numpy(keys.uniforms(("test",), 2 * count)).view(count, 2)
    seen = draw(logits.repeat(count, 1), uniforms, sampling).bincount(minlength=vocabulary)
    assert seen[expected == 0].sum() == 0
    assert ((seen - expected).abs() <= 4.5 * expected.sqrt() + 2).all()


@pytest.mark.parametrize("uniform", [2.0**-53, 1 - 2.0**-53])
def test_the_extreme_uniforms_never_draw_an_impossible_token(uniform):
    logits = torch.full((1, 600), -torch.inf)
    logits[0, 300] = 0
    assert draw(logits, torch.full((1, 2), uniform, dtype=torch.float64), Sampling()).item() == 300


@pytest.mark.parametrize("vocabulary", [100, 10_240, 10_300])
def test_the_search_by_blocks_finds_the_top_tokens(vocabulary):
    logits = torch.randn(4, vocabulary, generator=torch.Generator().manual_seed(0))
    logits[1, -7:] += 9
    logits[2, 40:60] += 9
    logits[3, 10:] = -torch.inf
    assert all(map(torch.equal, top(logits, 10), logits.topk(10)))


def test_keyed_draws_are_the_hash_that_stored_runs_depend_on():
    stream = hashlib.shake_128(b'[3, "negative", 5]').digest(16)
    words = [int.from_bytes(stream[i : i + 8], "little") for i in (0, 8)]
    assert keys.uniforms((3, "negative", 5), 2).tolist() == [((word >> 12) + 0.5) / 2**52 for word in words]
    assert keys.integer(3, "negative", 5) == words[0] >> 1


def test_neighbouring_keys_give_unrelated_draws():
    draws = np.stack([keys.uniforms((0, row), 4000) for row in range(6)])
    assert np.abs(np.corrcoef(draws) - np.eye(6)).max() < 0.06
