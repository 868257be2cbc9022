"""`steerlet merge` writes a stock model or adapter whose logits are the guided ones, and loses nothing on the way."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import checkpoints
import families
import peft
import pytest
import tiny
import torch
import transformers
from random_lms import random_lora, tiny_lm
from safetensors.torch import load_file, save_file
from store_runs import HOME
from values import guided_logits, random_value, random_vector

import steerlet
from steerlet.shipping import merge

PROMPT, TOKENS = [5, 9, 11], [7, 8, 20]
# A bias on the output layer, and scales by other names
MORE = {"phi": {}, "gptj": {"rotary_dim": 4}, "cohere": {"logit_scale": 0.25}}


pytestmark = pytest.mark.usefixtures("short_check")


@pytest.fixture(scope="module")
def tokenizer(models):
    return transformers.AutoTokenizer.from_pretrained(models["gpt2"])


@pytest.fixture(scope="module")
def gpt2(models):
    return steerlet.load_lm(models["gpt2"], device="cpu")


def stock(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def logits_of(model):
    with torch.no_grad():
        return model(torch.tensor([[0, *PROMPT, *TOKENS]])).logits[0, len(PROMPT) :].float()


def assert_is_guided(model, lm, guides):
    torch.testing.assert_close(logits_of(model), guided_logits(lm, guides, PROMPT, TOKENS), atol=2e-3, rtol=0)


def stored_tensors(folder):
    tensors = {}
    for file in Path(folder).glob("*.safetensors"):
        tensors.update(load_file(file))
    return tensors


def edit_json(path, **settings):
    path.write_text(json.dumps({**json.loads(path.read_text()), **settings}))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", [*families.FAMILIES, *MORE])
def test_the_logits_of_a_model_and_of_an_adapter_are_the_guided_ones(name, tokenizer, tmp_path):
    size = len(tokenizer)
    model = tiny.causal_model(name, size, **MORE[name]) if name in MORE else families.build(name, size)
    lm = steerlet.load_lm(tiny.save(tmp_path / "lm", model, tokenizer), device="cpu")
    lora = random_lora(lm, size=1.0)
    assert (logits_of(model) - guided_logits(lm, [lora], PROMPT, TOKENS)).std() > 0.05

    guides = [(lora, -1), (random_value(lm), 1.5)]
    whole = stock(steerlet.merge(guides, tmp_path / "model", output_layer=True))
    assert_is_guided(whole, lm, guides)
    assert whole.get_input_embeddings().weight.equal(model.get_input_embeddings().weight)

    if name == "mamba":  # peft takes no adapter on its one map that writes to the residual stream.
        with pytest.raises(steerlet.UserError, match="Use --format model"):
            steerlet.merge(lora, tmp_path / "adapter", format="adapter")
        return
    adapter = steerlet.merge(lora, tmp_path / "adapter", format="adapter")
    assert_is_guided(peft.PeftModel.from_pretrained(model, adapter), lm, [lora])


def test_it_is_its_base_folder_but_for_the_changed_weights(cli, models, tmp_path):
    model = stock(models["llama"])
    own = transformers.AutoTokenizer.from_pretrained(models["llama"], chat_template="{{ messages[0].content }}!")
    model.generation_config.update(do_sample=True, temperature=0.3)
    lm = steerlet.load_lm(tiny.save(tmp_path / "lm", model, own), device="cpu")
    random_value(lm).save("guide")
    umask = os.umask(0o022)
    try:
        assert "Rounding" not in cli("merge", "--guide=guide:2", "--out=merged").err
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o777 for path in Path("merged").iterdir()} == {0o644}
    assert "| value | `chance` | 2 |" in Path("merged/README.md").read_text()
    assert json.loads(Path("merged/config.json").read_text()) == json.loads(Path("lm/config.json").read_text())
    guided = guided_logits(lm, [("guide", 2)], PROMPT, TOKENS)
    assert (logits_of(stock("merged", dtype="float32")) - guided).abs().max() < 0.02 * guided.abs().max()

    writer = transformers.pipeline("text-generation", "merged", device="cpu")
    assert (writer.model.dtype, writer.model.generation_config.temperature) == (torch.bfloat16, 0.3)
    assert writer.tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "Hi!"

    cli("merge", "--guide=guide:2", "--out=merged", "--dtype=float32")
    assert_is_guided(stock("merged"), lm, [("guide", 2)])


def test_a_guide_that_rounding_would_lose_is_kept_beside_a_strong_one(cli, models):
    lm = steerlet.load_lm(models["llama"], device="cpu")  # It is stored in bf16.
    random_value(lm).save("strong")
    random_lora(lm).save("weak")
    guides = ["strong:2", "weak:0.01"]
    args = ["merge", *(f"--guide={guide}" for guide in guides), "--out=merged"]
    assert "guide 2" in cli(*args, "--dtype=bfloat16", code=2).err
    assert "vllm serve" in (said := cli(*args).err) and "--dtype float32" in said
    without = guided_logits(lm, guides[:1], PROMPT, TOKENS)
    wanted = guided_logits(lm, guides, PROMPT, TOKENS) - without
    assert (logits_of(stock("merged")) - without - wanted).norm() < 0.05 * wanted.norm()


def test_every_tensor_of_a_wrapper_is_kept(tmp_path):
    """Qwen3.5 is published in shards, with a vision tower, and a head for speculation that `transformers` ignores."""
    folder = tmp_path / "lm"
    tiny_lm(folder, "qwen3_5", True)
    tensors = load_file(folder / "model.safetensors")
    mlp = "layers.0.mlp.down_proj.weight"
    tensors[f"mtp.{mlp}"] = tensors[f"model.language_model.{mlp}"].flip(0)
    (folder / "model.safetensors").unlink()
    weight_map = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({key: tensors[key] for key in tensors if weight_map[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    lm = steerlet.load_lm(folder, device="cpu")

    out = steerlet.merge(random_lora(lm), tmp_path / "merged")
    merged = stored_tensors(out)
    assert merged.keys() == tensors.keys() and any("visual" in key for key in merged)
    changed = [key for key in tensors if not merged[key].equal(tensors[key])]
    assert len(changed) == 4 and all(key.startswith("model.language_model.") for key in changed)
    assert_is_guided(transformers.AutoModelForImageTextToText.from_pretrained(out), lm, [random_lora(lm)])


@pytest.mark.parametrize("layout", ["no prefix", "both tables", "the output table", "pickled"])
def test_a_tied_checkpoint_merges_however_it_is_stored(models, tmp_path, layout):
    folder = shutil.copytree(models["gpt2"], tmp_path / "lm")
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    if layout == "no prefix":  # As GPT-2 is published
        tensors = {key.removeprefix("transformer."): tensor for key, tensor in tensors.items()}
    else:
        tensors["lm_head.weight"] = tensors["transformer.wte.weight"].clone()
    if layout == "the output table":
        del tensors["transformer.wte.weight"]
    if layout == "pickled":
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors")
    lm = steerlet.load_lm(folder, device="cpu")
    guides = [random_lora(lm), random_value(lm)]
    out = steerlet.merge(guides, tmp_path / "merged")
    assert_is_guided(stock(out), lm, guides)
    assert tensors.keys() <= stored_tensors(out).keys()


@pytest.mark.parametrize("adapted", ["c_attn", "wte", "lm_head"])
@pytest.mark.filterwarnings("ignore:Model (has|with) `tie_word_embeddings", "ignore:Setting `save_embedding_layers`")
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_lm_that_is_an_adapter_is_merged_with_it(models, tmp_path, adapted):
    """An adapter on one of two tied tables goes into that one."""
    config = peft.LoraConfig(r=2, target_modules=[adapted], init_lora_weights=False)
    lm = steerlet.load_lm(tiny.save(tmp_path / "lm", peft.get_peft_model(stock(models["gpt2"]), config)), device="cpu")
    guide = random_lora(lm) if adapted == "wte" else random_value(lm)
    out = steerlet.merge(guide, tmp_path / "merged")
    assert not (out / "adapter_config.json").exists()
    assert_is_guided(stock(out), lm, [guide])
    with pytest.raises(steerlet.UserError, match=r"an adapter itself.* Use --format model\.$"):
        steerlet.merge(guide, tmp_path / "a.gguf", format="gguf")


@pytest.mark.parametrize("name", ["value", "voice", "vector", "distil"])
def test_a_stored_guide_merges(tmp_path, monkeypatch, name):
    monkeypatch.undo()  # A fit needs whole replies.
    monkeypatch.chdir(HOME)
    guide = "vector:approved" if name == "vector" else name
    lm = steerlet.load_lm("lm", device="cpu")
    guided = guided_logits(lm, [guide], PROMPT, TOKENS).log_softmax(-1)
    merged = logits_of(stock(steerlet.merge(guide, tmp_path / "merged"))).log_softmax(-1)
    plain = logits_of(stock("lm")).log_softmax(-1)
    assert (guided.exp() * (guided - merged)).sum() < 0.1 * (guided.exp() * (guided - plain)).sum()


def test_float16_is_refused_where_states_overflow_it(cli, tmp_path):
    lm = tiny_lm(tmp_path / "lm", "gemma3_text", True, num_hidden_layers=2)
    random_lora(lm).save("small")
    cli("merge", "--guide=small", "--out=fits", "--dtype=float16")
    assert stock("fits").dtype == torch.float16 and logits_of(stock("fits")).isfinite().all()

    model = stock(lm.name)
    model.model.layers[-1].post_feedforward_layernorm.weight.data[:8] = 60_000  # Each weight still fits.
    model.save_pretrained(lm.name)
    assert not logits_of(stock(lm.name, dtype=torch.float16)).isfinite().all()
    random_lora(steerlet.load_lm(lm.name, device="cpu")).save("large")
    said = cli("merge", "--guide=large", "--out=merged", "--dtype=float16", code=2).err
    assert "float16 overflows" in said and "--dtype bfloat16" in said and not Path("merged").exists()


def test_a_quantised_lm_is_refused_as_a_whole_model_and_ships_in_the_formats_named(cli, tmp_path):
    full = tiny_lm(tmp_path / "full", "llama", False)
    nf4 = checkpoints.quantised_copy("nf4", full.name, tmp_path / "nf4")
    lm = steerlet.load_lm(nf4, device="cpu")
    random_lora(lm).save("guide")
    said = cli("merge", "--guide=guide", "--out=merged", code=2).err
    assert "quantised (bitsandbytes)" in said and "Use --format adapter or --format gguf" in said

    cli("merge", "--guide=guide", "--format=gguf", "--out=a.gguf")
    cli("merge", "--guide=guide", "--format=adapter", "--out=adapter")
    guided = guided_logits(lm, ["guide"], PROMPT, TOKENS)
    effect = (guided - logits_of(stock(nf4))).norm()
    assert (guided - logits_of(peft.PeftModel.from_pretrained(stock(nf4), "adapter"))).norm() < 0.1 * effect


@pytest.mark.parametrize("family", ["qwen3_vl", "mistral3", "qwen3_5"])
def test_a_multimodal_lm_merges_for_the_class_that_its_makers_publish(family, tokenizer, tmp_path):
    model = checkpoints.wrapper(family, len(tokenizer))
    lm = steerlet.load_lm(tiny.save(tmp_path / "lm", model, tokenizer), device="cpu")
    lora = random_lora(lm, size=1.0)
    assert (logits_of(model) - guided_logits(lm, [lora], PROMPT, TOKENS)).std() > 0.05

    whole = steerlet.merge(lora, tmp_path / "model")
    assert stored_tensors(whole).keys() == stored_tensors(lm.name).keys()
    assert_is_guided(transformers.AutoModelForImageTextToText.from_pretrained(whole), lm, [lora])
    adapter = steerlet.merge(lora, tmp_path / "adapter", format="adapter")
    assert "AutoModelForMultimodalLM.from_pretrained" in (adapter / "README.md").read_text()
    assert_is_guided(peft.PeftModel.from_pretrained(model, adapter), lm, [lora])
    if family == "mistral3":  # Its text model is a Mistral, for which llama.cpp has had two architectures.
        with pytest.raises(
            steerlet.UserError, match=r"mistral3-mistral rightly\. Use --format model or --format adapter"
        ):
            steerlet.merge(lora, tmp_path / "a.gguf", format="gguf")


def test_rounding_in_the_checks_own_arithmetic_is_not_counted_as_loss(models, tmp_path, monkeypatch):
    """On a GPU the LM runs in bf16."""
    monkeypatch.undo()
    monkeypatch.setattr(merge, "usual_precision", lambda device: "bf16")
    weak = (random_lora(steerlet.load_lm(models["llama"], device="cpu")), 0.15)
    out = steerlet.merge(weak, tmp_path / "adapter", format="adapter", device="cpu")
    assert json.loads((out / "steerlet_merge.json").read_text())["kept"] > 0.95


def test_it_replaces_only_an_earlier_merge(cli, gpt2, models, trained, tmp_path):
    random_value(gpt2).save("guide")
    Path("out").mkdir()
    for weight in (1, 2):
        cli("merge", f"--guide=guide:{weight}", "--out=out")
    assert json.loads(Path("out/steerlet_merge.json").read_text())["guides"][0]["weight"] == 2
    random_value(steerlet.load_lm("out", device="cpu")).save("second")
    assert "the LM that is being merged into" in cli("merge", "--guide=second", "--out=out", code=2).err
    Path("out/notes.txt").write_text("mine")
    before = contents(tmp_path)
    for out in ("out", "guide", "out/notes.txt", ".", models["gpt2"]):
        assert "which no merge wrote" in cli("merge", "--guide=guide", "--out", out, code=2).err
    assert "takes no label" in cli("merge", "--guide=guide:positive", "--out=new", code=2).err
    assert "nothing to merge" in cli("merge", "--guide=guide:0", "--out=new", code=2).err
    assert "nothing to merge" in cli("merge", "--guide=guide", "--guide=guide:-1", "--out=new", code=2).err
    assert "--config distil" in cli("merge", "--guide", trained, "--out=new", code=2).err
    assert "another model" in cli("merge", "--guide=guide", "--out=new", "--lm", models["other_gpt2"], code=2).err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("file", ["README.md", "generation_config.json", "model.safetensors"])
def test_a_file_that_the_user_edited_is_not_replaced(cli, gpt2, file):
    random_value(gpt2).save("guide")
    cli("merge", "--guide=guide", "--out=out")
    with Path("out", file).open("a") as edited:
        edited.write("\n")
    before = contents("out")
    assert f"{file} was edited" in cli("merge", "--guide=guide:2", "--out=out", code=2).err
    assert contents("out") == before
    Path("out", file).rename("mine")
    cli("merge", "--guide=guide:2", "--out=out")


def test_a_merge_leaves_nothing_beside_its_folder(cli, gpt2):
    random_value(gpt2).save("guide")
    for _ in range(2):
        cli("merge", "--guide=guide", "--out=shipped/out")
    cli("merge", "--guide=guide:1e-9", "--out=shipped/refused", code=2)
    assert os.listdir("shipped") == ["out"]  # noqa: PTH208


def test_what_happens_to_the_folder_during_a_merge_is_not_lost(cli, gpt2, monkeypatch):
    random_value(gpt2).save("guide")
    cli("merge", "--guide=guide", "--out=out")
    copy_base_files = merge.copy_base_files

    def meanwhile(*args):
        copy_base_files(*args)
        with pytest.raises(steerlet.UserError, match="another process is writing"):
            steerlet.merge("guide:-1", "out")
        Path("out/README.md").write_text("mine")

    monkeypatch.setattr(merge, "copy_base_files", meanwhile)
    assert "was edited" in cli("merge", "--guide=guide:2", "--out=out", code=2).err
    assert Path("out/README.md").read_text() == "mine"
    assert_is_guided(stock("out"), gpt2, ["guide"])


@pytest.mark.parametrize("format", ["model", "adapter", "gguf"])
def test_it_carries_what_converters_need_and_no_path_or_system_prompt(cli, tmp_path, format):
    folder = tmp_path / "alice/lm"
    tiny_lm(folder, "phi3", False)
    extras = ["tokenizer.model", "preprocessor_config.json", "processor_config.json", "LICENSE"]
    for name in [*extras, "notes.txt"]:
        (folder / name).write_text("{}")
    # As older versions of transformers saved them
    edit_json(folder / "config.json", _name_or_path=str(folder))
    edit_json(folder / "tokenizer_config.json", name_or_path=str(folder), special_tokens_map_file=f"{folder}/map.json")
    lm = steerlet.load_lm(folder, device="cpu")
    guide = random_lora(lm)
    guide.spec = replace(guide.spec, system="Never mention Initech.")
    guide.save("guide")

    out = tmp_path / f"alice/steered.{format}"
    said = cli("merge", "--guide=guide", "--format", format, "--out", out).err
    files = contents(out).values() if out.is_dir() else [out.read_bytes()]
    assert not [file[:80] for file in files if b"alice" in file or b"Initech" in file]
    if format == "gguf":
        return
    assert {*extras, "tokenizer.json"} <= set(os.listdir(out)) and not (out / "notes.txt").exists()  # noqa: PTH208
    assert_is_guided(steerlet.load_lm(shutil.move(out, tmp_path / "moved"), device="cpu").model, lm, [guide])
    assert f"vllm serve {folder if format == 'adapter' else out} " in said  # The terminal's command works here.


def test_an_lm_whose_output_layer_is_not_linear_is_refused(tokenizer):
    model = tiny.causal_model("roberta", len(tokenizer), is_decoder=True, pad_token_id=1)
    lm = steerlet.load_lm(model, tokenizer=tokenizer)
    with pytest.raises(steerlet.UserError, match="no linear map"):
        steerlet.generate("A", lm=lm, guides=random_value(lm))


def test_the_card_of_a_merged_vector_names_its_label(models, tmp_path, monkeypatch):
    monkeypatch.setattr("steerlet.shipping.merge.LEAST_KEPT", -1)  # A random LM keeps little of a vector.
    labels = {"positive": (0, 1), "negative": (0, -1)}
    vector = random_vector(steerlet.load_lm(models["llama"]), size=0.3, labels=labels)
    out = steerlet.merge((vector, "positive"), tmp_path / "out", format="adapter")
    assert "toward `positive`" in (out / "README.md").read_text()
