"""`--model.lora_rank`: it trains as peft does, and checkpoints and exports load as what was trained."""

import copy
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import families
import peft
import pytest
import tiny
import torch
import transformers
from jobs import checkpoint
from safetensors.torch import load_file
from store_runs import HOME, PROMPT
from transformers.utils import is_peft_available
from values import guided_logits

import steerlet
from steerlet.lightning_modules.energy import ResidualEnergy
from steerlet.lightning_modules.language_model import LanguageModel
from steerlet.lightning_modules.residual_lm import ResidualLanguageModel
from steerlet.lm.hooks import has_hooks
from steerlet.lm.low_rank import Factors, changed, residual_maps
from steerlet.migrations import migrate_lora
from steerlet.networks.backbones import enable_gradient_checkpointing
from steerlet.networks.lora import adapt_stored_experts, merge_lora, train_new_rows, with_lora

TOKENS = torch.tensor([[0, 5, 9, 7]])
VOCABULARY = 12
NEW_TOKENS = range(8, 11)  # The table has a row after them, as where a vocabulary is padded.


def trained_parameters(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def take_steps(model, optimizer, steps):
    for _ in range(steps):
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def adapted_by_peft(model):
    """With trained rows for the new tokens, in tables that may be untied."""
    rows = list(NEW_TOKENS)
    if not model.config.tie_word_embeddings:
        rows = {"embed_tokens": rows, "lm_head": rows}
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", trainable_token_indices=rows)
    return peft.get_peft_model(model, config)


def build(family):
    if family == "qwen2_moe":  # A dense layer, and then one with a shared expert beside the fused ones
        experts = {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
        return tiny.causal_model(family, VOCABULARY, num_key_value_heads=2, mlp_only_layers=[0], **experts)
    if family in families.FAMILIES:
        return families.build(family, VOCABULARY)
    return tiny.causal_model(family, VOCABULARY)


# Between them: tied and untied tables, transposed maps, scaled embeddings, and an output layer's bias.
# In the last two, peft adapts the fused weights of experts and their router.
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3_text", "phi", "mixtral", "qwen2_moe"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_it_takes_over_from_peft_and_trains_and_merges_as_peft_does(family):
    base = build(family)
    theirs = adapted_by_peft(copy.deepcopy(base))
    # With the usual epsilon, Adam makes a step of the rounding in a router's gradient, which differs by processor.
    their_optimizer = torch.optim.AdamW(trained_parameters(theirs), lr=0.01, eps=1e-5)
    take_steps(theirs, their_optimizer, 2)

    ours = with_lora(base, 2)
    train_new_rows(ours, NEW_TOKENS)
    weights = {name: one for name, one in theirs.named_parameters(remove_duplicate=False) if one.requires_grad}
    moments = copy.deepcopy(their_optimizer.state_dict())
    migrate_lora(ours, weights, [moments])
    assert not ours.load_state_dict(weights, strict=False).unexpected_keys
    our_optimizer = torch.optim.AdamW(trained_parameters(ours), lr=0.01)
    our_optimizer.load_state_dict(moments)

    take_steps(theirs, their_optimizer, 3)
    take_steps(ours, our_optimizer, 3)
    wanted = theirs(input_ids=TOKENS).logits
    merged = merge_lora(ours)
    for model in (ours, merged):
        torch.testing.assert_close(model(input_ids=TOKENS).logits, wanted, atol=1e-3, rtol=0)
    torch.testing.assert_close(merged.state_dict(), theirs.merge_and_unload().state_dict(), atol=1e-5, rtol=0)


def test_a_layer_of_experts_alone_takes_an_adapter_on_its_shared_expert():
    experts = {"n_routed_experts": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 24}
    layers = {"layers_block_type": ["full_attention", "moe"], "num_key_value_heads": 2}
    model = tiny.causal_model("nemotron_h", VOCABULARY, **layers, **experts)
    (name,) = residual_maps(model, 1)
    change = Factors(torch.randn(24, 2), torch.randn(32, 2))
    with changed(model, {name: change}):
        adapted = model(input_ids=TOKENS).logits
    assert not torch.allclose(adapted, model(input_ids=TOKENS).logits, atol=0.1)
    model.get_submodule(name).weight.data += change.up @ change.down.T
    torch.testing.assert_close(adapted, model(input_ids=TOKENS).logits, atol=1e-4, rtol=0)


def test_its_factors_start_at_the_size_of_pefts():
    ours = with_lora(families.build("llama", VOCABULARY), 2)
    theirs = adapted_by_peft(families.build("llama", VOCABULARY))
    our_downs = torch.cat([down.flatten() for down in ours.lora.downs])
    their_downs = torch.cat([one.flatten() for name, one in theirs.named_parameters() if "lora_A" in name])
    torch.testing.assert_close(our_downs.std(), their_downs.std(), atol=0, rtol=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_gradient_checkpointing_leaves_its_gradients_as_they_are(family, dtype):
    plain = with_lora(families.build(family, VOCABULARY).to(dtype).train(), 2)
    adapt_stored_experts(plain, ["lora.experts.downs.0"])
    for factor in plain.lora.parameters():
        torch.nn.init.normal_(factor, std=0.1)
    checkpointed = copy.deepcopy(plain)
    enable_gradient_checkpointing(checkpointed, "the LM")
    gradients = []
    for model in (plain, checkpointed):
        model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        gradients.append([parameter.grad for parameter in trained_parameters(model)])
    torch.testing.assert_close(*gradients)
    assert all(gradient.dtype == torch.float32 and gradient.any() for gradient in gradients[0])


def test_its_hooks_do_not_cost_a_residual_lm_its_cuda_graphs():
    assert not has_hooks(with_lora(families.build("llama", VOCABULARY), 2))


def test_what_peft_trained_on_a_weight_that_the_model_lacks_is_refused_and_not_dropped():
    theirs = adapted_by_peft(families.build("mixtral", VOCABULARY))
    weights = {name: one for name, one in theirs.state_dict().items() if "lora_" in name}
    with pytest.raises(steerlet.UserError, match="fits no weight"):
        migrate_lora(with_lora(families.build("llama", VOCABULARY), 2), weights)


@contextmanager
def without_peft():
    """Importing it fails meanwhile. transformers remembers whether it is installed."""
    is_peft_available.cache_clear()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "peft", None)
            yield
    finally:
        is_peft_available.cache_clear()


@pytest.fixture
def trained_lm(cli, models, corpus):
    def train(recipe, kind, lm=models["gpt2"]):
        given = {"model.lm": lm, "data.source": corpus, "data.max_tokens": 16, "model.lora_rank": 2}
        flags = tiny.flags({**given, "run_dir": "run", "model.lr": 0.05, "trainer.accelerator": "cpu"})
        with without_peft():
            cli("train", "--config", recipe, "--config=smoke", *flags)
        assert all(".lora." in name for name in checkpoint(Path("run"))["state_dict"])
        return kind.load_from_checkpoint("run/checkpoints/best.ckpt", weights_only=True).eval()

    return train


def shares_weights(network, lm):
    return network.get_input_embeddings().weight is lm.model.get_input_embeddings().weight


def test_a_language_model_exports_a_peft_folder(trained_lm, models):
    trained = trained_lm("language_model", LanguageModel).network
    models = (trained, steerlet.load_lm("run").model, steerlet.load_lm(models["gpt2"]).model)
    wanted, found, plain = (model(input_ids=TOKENS).logits for model in models)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    assert (plain - wanted).abs().max() > 0.1
    as_guide = guided_logits(steerlet.load_lm(steerlet.load("run").lm_name), "run", [5], [9, 7])
    torch.testing.assert_close(as_guide, wanted[0, 1:], atol=1e-3, rtol=0)


def test_transformers_loads_the_export_of_a_mixture_of_experts(trained_lm, models, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["gpt2"])
    mixtral = families.build("mixtral", len(tokenizer))
    trained = trained_lm("language_model", LanguageModel, tiny.save(tmp_path / "lm", mixtral, tokenizer)).network
    wanted = trained(input_ids=TOKENS).logits
    assert (mixtral(input_ids=TOKENS).logits - wanted).abs().max() > 0.1
    for model in (steerlet.load_lm("run").model, peft.PeftModel.from_pretrained(mixtral, "run/export")):
        torch.testing.assert_close(model(input_ids=TOKENS).logits, wanted, atol=1e-4, rtol=0)


@pytest.fixture
def stored_lora(tmp_path, monkeypatch):
    """The logits that peft gives for a stored `language_model` run, by its weight."""
    for name in ("lm", "lora"):
        shutil.copytree(HOME / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)

    def logits(weight):
        model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("lm"), "lora/export")
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if "lora_B" in name:
                    parameter *= weight
            return model(input_ids=TOKENS).logits[0, 1:]

    return logits


def test_a_language_models_adapter_is_a_guide_with_a_weight(stored_lora, cli):
    lm = steerlet.load_lm("lm", device="cpu")
    for weight in (0.5, 50):
        found = guided_logits(lm, f"lora:{weight}", [5], [9, 7])
        torch.testing.assert_close(found, stored_lora(weight), atol=1e-4, rtol=0)
    assert (stored_lora(0.5) - stored_lora(0)).abs().max() > 1e-3
    command = ["generate", "--prompt", PROMPT, "--max_new_tokens=5", "--json"]
    assert cli(*command, "--guide", "lora").rows == cli(*command, "--lm", "lora").rows


def test_a_language_models_adapter_merges(stored_lora, cli):
    cli("merge", "--guide", "lora:50", "--out", "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged(input_ids=TOKENS).logits[0, 1:], stored_lora(50), atol=1e-4, rtol=0)


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_damaged_file_of_a_language_models_adapter_is_named(stored_lora, file):
    Path("lora/export", file).write_text("{}")
    with pytest.raises(steerlet.UserError, match=f"{file} is missing or damaged"):
        steerlet.load("lora")


def test_a_residual_lm_lies_on_the_frozen_one(trained_lm, models):
    module, lm = trained_lm("residual_lm", ResidualLanguageModel), steerlet.load_lm(models["gpt2"])
    assert shares_weights(module.network, module.lm)
    assert all(name.startswith("lora.") for name in load_file("run/export/weights.safetensors"))
    wanted = module.logits(TOKENS, torch.ones_like(TOKENS), {})[0, 1:]
    torch.testing.assert_close(guided_logits(lm, "run", [5], [9, 7]), wanted, atol=1e-3, rtol=0)
    assert (wanted - guided_logits(lm, None, [5], [9, 7])).abs().max() > 0.1


@pytest.mark.parametrize("network", ["causal", "bidirectional"])
def test_an_energy_scores_as_it_was_trained(train, network, models):
    train("run", {"model.network": network, "model.lora_rank": 2, "model.lr": 0.02})
    assert all(".lora." in name or "projection" in name for name in checkpoint(Path("run"))["state_dict"])
    module = ResidualEnergy.load_from_checkpoint("run/checkpoints/best.ckpt", weights_only=True).eval()
    texts, energy = ([[5, 6, 7]], [[[8, 9], [10, 11], [4, 3], [12, 2]]]), steerlet.load("run")
    with torch.no_grad():
        wanted = module.network(*texts)
        torch.testing.assert_close(energy.weigh(module.tokens, *texts).float(), wanted, atol=1e-4, rtol=0)
        for name, parameter in module.named_parameters():
            parameter *= "lora.ups" not in name
        assert (module.network(*texts) - wanted).abs().max() > 1e-3
    if network == "causal":
        assert shares_weights(module.network.backbone, module.lm) and not Path("run/export/backbone").exists()
        assert module.lm.fingerprint == steerlet.load_lm(models["gpt2"]).fingerprint
    assert "needs a pretrained network" in train("no", {"model.network": "light", "model.lora_rank": 2}, code=2).err
