"""Steering vectors in generation: against hooks on `transformers`' own models."""

import json

import families
import pytest
import tiny
import torch
import transformers
from families import FAMILIES
from test_steering import PROMPTS, WORDS
from values import e_count, guided_logits, random_value, random_vector

import steerlet
from steerlet import Pplm
from steerlet.api.reweighing import Reweighable
from steerlet.lm.forward import Forward
from steerlet.lm.replies import Reply, teacher_force
from steerlet.lm.residual import decoder_layers


@pytest.fixture(scope="module")
def lm(models):
    return steerlet.load_lm(models["gpt2"], device="cpu")


def written(lm, guides, **more):
    return [x.token_ids for x in steerlet.generate(PROMPTS, lm=lm, guides=guides, **{"max_new_tokens": 6, **more})]


def add_after(layer, vector):
    def add(module, args, output):
        return output + vector if isinstance(output, torch.Tensor) else type(output)((output[0] + vector, *output[1:]))

    return layer.register_forward_hook(add)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_vector_is_a_hook_on_the_familys_own_model(name, tokenizer):
    lm, stock = steerlet.load_lm(families.build(name, 401), tokenizer=tokenizer), families.build(name, 401)
    guide = random_vector(lm, layer=0)
    stock.set_attn_implementation("eager")
    layer, vector = decoder_layers(stock)[0], guide.vectors()[0]
    given = torch.tensor([[0, 5, 9, 2, 7, 7, 3]])
    with torch.no_grad(), add_after(layer, vector):
        wanted = stock(given, use_cache=False).logits[0]
    assert (wanted - stock(given, use_cache=False).logits[0]).abs().max() > 0.01
    torch.testing.assert_close(guided_logits(lm, guide, [5, 9, 2], [7, 7, 3]), wanted[3:], atol=2e-4, rtol=0)
    with steerlet.steering(stock, guide), torch.no_grad():
        torch.testing.assert_close(stock(given, use_cache=False).logits[0], wanted)

    # Training reads replies under several vectors at once, and follows the gradient to them.
    learned, own = torch.stack([-vector, vector]).requires_grad_(), vector.clone().requires_grad_()
    forced = teacher_force(lm, [Reply([0, 5, 4], [8]), Reply([0, 5, 9, 2], [7, 7, 3])], {0: learned})
    forced.states[1, 1:].sin().sum().backward()
    with add_after(layer, own):
        states = Forward(stock).prefill([given[0].tolist()], lm.device)[2][0, 3:6]
    states.sin().sum().backward()
    torch.testing.assert_close(forced.states[1, 1:], states, atol=2e-4, rtol=0)
    torch.testing.assert_close(learned.grad[1], own.grad, atol=2e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.byte_tokenizer([tiny.END], bos_token=tiny.END, eos_token=tiny.END)


def test_mean_states_are_those_of_the_reply_alone(lm, models):
    stock = transformers.AutoModelForCausalLM.from_pretrained(models["gpt2"])
    replies = [Reply([0, 5, 4], [8]), Reply([0, 5, 9, 2], [7, 7, 3])]
    for reply, found in zip(replies, teacher_force(lm, replies, pools=[0]).means, strict=True):
        states = stock(torch.tensor([reply.context + reply.ids]), output_hidden_states=True).hidden_states[1]
        torch.testing.assert_close(found[0], states[0, len(reply.context) :].mean(0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["gemma2", "llama_bf16"])
def test_the_log_probabilities_of_training_are_the_lms(name, models, tokenizer):
    is_coarse = name == "llama_bf16"
    model = families.build("llama", 401).bfloat16() if is_coarse else families.build(name, 401)
    lm = steerlet.load_lm(model, tokenizer=tokenizer)
    found = lm.output_layer.log_probs(teacher_force(lm, [Reply([0, 5], [9, 2])]).states)[0]
    wanted = lm.logits_before([0, 5], [9, 2]).log_softmax(-1)
    torch.testing.assert_close(found, wanted, atol=0.1 if is_coarse else 1e-4, rtol=0)


def test_labels_weights_and_strength_are_spelled_in_every_way(lm, cli, models, tmp_path):
    guide = random_vector(lm, labels={"0": [0, -1], "1": [0, 1]})
    guide.save(tmp_path / "mood")
    toward, away = guide.network.vectors[0]
    stock, given = transformers.AutoModelForCausalLM.from_pretrained(models["gpt2"]), torch.tensor([[0, 5, 9]])
    cases = [
        (["mood:1"], {}, toward),
        (["mood:0"], {}, away),
        (["mood:1:-2"], {}, 2 * away),
        (["mood:0:-0.5", (guide, "0", 3)], {"strength": 2}, toward + 6 * away),
        ([(guide.toward("1"), 2)], {}, 2 * toward),
        ([(tmp_path / "mood", "1")], {"strength": 0}, 0 * toward),
    ]
    for guides, more, vector in cases:
        with torch.no_grad(), add_after(stock.transformer.h[0], vector):
            wanted = stock(given).logits[0, 1:]
        torch.testing.assert_close(guided_logits(lm, guides, [5], [9], **more), wanted, atol=2e-4, rtol=0)

    served = Reweighable(lm=lm, guides=["mood:1:2"], max_new_tokens=6)
    assert served.weights == {"mood:1": 2}
    assert [x.token_ids for x in served.generator({"mood:1": -1}).generate(PROMPTS)] == written(lm, "mood:0")

    random_vector(lm).save("plain")
    for spelling, told in {"mood": "name a label", "mood:2": "no label '2'", "plain:glad": "has no labels"}.items():
        assert told in cli("generate", "--guide", spelling, "--prompt=A", code=2).err
    assert "weight is nan" in cli("generate", "--guide=plain:nan", "--prompt=A", code=2).err
    assert "another model" in cli("generate", "--guide=plain", "--lm", models["other_gpt2"], "--prompt=A", code=2).err
    with pytest.raises(steerlet.UserError, match="another model"):
        steerlet.steering(transformers.AutoModelForCausalLM.from_pretrained(models["other_gpt2"]), "plain").__enter__()
    with pytest.raises(steerlet.UserError, match="give vectors, voices"):
        steerlet.steering(stock, ["plain", "weather"]).__enter__()


@pytest.mark.parametrize(
    "others",
    [
        {"ban": ["the"], "samples": 2, "stop": "e"},
        {"scorer": e_count, "candidates": 3, "resample": "smc", "block_tokens": 2},
        {"words": WORDS, "pplm": Pplm(stepsize=0.05, num_iterations=1)},
    ],
)
def test_beside_other_guides_it_is_as_if_the_lm_held_it(lm, models, others):
    guide, value = random_vector(lm), random_value(lm)
    model = transformers.AutoModelForCausalLM.from_pretrained(models["gpt2"])
    changed = steerlet.load_lm(model, tokenizer=lm.tokens.tokenizer)
    changed.model.transformer.h[0].mlp.c_proj.bias += guide.vectors()[0]
    assert (
        written(lm, [guide, value], **others) == written(changed, [value], **others) != written(lm, [value], **others)
    )
    assert written(lm, None) == written(steerlet.load_lm(models["gpt2"]), None)  # Nothing stays behind.


def test_it_steers_under_a_plan(decoder):
    plan = steerlet.load(decoder, device="cpu")
    guide = random_vector(plan.lm, size=3)
    texts = [steerlet.generate(plan=plan, guides=(guide, weight), sentences=2)[0].text for weight in (0, 1)]
    assert steerlet.generate(plan=plan, sentences=2)[0].text == texts[0] != texts[1]


class ByLength:
    def vectors(self, batch):
        return {1: torch.stack([torch.arange(32.0).sin() * len(ids) for ids in batch.contexts])}


def test_the_contract_takes_a_vector_for_each_context_and_checks_it(lm):
    steerlet.check_guide(ByLength(), lm=lm)
    steerlet.check_guide(random_vector(lm), lm=lm)
    assert written(lm, (ByLength(), 0)) == written(lm, None) != written(lm, ByLength())
    faults = {
        "has a row alone": lambda batch: {0: torch.arange(32.0).sin() * len(batch.contexts)},
        "keys from 0 to 1": lambda batch: {2: torch.ones(32)},
        r"tensor of \[32\]": lambda batch: {0: torch.ones(31)},
        "NaN": lambda batch: {0: torch.full((32,), torch.nan)},
    }
    for told, method in faults.items():
        with pytest.raises(steerlet.UserError, match=told):
            steerlet.check_guide(type("Faulty", (), {"vectors": staticmethod(method)})(), lm=lm)


def test_an_export_holds_no_more_than_its_spec_says(lm, tmp_path):
    random_vector(lm).save(tmp_path)
    manifest = json.loads((tmp_path / "steerlet.json").read_text())
    manifest["vector"]["layers"] = [0, 1]
    (tmp_path / "steerlet.json").write_text(json.dumps(manifest))
    with pytest.raises(steerlet.UserError):
        steerlet.load(tmp_path)
