"""A guide belongs to a model, and not to its precision. Adapters train on a quantised base (QLoRA)."""

import dataclasses
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import tiny
import torch
import transformers
from checkpoints import DTYPES, QUANTISATIONS, WIDE, loaded_in, quantised_copy
from jobs import checkpoint, free_port
from safetensors.torch import load_file
from values import random_vector

import steerlet
from steerlet.callbacks.shards import SHARDS
from steerlet.errors import UserError
from steerlet.lightning_modules.language_model import LanguageModel
from steerlet.lm.identity import difference, model_fingerprint
from steerlet.lm.loading import trainable_lm
from steerlet.networks.lora import merge_lora, with_lora

PRECISIONS = [*DTYPES, *QUANTISATIONS]
PAIRS = Path(__file__).parent / "inputs/field/pairs.jsonl"
TOKENS = torch.tensor([[0, 5, 9, 7, 30]])


@pytest.fixture(scope="module")
def tokenizer(models):
    return transformers.AutoTokenizer.from_pretrained(models["chat"])


@pytest.fixture(scope="module")
def full(tokenizer, tmp_path_factory):
    """Stored in bf16, as most are."""
    model = tiny.causal_model("llama", len(tokenizer), scale=0.1, **WIDE)
    return tiny.save(tmp_path_factory.mktemp("full"), model.bfloat16(), tokenizer)


@pytest.fixture(scope="module")
def in_nf4(full, tmp_path_factory):
    return quantised_copy("double nf4", full, tmp_path_factory.mktemp("nf4"))


def logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS).logits.float()


def alike(first, second):
    return float(torch.cosine_similarity(first.flatten(), second.flatten(), 0))


def fingerprints(folder):
    return {precision: model_fingerprint(loaded_in(precision, folder)) for precision in PRECISIONS}


def fine_tuned(folder, share, target):
    """As a merged LoRA leaves it: only the layers' linear maps have changed, by that share of their size."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(1)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            change = torch.randn(module.out_features, 2) @ torch.randn(2, module.in_features)
            module.weight.data += share * module.weight.data.std() * change / change.std()
    return tiny.save(target, model)


@pytest.mark.parametrize(("family", "stored"), [("llama", torch.bfloat16), ("gpt2", torch.float32)])
def test_a_model_is_itself_in_every_pair_of_precisions(tmp_path, family, stored):
    by_precision = fingerprints(tiny.save(tmp_path, tiny.causal_model(family, 50, **WIDE).to(stored)))
    for first, second in itertools.product(PRECISIONS, repeat=2):
        assert difference(by_precision[first], by_precision[second]) is None, (first, second)


def test_other_weights_are_refused_in_every_pair_of_precisions(full, tmp_path):
    reordered = transformers.AutoModelForCausalLM.from_pretrained(full)
    reordered.model.layers = reordered.model.layers[::-1]
    reseeded = tiny.causal_model("llama", reordered.config.vocab_size, seed=1, scale=0.1, **WIDE)
    slightly_tuned = fingerprints(fine_tuned(full, 0.02, tmp_path / "slightly"))
    others = [
        fingerprints(fine_tuned(full, 0.2, tmp_path / "tuned")),
        fingerprints(tiny.save(tmp_path / "reordered", reordered)),
        fingerprints(tiny.save(tmp_path / "reseeded", reseeded)),
    ]
    originals = fingerprints(full)
    for first, second in itertools.product(PRECISIONS, repeat=2):
        for other in others:
            assert difference(originals[first], other[second]) in ("weights", "order of layers"), (first, second)
        if first in DTYPES or second in DTYPES:  # 4 bits move a weight five times as far as this fine-tune does.
            assert difference(originals[first], slightly_tuned[second]) == "weights", (first, second)
    quantised_alike = model_fingerprint(loaded_in("nf4", fine_tuned(full, 0.04, tmp_path / "a bit")))
    assert difference(originals["nf4"], quantised_alike) == "weights"


@pytest.mark.parametrize("precision", ["fp16", "nf4", "double nf4", "int8"])
def test_a_live_model_in_another_precision_is_steered(full, tmp_path, precision):
    """It has already run, which changes how bitsandbytes holds its weights."""
    guide = random_vector(steerlet.load_lm(full, precision="bf16"))
    effects = []
    for model in (loaded_in("fp32", full), loaded_in(precision, full)):
        plain = logits(model)
        with steerlet.steering(model, guide):
            effects.append(logits(model) - plain)
    assert alike(*effects) > 0.9

    tuned = loaded_in(precision, fine_tuned(full, 0.02, tmp_path))
    with pytest.raises(UserError, match="differs in its weights"), steerlet.steering(tuned, guide):
        pass


def test_a_guide_with_no_sample_of_weights_says_that_precision_may_be_the_cause(full):
    guide = random_vector(steerlet.load_lm(full))
    digests = {part: guide.spec.fingerprint[part] for part in ("weights", "tokenizer")}
    guide.spec = dataclasses.replace(guide.spec, fingerprint=digests)
    with pytest.raises(UserError, match="or their precision"), steerlet.steering(loaded_in("fp16", full), guide):
        pass


@pytest.mark.parametrize("precision", ["nf4", "double nf4", "int8"])
def test_gradients_pass_through_a_quantised_model_that_has_run(full, tokenizer, precision):
    """The reference holds the same weights as floats."""
    model = loaded_in(precision, full)
    before = logits(model)
    lent = steerlet.load_lm(model, tokenizer=tokenizer).model
    logits(lent)
    gradients = []
    for network in (lent, loaded_in(precision, full).dequantize()):
        embedded = network.get_input_embeddings()(TOKENS).detach().requires_grad_()
        network(inputs_embeds=embedded, labels=TOKENS).loss.backward()
        gradients.append(embedded.grad.float())
    assert alike(*gradients) > 0.99
    assert logits(model).equal(before)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_lora_merges_into_a_quantised_model(tmp_path, family):
    adapted = with_lora(loaded_in("nf4", tiny.save(tmp_path / "lm", tiny.causal_model(family, 50, **WIDE))), 2).train()
    for factor in adapted.lora.ups:
        torch.nn.init.normal_(factor, std=0.1)
    for module in adapted.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    merged = transformers.AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "merged", merge_lora(adapted)))
    torch.testing.assert_close(logits(merged), logits(adapted), atol=1e-3, rtol=0)


_UNANCHORED = {"model.keep_kl": None, "samples.prompts": 0}  # The anchor is slow, and the policy has it.
_ROLLOUTS = {**_UNANCHORED, "rollouts.tokens": 2, "data.prompt_tokens": 8}
_WINDOWS = {"data.prefix_tokens": 8, "data.continuation_tokens": 4, "samples.prompts": 0}
_LORA = {"model.lora_rank": 4}
#: By recipe: its settings, and the argument of `generate` that takes its run
RECIPES = {
    "language_model": ({**_LORA, "data.source": PAIRS}, "guides"),
    "voice": ({**tiny.QUICK_VOICE, **_UNANCHORED, "data.max_tokens": 24, "negatives.tokens": 2}, "guides"),
    "value": ({**_ROLLOUTS, "model.reward": "values:e_count"}, "guides"),
    "distil": ({**_ROLLOUTS, "model.system": "Be brief", "data.source": PAIRS, "data.prompt_tokens": 64}, "guides"),
    "policy": ({"model.keep_kl": 1}, "guides"),
    "vector": ({**_UNANCHORED, "data.source": PAIRS, "data.max_tokens": 4}, "guides"),
    "residual_lm": ({**_LORA, "data.max_tokens": 24}, "residual"),
    "energy": ({**_LORA, **_WINDOWS, "model.network": "causal"}, "energy"),
    "bridge_decoder": ({**_LORA, "data.max_tokens": 24, "model.conditioning": "progress"}, "plan"),
}


def train(cli, recipe, settings, code=0):
    shared = {"model.lr": 0.05, "model.schedule": "constant", "model.warmup_steps": 0, "trainer.accelerator": "cpu"}
    return cli("train", f"--config={recipe}", "--config=smoke", *tiny.flags({**shared, **settings}), code=code)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_on_4_bits_resumes_and_serves_the_full_model(cli, full, in_nf4, corpus, tmp_path, recipe):
    settings, argument = RECIPES[recipe]
    settings = {"data.source": corpus, **settings, "run_dir": "run"}
    if recipe == "policy":
        settings.update(tiny.policy_settings({"chat": in_nf4}, tmp_path))
    settings["model.lm"] = in_nf4

    train(cli, recipe, {**settings, "trainer.max_steps": 1})
    first = checkpoint(Path("run"))["state_dict"]
    assert not [name for name in first if "_proj" in name]  # Nothing of the base, its scales included
    assert "Resuming from step 1" in train(cli, recipe, {**settings, "trainer.max_steps": 2}).err
    second = checkpoint(Path("run"))["state_dict"]
    ups = [name for name in first if "ups." in name or "vectors" in name]
    assert ups
    assert any(not first[name].equal(second[name]) for name in ups)

    if argument == "guides":
        model = loaded_in("fp32", full)
        with steerlet.steering(model, "run"):
            steered = logits(model)
        assert not torch.allclose(steered, logits(model), atol=1e-3)
    else:
        on_full = {} if recipe == "bridge_decoder" else {"lm": full}  # A decoder's export is a whole LM.
        samples = steerlet.generate("Police", **{argument: "run"}, **on_full, samples=2, max_new_tokens=3)
        assert any(sample.token_ids for sample in samples)


@pytest.mark.parametrize("precision", ["nf4", "int8"])
def test_qlora_resumes_exactly_and_its_export_is_what_peft_runs(cli, full, tmp_path, precision):
    base = quantised_copy(precision, full, tmp_path / "base")
    settings = {"model.lm": base, **_LORA, "data.source": PAIRS, "model.gradient_checkpointing": True}
    for run, steps in (("unbroken", 2), ("resumed", 1), ("resumed", 2)):
        train(cli, "language_model", {**settings, "run_dir": run, "trainer.max_steps": steps, "model.lr": 0.01})
    unbroken, resumed = (checkpoint(Path(run))["state_dict"] for run in ("unbroken", "resumed"))
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)
    assert all(factor.any() for factor in unbroken.values())  # The first layer's have had a gradient too.

    trained = LanguageModel.load_from_checkpoint("unbroken/checkpoints/best.ckpt", weights_only=True).eval()
    assert alike(logits(steerlet.load_lm("unbroken").model), logits(trained.network)) > 0.999
    by_peft = peft.PeftModel.from_pretrained(loaded_in("fp32", full), "unbroken/export")
    model = loaded_in("fp32", full)
    with steerlet.steering(model, "unbroken"):
        torch.testing.assert_close(logits(model), logits(by_peft), atol=1e-4, rtol=0)
    assert not torch.allclose(logits(model), logits(by_peft), atol=0.1)


def test_a_live_quantised_model_is_copied_to_be_trained(full, tokenizer):
    model = loaded_in("double nf4", full)
    copied = trainable_lm((model, tokenizer), "cpu", False).model
    assert copied.get_input_embeddings().weight.dtype == torch.float32
    assert alike(logits(copied), logits(model)) > 0.99


def test_a_quantised_checkpoint_runs_in_the_precision_that_is_asked_for(tokenizer, tmp_path):
    """It is stored in fp16, and has biases, which transformers does cast."""
    in_fp16 = tiny.save(tmp_path / "fp16", tiny.causal_model("gpt2", len(tokenizer), **WIDE).half(), tokenizer)
    quantised = quantised_copy("nf4", in_fp16, tmp_path / "nf4")
    for precision in ("fp32", "bf16"):
        lm = steerlet.load_lm(quantised, precision=precision)
        assert {parameter.dtype for parameter in lm.model.transformer.ln_f.parameters()} == {DTYPES[precision]}
        assert lm.precision == precision


def test_a_quantised_model_in_bf16_keeps_its_codes(in_nf4):
    """Its codes are stored as bf16, so a cast to fp32 and back would not even raise."""
    exact = steerlet.load_lm(in_nf4)
    wanted = steerlet.generate("Police", lm=exact, greedy=True, max_new_tokens=1)
    for lm in (in_nf4, exact):
        assert steerlet.generate("Police", lm=lm, precision="bf16", greedy=True, max_new_tokens=1) == wanted


@pytest.mark.parametrize("recipe", ["language_model", "residual_lm"])
def test_a_quantised_models_own_weights_are_not_trained(cli, in_nf4, corpus, recipe):
    said = train(cli, recipe, {"model.lm": in_nf4, "data.source": corpus, "data.max_tokens": 16}, code=2)
    assert "is quantised" in said.err
    assert "--model.lora_rank" in said.err


def test_an_energy_that_starts_from_a_quantised_model_trains_all_of_it(cli, full, corpus, tmp_path):
    base = quantised_copy("nf4", full, tmp_path / "base")
    settings = {"model.lm": base, "data.source": corpus, **_WINDOWS, "model.network": "causal", "run_dir": "run"}
    assert "a copy of it in fp32" in train(cli, "energy", {**settings, "trainer.max_steps": 2}).err
    start = loaded_in("nf4", full).dequantize().model.layers[0].mlp.up_proj.weight.float()
    shutil.rmtree(base)
    trained = steerlet.load("run").network.backbone.layers[0].mlp.up_proj.weight
    assert 0.5 < alike(start, trained) < 0.999


def test_qlora_under_fsdp_learns_what_it_does_alone(cli, full, tmp_path):
    """One rank, in this process."""
    base = quantised_copy("nf4", full, tmp_path / "base")  # It computes in fp32. Adam would magnify bf16's rounding.
    settings = {"model.lm": base, **_LORA, "data.source": PAIRS, "model.lr": 0.01, "trainer.max_steps": 2}
    train(cli, "language_model", {**settings, "run_dir": "alone"})
    loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    try:
        with mock.patch.dict(os.environ, loopback):
            train(cli, "language_model", {**settings, "run_dir": "fsdp", "trainer.strategy": "fsdp"})
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    assert Path("fsdp/checkpoints", SHARDS).is_dir()
    alone, sharded = (load_file(f"{run}/export/adapter_model.safetensors") for run in ("alone", "fsdp"))
    torch.testing.assert_close(sharded, alone, atol=1e-3, rtol=0)
