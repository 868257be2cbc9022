"""Checkpoints with a vision tower: as the LM, as live models, and with adapters that are made for their class."""

import copy
import functools
import json
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from checkpoints import WRAPPERS, loaded_in, quantised_copy, wrapper
from safetensors.torch import load_file
from test_engine import assert_matches_stock
from values import guided_logits, random_vector

import steerlet
from steerlet.errors import UserError
from steerlet.lm.residual import decoder_layers
from steerlet.migrations import migrate_lora
from steerlet.networks import lora

Published = transformers.AutoModelForImageTextToText
PAIRS = Path(__file__).parent / "inputs/field/pairs.jsonl"
TOKENS = torch.tensor([[0, 5, 9, 7, 30]])


@pytest.fixture(scope="module")
def folder_of(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("wrappers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["chat"])
    return functools.cache(lambda family: tiny.save(root / family, wrapper(family, len(tokenizer)), tokenizer))


def logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS).logits[0].float()


def assert_close(actual, wanted):
    torch.testing.assert_close(actual, wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_wrapper_writes_what_it_writes_in_transformers(cli, folder_of, family):
    stock = Published.from_pretrained(folder_of(family), attn_implementation="eager")
    lm = steerlet.load_lm(folder_of(family))
    assert_matches_stock(lm, stock)

    context = torch.tensor([lm.tokens.tokenizer("Police denied")["input_ids"]])
    wanted = stock.generate(context, attention_mask=torch.ones_like(context), do_sample=False, max_new_tokens=5)
    said = cli(
        "generate", "--lm", folder_of(family), "--prompt=Police denied", "--greedy", "--max_new_tokens=5", "--json"
    )
    assert said.rows[0]["token_ids"] == wanted[0, context.shape[1] :].tolist()


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_live_wrapper_is_steered_as_the_lm_is(folder_of, family):
    lm = steerlet.load_lm(folder_of(family))
    guide = random_vector(lm)
    model = Published.from_pretrained(folder_of(family))
    with steerlet.steering(model, guide):
        steered = logits(model)
    assert_close(steered, guided_logits(lm, guide, [], TOKENS[0, 1:].tolist()))
    assert not torch.allclose(steered, logits(model), atol=0.1)

    decoder_layers(model)[1].self_attn.o_proj.weight.data *= 2
    with pytest.raises(UserError, match="differs in its weights"), steerlet.steering(model, guide):
        pass


@pytest.mark.parametrize("family", ["qwen3_5", "mistral3"])
def test_a_quantised_wrapper_is_the_same_model(folder_of, tmp_path, family):
    guide = random_vector(steerlet.load_lm(folder_of(family)))
    in_nf4 = steerlet.load_lm(quantised_copy("nf4", folder_of(family), tmp_path, Published))
    steered, wanted = (guided_logits(lm, guide, [], [5]) for lm in (in_nf4, steerlet.load_lm(folder_of(family))))
    assert torch.cosine_similarity(steered, wanted).min() > 0.8


STUDENT = {"model.system": "Be brief", "rollouts.tokens": 2, "samples.prompts": 0, "model.keep_kl": None}


@pytest.mark.parametrize(
    ("family", "recipe"),
    [("qwen3_5", "distil"), ("qwen3_vl", "distil"), *((name, "language_model") for name in WRAPPERS)],
)
def test_an_adapter_loads_on_the_published_class_and_leaves_the_tower_alone(cli, folder_of, family, recipe):
    settings = {"model.lm": folder_of(family), "model.lora_rank": 2, "data.source": PAIRS, "model.lr": 0.05}
    settings.update({"run_dir": "run", "trainer.accelerator": "cpu", "trainer.max_steps": 2})
    settings.update(STUDENT if recipe == "distil" else {})
    cli("train", f"--config={recipe}", "--config=smoke", *tiny.flags(settings))
    assert all(".language_model." in key for key in load_file("run/export/adapter_model.safetensors"))

    model = Published.from_pretrained(folder_of(family))
    wanted = logits(peft.PeftModel.from_pretrained(copy.deepcopy(model), "run/export"))
    assert not torch.allclose(wanted, logits(model), atol=0.1)
    with steerlet.steering(model, "run"):
        assert_close(logits(model), wanted)
    assert_close(guided_logits(steerlet.load_lm(folder_of(family)), "run", [], TOKENS[0, 1:].tolist()), wanted)
    assert_close(logits(steerlet.load_lm("run").model), wanted)


@pytest.mark.parametrize(
    ("family", "auto_class", "targets"),
    [
        ("qwen3_5", Published, r".*language_model.*\.(q_proj|down_proj|in_proj_qkv)"),
        ("qwen3_5", Published, "all-linear"),
        ("qwen3_5", transformers.AutoModelForCausalLM, r"model\.layers\.\d\.mlp\.down_proj"),
        ("mistral3", Published, r".*language_model.*\.(q_proj|down_proj)"),
    ],
)
def test_an_adapter_as_the_lm_gives_the_tuned_models_logits(folder_of, tmp_path, family, auto_class, targets):
    base = loaded_in("fp32", folder_of(family), auto_class)
    plain = logits(base)
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)).eval()
    lm = steerlet.load_lm(tiny.save(tmp_path, tuned))
    assert_close(lm.logits_before([0], [*TOKENS[0, 1:].tolist(), 0]), logits(tuned))
    assert not torch.allclose(logits(tuned), plain, atol=0.1)


@pytest.mark.parametrize("changes", [{}, {"model.pretrained": False}])
def test_a_whole_wrapper_is_trained_and_exported_as_its_own_class(cli, folder_of, changes):
    settings = {"model.lm": folder_of("qwen3_vl"), "data.source": PAIRS, "run_dir": "run", "trainer.max_steps": 1}
    cli(
        "train",
        "--config=language_model",
        "--config=smoke",
        "--trainer.accelerator=cpu",
        *tiny.flags(settings | changes),
    )
    assert json.loads(Path("run/export/config.json").read_text())["model_type"] == "qwen3_vl"
    assert_close(logits(steerlet.load_lm("run").model), logits(Published.from_pretrained("run/export")))


def test_a_stored_lora_that_has_factors_for_the_tower_opens(monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(lora, "tower_modules", lambda model: set())
        stored = lora.with_lora(wrapper("gemma3", 50), 2)
    for factor in stored.lora.ups:
        torch.nn.init.normal_(factor, std=0.1)

    opened = lora.with_lora(wrapper("gemma3", 50), 2)
    text_maps = list(opened.lora.names)
    assert len(text_maps) < len(stored.lora.names)
    weights = stored.state_dict()
    migrate_lora(opened, weights)
    opened.load_state_dict(weights)
    assert_close(logits(opened), logits(stored))
    assert list(lora.lora_changes(opened)) == text_maps
