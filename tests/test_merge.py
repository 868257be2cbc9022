"""`steerlet merge`: a stock model whose logits are the guided ones."""

import json
import os
import subprocess
import sys

import families
import peft
import pytest
import tiny
import torch
import transformers
from jobs import Job
from values import guided_logits, random_value

import steerlet

PROMPT, TOKENS = [5, 9, 11], [7, 8, 20]
# A bias on the output layer, and scales by other names
MORE = {"phi": {}, "gptj": {"rotary_dim": 4}, "cohere": {"logit_scale": 0.25}}


@pytest.fixture(scope="module")
def tokenizer(models):
    return transformers.AutoTokenizer.from_pretrained(models["gpt2"])


def stock_logits(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    with torch.no_grad():
        return model(torch.tensor([[0, *PROMPT, *TOKENS]])).logits[0, len(PROMPT) :].float()


@pytest.mark.parametrize("name", [*families.FAMILIES, *MORE])
def test_the_merged_models_logits_are_the_guided_ones(name, tokenizer, tmp_path):
    size = len(tokenizer)
    model = tiny.causal_model(name, size, **MORE[name]) if name in MORE else families.build(name, size)
    lm = steerlet.load_lm(tiny.save(tmp_path / "lm", model, tokenizer), device="cpu")
    guides = [(random_value(lm), 1.5), (random_value(lm, seed=1), -1)]
    out, guided = (
        steerlet.merge(guides, tmp_path / "merged", output_layer=True),
        guided_logits(lm, guides, PROMPT, TOKENS),
    )
    assert stock_logits(out) == pytest.approx(guided, abs=2e-3)
    assert (stock_logits(lm.name) - guided).std() > 0.05
    again = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert again.get_input_embeddings().weight.equal(model.get_input_embeddings().weight)


def test_it_is_a_whole_folder_that_loads_with_no_steerlet(cli, models, tokenizer, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(models["llama"])
    own = transformers.AutoTokenizer.from_pretrained(models["llama"], chat_template="{{ messages[0].content }}!")
    model.generation_config.update(do_sample=True, temperature=0.3)
    lm = steerlet.load_lm(tiny.save(tmp_path / "lm", model, own), device="cpu")
    random_value(lm).save("guide")
    umask = os.umask(0o022)
    try:
        assert "Rounding" not in cli("merge", "--guide=guide:2", "--out=merged").err
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "merged").iterdir()} == {0o644}
    assert "| value | `chance` | 2 |" in (tmp_path / "merged/README.md").read_text()
    guided = guided_logits(lm, [("guide", 2)], PROMPT, TOKENS)
    assert (stock_logits("merged", dtype="float32") - guided).abs().max() < 0.02 * guided.abs().max()
    script = """import sys
sys.modules["steerlet"] = None
from transformers import pipeline
writer = pipeline("text-generation", "merged", device="cpu")
print(writer.model.dtype, writer.model.generation_config.temperature)
print(writer.tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False))
print(writer("Police", max_new_tokens=2)[0]["generated_text"][:6])"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert said.split() == ["torch.bfloat16", "0.3", "Hi!", "Police"]

    assert "saved in float32" in cli("merge", "--guide=guide:0.002", "--out=merged").err
    cli("merge", "--guide=guide:2", "--out=merged", "--dtype=float32")
    assert stock_logits("merged") == pytest.approx(guided, abs=2e-3)


def test_an_adapter_is_merged_with_it(models, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(models["gpt2"])
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], init_lora_weights=False, fan_in_fan_out=True)
    lm = steerlet.load_lm(tiny.save(tmp_path / "adapter", peft.get_peft_model(model, config)), device="cpu")
    out = steerlet.merge(random_value(lm), tmp_path / "merged")
    assert not (out / "adapter_config.json").exists()
    assert stock_logits(out) == pytest.approx(guided_logits(lm, [random_value(lm)], PROMPT, TOKENS), abs=2e-3)


def test_it_replaces_only_an_earlier_merge(cli, models, trained, tmp_path):
    random_value(steerlet.load_lm(models["gpt2"], device="cpu")).save("guide")
    (tmp_path / "out").mkdir()
    for weight in (1, 2):
        cli("merge", f"--guide=guide:{weight}", "--out=out")
    assert json.loads((tmp_path / "out/steerlet_merge.json").read_text())["guides"][0]["weight"] == 2
    random_value(steerlet.load_lm("out", device="cpu")).save("second")
    assert "the LM that is being merged into" in cli("merge", "--guide=second", "--out=out", code=2).err
    (tmp_path / "out/notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("[!.]*") if path.is_file()}
    for out in ("out", "guide", "out/notes.txt", ".", models["gpt2"]):
        assert "which no merge wrote" in cli("merge", "--guide=guide", "--out", out, code=2).err
    assert "takes no label" in cli("merge", "--guide=guide:positive", "--out=new", code=2).err
    assert "--config distil" in cli("merge", "--guide", trained, "--out=new", code=2).err
    assert "another model" in cli("merge", "--guide=guide", "--out=new", "--lm", models["other_gpt2"], code=2).err
    assert {path: path.read_bytes() for path in tmp_path.rglob("[!.]*") if path.is_file()} == before


def test_an_lm_whose_output_layer_is_not_linear_is_refused(tokenizer, tmp_path):
    model = tiny.causal_model("roberta", len(tokenizer), is_decoder=True, pad_token_id=1)
    lm = steerlet.load_lm(model, tokenizer=tokenizer)
    with pytest.raises(steerlet.UserError, match="no linear map"):
        steerlet.generate("A", lm=lm, guides=random_value(lm))


@pytest.mark.parametrize("adapted", ["wte", "lm_head"])
@pytest.mark.filterwarnings("ignore:Model (has|with) `tie_word_embeddings", "ignore:Setting `save_embedding_layers`")
def test_an_adapter_on_one_of_two_tied_embeddings_is_merged_into_that_one(models, tmp_path, adapted):
    model = transformers.AutoModelForCausalLM.from_pretrained(models["gpt2"])
    adapter = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=[adapted], init_lora_weights=False))
    lm = steerlet.load_lm(tiny.save(tmp_path / "adapter", adapter), device="cpu")
    out = steerlet.merge(random_value(lm), tmp_path / "merged")
    assert stock_logits(out) == pytest.approx(guided_logits(lm, [random_value(lm)], PROMPT, TOKENS), abs=2e-3)


def test_a_second_merge_cannot_write_where_one_is_writing(cli, models, monkeypatch, tmp_path):
    lm = steerlet.load_lm(models["gpt2"], device="cpu")
    random_value(lm).save("guide")
    (tmp_path / "main.py").write_text("from steerlet.cli.main import main\nmain()\n")
    save = transformers.PreTrainedModel.save_pretrained

    def meanwhile(model, folder, **options):
        save(model, folder, **options)
        with Job(["merge", "--guide=guide:-1", "--out=out"], tmp_path / "log", script="main.py") as job:
            job.expect(2)

    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", meanwhile)
    cli("merge", "--guide=guide", "--out=out")
    assert stock_logits("out") == pytest.approx(guided_logits(lm, ["guide"], PROMPT, TOKENS), abs=2e-3)
