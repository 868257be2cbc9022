"""`--model.lora_rank`: checkpoints and exports hold the adapter alone, and load as what was trained."""

import shutil
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from jobs import checkpoint
from safetensors.torch import load_file
from store_runs import HOME, PROMPT
from values import guided_logits

import steerlet
from steerlet.lightning_modules.energy import ResidualEnergy
from steerlet.lightning_modules.language_model import LanguageModel
from steerlet.lightning_modules.residual_lm import ResidualLanguageModel

TOKENS = torch.tensor([[0, 5, 9, 7]])


@pytest.fixture
def trained_lm(cli, models, corpus):
    def train(recipe, kind):
        given = {"model.lm": models["gpt2"], "data.source": corpus, "data.max_tokens": 16, "model.lora_rank": 2}
        flags = tiny.flags({**given, "run_dir": "run", "model.lr": 0.05, "trainer.accelerator": "cpu"})
        cli("train", "--config", recipe, "--config=smoke", *flags)
        assert all("lora_" in name for name in checkpoint(Path("run"))["state_dict"])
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
    assert all("lora_" in name for name in load_file("run/export/weights.safetensors"))
    wanted = module.logits(TOKENS, torch.ones_like(TOKENS), {})[0, 1:]
    torch.testing.assert_close(guided_logits(lm, "run", [5], [9, 7]), wanted, atol=1e-3, rtol=0)
    assert (wanted - guided_logits(lm, None, [5], [9, 7])).abs().max() > 0.1


@pytest.mark.parametrize("network", ["causal", "bidirectional"])
def test_an_energy_scores_as_it_was_trained(train, network, models):
    train("run", {"model.network": network, "model.lora_rank": 2, "model.lr": 0.02})
    assert all("lora_" in name or "projection" in name for name in checkpoint(Path("run"))["state_dict"])
    module = ResidualEnergy.load_from_checkpoint("run/checkpoints/best.ckpt", weights_only=True).eval()
    texts, energy = ([[5, 6, 7]], [[[8, 9], [10, 11], [4, 3], [12, 2]]]), steerlet.load("run")
    with torch.no_grad():
        wanted = module.network(*texts)
        torch.testing.assert_close(energy.weigh(module.tokens, *texts).float(), wanted, atol=1e-4, rtol=0)
        for name, parameter in module.named_parameters():
            parameter *= "lora_B" not in name
        assert (module.network(*texts) - wanted).abs().max() > 1e-3
    if network == "causal":
        assert shares_weights(module.network.backbone, module.lm) and not Path("run/export/backbone").exists()
        assert module.lm.fingerprint == steerlet.load_lm(models["gpt2"]).fingerprint
    assert "needs a pretrained network" in train("no", {"model.network": "light", "model.lora_rank": 2}, code=2).err
