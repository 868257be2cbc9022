"""Batches that size themselves give the samples of the whole batch."""

import pytest
import tiny
import torch
from jobs import curve
from values import e_count

import steerlet
from steerlet.lm import memory
from steerlet.lm.forward import Forward


@pytest.fixture
def card(monkeypatch):
    """Call it with the most rows that a pass of the LM has room for. It gives the rows of each pass."""

    def limited(most):
        read, passes = Forward._read, []

        def short_of_memory(forward, cache, given, logits):
            passes.append(len(given))
            if len(given) > most:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return read(forward, cache, given, logits)

        monkeypatch.setattr(Forward, "_read", short_of_memory)
        return passes

    return limited


@pytest.mark.parametrize("resample", ["whole", "smc"])
def test_generation_halves_its_batch_and_remembers(models, card, resample):
    given = {"scorer": e_count, "candidates": 4, "samples": 3, "max_new_tokens": 4, "resample": resample}
    given.update(lm=steerlet.load_lm(models["llama"]), block_tokens=2)
    wanted, passes = steerlet.generate(tiny.SUBJECTS[:3], **given), card(5)
    assert steerlet.generate(tiny.SUBJECTS[:3], **given) == wanted and max(passes) > 5
    passes.clear()
    assert steerlet.generate(tiny.SUBJECTS[:3], **given) == wanted and max(passes) <= 5
    card(0)
    with pytest.raises(torch.OutOfMemoryError):
        steerlet.generate("The", **given)


def test_a_batch_that_would_not_fit_is_never_tried(models, card, monkeypatch):
    lm, passes = steerlet.load_lm(models["llama"]), card(64)
    cache = next(x for x in lm.model(torch.tensor([[1, 2, 3]])).values() if hasattr(x, "layers"))
    assert 3 * lm.footprint.cached_per_token == sum(x.keys.nbytes + x.values.nbytes for x in cache.layers)
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 1.3 * lm.footprint.of_batch(1, 4, 8, 20))
    steerlet.generate("The", lm=lm, samples=32, max_new_tokens=20)
    assert max(passes) == 8


def test_features_are_the_same_in_halves(models, card):
    lm, texts = steerlet.load_lm(models["llama"]), [list(range(1, 2 + row % 5)) for row in range(9)]
    wanted = lm.features(texts, 8)
    card(2)
    torch.testing.assert_close(lm.features(texts, 8), wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("recipe", ["energy", "voice"])
def test_training_goes_on_with_the_same_samples(cli, card, models, corpus, tmp_path, recipe):
    given = {"model.lm": models["gpt2"], "data.source": corpus, "data.batch_size": 40, "samples.prompts": 0}
    given.update({"trainer.accelerator": "cpu", "trainer.max_steps": 2})
    own = {
        "energy": {"model.network": "lexical", "data.prefix_tokens": 4, "data.continuation_tokens": 4},
        "voice": {
            "data.max_tokens": 12,
            "negatives.tokens": 3,
            "negatives.plain_steps": 0,
            **tiny.QUICK_VOICE,
            "data.batch_size": 40,
        },
    }
    command = ["train", "--config", recipe, "--config=smoke", *tiny.flags({**given, **own[recipe]})]
    cli(*command, "--run_dir=whole")
    card(64)
    assert "ran out of memory" in cli(*command, "--run_dir=halved").err
    torch.testing.assert_close(curve(tmp_path / "halved"), curve(tmp_path / "whole"), atol=1e-5, rtol=0)
