"""Every family of LM generates, steers and trains."""

import families
import pytest
import tiny
import torch
import transformers
from families import FAMILIES
from test_engine import assert_matches_stock
from test_steering import PROMPTS, WORDS, greedy_distributions, sine_head, started

import steerlet
from steerlet import Pplm
from steerlet.guides.energy.networks import CausalEnergy
from steerlet.guides.pplm.cache import SteerableCache
from steerlet.lm.frozen import FrozenLM
from steerlet.networks.backbones import has_unused_weights
from steerlet.tokenization.tokens import Tokens


@pytest.fixture(scope="module")
def folder_of(models, tmp_path_factory):
    root, tokenizer = tmp_path_factory.mktemp("families"), Tokens.load(models["gpt2"]).tokenizer

    def saved(name):
        if not (root / name).exists():
            tiny.save(root / name, families.build(name, len(tokenizer)), tokenizer)
        return str(root / name)

    return saved


def written(lm, **arguments):
    return [sample.token_ids for sample in steerlet.generate(PROMPTS, lm=lm, **{"max_new_tokens": 6, **arguments})]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_generates_and_steers(folder_of, name):
    family, lm = FAMILIES[name], steerlet.load_lm(folder_of(name), device="cpu")
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder_of(name), attn_implementation="eager")
    assert lm.has_keys_and_values == family.has_keys

    contexts = [lm.tokens.context(ids) for ids in lm.tokens.encode(PROMPTS)]
    for context, found in zip(contexts, written(lm, greedy=True), strict=True):
        given = torch.tensor([context])
        whole = stock.generate(given, attention_mask=torch.ones_like(given), do_sample=False, max_new_tokens=6)
        assert found == [token for token in whole[0, len(context) :].tolist() if token not in lm.stops]

    assert_matches_stock(lm, stock)  # Cached equals uncached.

    guide = {"words": WORDS, "method": "pplm" if family.has_keys else "weighted"}
    assert written(lm, **guide, strength=0) == written(lm)

    ids, steered = lm.tokens.encode([" the a"])[0], greedy_distributions(lm, PROMPTS[:1], 1, **guide)[0, 0]
    plain = stock(torch.tensor(contexts[:1])).logits[0, -1].softmax(-1)
    assert steered[ids].sum() > 1.1 * plain[ids].sum()
    if family.has_keys:  # With no step, the steered cache must stay the plain one.
        still = greedy_distributions(lm, PROMPTS[:1], 5, words=WORDS, pplm=Pplm(stepsize=0))[0]
        text = torch.tensor([contexts[0] + still.argmax(-1).tolist()])
        torch.testing.assert_close(still, stock(text).logits[0, -6:-1].softmax(-1), atol=1e-4, rtol=0)
    else:
        with pytest.raises(steerlet.UserError, match="--method weighted"):
            written(lm, words=WORDS)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_head_steers_a_family_by_its_own_pooled_states_whatever_the_batch(folder_of, name):
    lm = steerlet.load_lm(folder_of(name), device="cpu")
    guide = {"attribute": (sine_head(lm, 0.5), "1"), "method": "pplm" if FAMILIES[name].has_keys else "weighted"}
    short = {"samples": 2, "max_new_tokens": 3}
    assert written(lm, **guide, **short) == written(lm, **guide, **short, batch_size=1) != written(lm, **short)

    (ids,), tried = lm.tokens.encode(PROMPTS[:1]), [7, 9]
    with lm.running():
        rows = started(lm, [[0, *ids]], 2, **guide).rows
        rows.advance()
        found = rows.pooled(rows.cache.tried(torch.tensor([tried])))[0]
    torch.testing.assert_close(found, lm.features([[*ids, token] for token in tried], 64), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["mistral", "gemma2", "bloom", "lfm2", "qwen3_5_text", "falcon_h1"])
def test_the_gradient_by_the_cache_equals_finite_differences(models, name):
    """Through sliding windows, capped logits and recurrent layers."""
    lm = FrozenLM(families.build(name, 50), Tokens.load(models["gpt2"]), name)
    with torch.no_grad():
        cache = SteerableCache(lm.prefill([[0, 5, 9, 2, 7, 7, 3]]), [0], 1)
        _, logits, graph = cache.read(with_graph=True)
        direction = torch.arange(50.0).sin()[None]
        gradient = cache.gradient(direction, graph, slice(6), None)
        sizes, moved = 0.003 / gradient.norms(), []
        for sign in (1, -1):
            twin = cache.clone()
            twin.descend(gradient, sign * sizes)
            moved.append((twin.read()[1] * direction).sum())
        torch.testing.assert_close(cache.read()[1], logits)
    assert float(moved[1] - moved[0]) / 2 == pytest.approx(0.003 * float(gradient.norms().sum()), rel=0.02)


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "mamba", "falcon_h1", "qwen3_5_text", "openai-gpt"])
def test_a_causal_energy_scores_alike_with_and_without_its_cache(models, name):
    network = CausalEnergy(families.build(name, 50).base_model, Tokens.load(models["gpt2"]), None)
    torch.nn.init.normal_(network.projection.weight)
    texts = ([[5, 6, 7, 8]], [[[9 + row, 3, 4] for row in range(4)]])
    with torch.no_grad():
        cached = network(*texts)
    torch.testing.assert_close(cached, network(*texts).detach(), atol=1e-3, rtol=1e-4)


def test_only_the_multimodal_family_has_weights_that_text_leaves_out():
    assert [name for name in FAMILIES if has_unused_weights(families.build(name, 50))] == ["gemma3"]


@pytest.mark.parametrize(("name", "told"), [("qwen3", False), ("gemma3", False), ("mamba", True)])
def test_the_line_that_a_heads_training_prints_works(cli, folder_of, name, told):
    given = {"model.lm": folder_of(name), "data.max_tokens": 8, "trainer.accelerator": "cpu", "run_dir": "run"}
    said = cli("train", "--config=attribute", "--config=smoke", *tiny.flags(given))
    assert ("--method weighted" in said.err.partition("Training in")[0]) == told
    line = said.out.partition("Try it: steerlet")[2].replace('"Some text"', "A")
    assert cli(*line.split(), "--max_new_tokens=3", "--json").rows


@pytest.mark.parametrize("name", ["mamba", "falcon_h1"])
def test_a_decoder_on_mamba_learns_through_lora(cli, folder_of, corpus, name):
    given = {"model.lm": folder_of(name), "model.lora_rank": 2, "model.conditioning": "progress", "run_dir": "run"}
    given.update({"data.max_tokens": 16, "data.source": corpus, "trainer.accelerator": "cpu"})
    cli("train", "--config=bridge_decoder", "--config=smoke", *tiny.flags(given))
    assert steerlet.generate(plan="run", max_new_tokens=4, device="cpu")[0].token_ids
    before, after = (steerlet.load_lm(one, device="cpu").model.state_dict() for one in (folder_of(name), "run"))
    changed = {key.split(".")[-2] for key in before if "proj" in key and not before[key].equal(after[key])}
    assert "in_proj" in changed
    assert "out_proj" not in changed
