"""What `steerlet merge` says of a file is what an engine does with it. llama.cpp runs where it is installed."""

import json
import os
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import engines
import families
import gguf
import gguf_models
import llama_server
import pytest
import random_lms
import tiny
import torch
import transformers
from random_lms import random_guides, random_lora, tiny_lm

import steerlet
from steerlet.calibration.strength import kl_divergence
from steerlet.lm.low_rank import Factors
from steerlet.shipping import fitting, merge
from steerlet.shipping.base import check_format
from steerlet.shipping.families import FAMILIES

#: None is like a prompt that `merge` fits or checks on.
PROMPTS = ["Complain about a ferry crossing.", "def area(r):", "Il pleut depuis lundi", "3, 5, 8, 13,"]
IN_GGUF = sorted(name for name, family in FAMILIES.items() if family.architecture)
# CI must not pass by skipping these, wherever it can install llama.cpp.
needs_llama_cpp = pytest.mark.skipif(
    not shutil.which(llama_server.PROGRAM) and not os.environ.get("NEEDS_LLAMA_CPP"), reason="it needs llama.cpp"
)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return tiny_lm(tmp_path_factory.mktemp("tied"), "llama", True)


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return tiny_lm(tmp_path_factory.mktemp("untied"), "llama", False)


def kept_by_llama_cpp(lm, guides, merged):
    positions = engines.Positions.of(lm, guides, PROMPTS[:2], every=8)
    with engines.merged_in_llama_cpp(lm, merged) as engine:
        return positions.kept(engine)


def commands_on(folder):
    """By the first cell of the card's row."""
    uses = (folder / "README.md").read_text().partition("## Use")[2]
    return dict(re.findall(r"^\| (.+?) \| `(.+)` \|$", uses, re.MULTILINE))


def test_every_family_that_gets_gguf_is_run_in_llama_cpp():
    assert IN_GGUF == random_lms.FAMILIES
    assert set(families.FAMILIES) - set(IN_GGUF) == {"opt", "openai-gpt"}  # llama.cpp has neither.


@needs_llama_cpp
@pytest.mark.usefixtures("short_check")
@pytest.mark.parametrize("family", IN_GGUF)
def test_llama_cpp_keeps_all_of_a_lora_on_every_map_that_may_change(tmp_path, family):
    tensors = FAMILIES[family].tensors
    lm = tiny_lm(tmp_path / "lm", family, is_tied="lm_head" not in tensors)
    guides = [random_lora(lm)]
    if "lm_head" in tensors:
        guides.append(random_guides(lm)["value"].times(0.5))

    adapter = steerlet.merge(guides, tmp_path / "steered.gguf", format="gguf")
    record = engines.record_of(adapter)
    assert kept_by_llama_cpp(lm, guides, adapter) > 0.999 and record["kept"] > 0.999
    assert {re.sub(r".*\d\.", "", module) for module in record["modules"]} == set(tensors)

    # Where a merge may untie the output layer, the base is tied, so that it does.
    if FAMILIES[family].can_be_untied:
        lm = tiny_lm(tmp_path / "tied", family, is_tied=True)
        guides = [random_lora(lm), random_guides(lm)["value"].times(0.5)]
    assert kept_by_llama_cpp(lm, guides, steerlet.merge(guides, tmp_path / "model")) > 0.999


@needs_llama_cpp
@pytest.mark.usefixtures("short_check")
def test_a_tied_falcon_h1_is_kept_and_its_card_gives_the_factor_of_the_converters_logits(cli, tmp_path, monkeypatch):
    lm = tiny_lm(tmp_path / "lm", "falcon_h1", True, embedding_multiplier=0.85)
    random_lora(lm).save("guide")
    said = cli("merge", "--guide=guide", "--format=gguf", "--out=a.gguf").err
    card = gguf.GGUFReader("a.gguf").fields["general.description"].contents()
    assert "multiply the temperature by 0.5." in said and "multiply the temperature by 0.5." in card
    assert kept_by_llama_cpp(lm, "guide", tmp_path / "a.gguf") > 0.999

    conversion = gguf_models.CONVERSIONS["falcon_h1"]
    converters_steps = [step for step in conversion.steps if step is not gguf_models._separate_output_layer]
    monkeypatch.setitem(gguf_models.CONVERSIONS, "falcon_h1", replace(conversion, steps=converters_steps))
    positions = engines.Positions.of(lm, "guide", PROMPTS[:1])
    with engines.merged_in_llama_cpp(lm, tmp_path / "a.gguf") as engine:
        ids, log_probs = engine(positions.contexts[0])
    halved = (0.5 * positions.guided[0]).log_softmax(-1)
    torch.testing.assert_close(log_probs, halved[ids], atol=0.01, rtol=0)


@needs_llama_cpp
@pytest.mark.usefixtures("short_check")
def test_a_request_to_llama_cpp_scales_an_adapter_as_a_weight_does(tied, tmp_path):
    adapter = steerlet.merge(random_lora(tied), tmp_path / "a.gguf", format="gguf")
    with engines.merged_in_llama_cpp(tied, adapter) as engine:
        for scale in (0.5, -1.0):
            positions = engines.Positions.of(tied, (random_lora(tied), scale), PROMPTS[:1])
            assert positions.kept(partial(engine, lora=[{"id": 0, "scale": scale}])) > 0.999
            assert positions.kept(engine) < 0.5


@needs_llama_cpp
@pytest.mark.usefixtures("short_check")
def test_llama_cpp_keeps_a_lora_on_the_value_heads_of_a_published_qwen3_5(tmp_path):
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    lm = tiny_lm(tmp_path / "lm", "qwen3_5_text", True, **heads)
    adapter = steerlet.merge(random_lora(lm), tmp_path / "steered.gguf", format="gguf")
    assert kept_by_llama_cpp(lm, random_lora(lm), adapter) > 0.999


@needs_llama_cpp
def test_llama_cpp_keeps_the_share_that_is_printed_of_a_fitted_vector(cli, tied):
    random_guides(tied)["vector"].save("vector")
    said = cli("merge", "--guide=vector", "--format=gguf", "--out=a.gguf").err
    printed = float(re.search(r"Share of the effect kept: ([\d.]+)%", said)[1]) / 100
    others = [*PROMPTS, *engines.requests("validation")[:8], *(f"{subject} saw" for subject in tiny.SUBJECTS)]
    positions = engines.Positions.of(tied, "vector", others)
    with engines.merged_in_llama_cpp(tied, Path("a.gguf")) as engine:
        assert positions.kept(engine) == pytest.approx(printed, abs=0.03)


@pytest.mark.usefixtures("short_check")
def test_gguf_is_refused_where_llama_cpp_has_not_confirmed_it(models, tmp_path):
    tokenizer = steerlet.load_lm(models["gpt2"], device="cpu").tokens.tokenizer
    model = tiny.causal_model("starcoder2", len(tokenizer), num_key_value_heads=2)  # The gguf package knows it.
    lm = steerlet.load_lm(tiny.save(tmp_path / "starcoder2", model, tokenizer), device="cpu")
    with pytest.raises(steerlet.UserError, match=r"family starcoder2 .* Use --format model or --format adapter"):
        steerlet.merge(random_lora(lm), tmp_path / "a.gguf", format="gguf")

    mixed = {"layers_block_type": ["mlp", "moe"], "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model("nemotron_h", **mixed)
    with pytest.raises(steerlet.UserError, match=r"family nemotron_h-moe rightly\. Use --format model\.$"):
        check_format("gguf", lm.name, config)  # peft would refuse an adapter.

    lm = tiny_lm(tmp_path / "cohere", "cohere", False)
    with pytest.raises(steerlet.UserError, match=r"output layer of its own.* Use --format adapter"):
        steerlet.merge(random_lora(lm), tmp_path / "a.gguf", format="gguf")

    lm = tiny_lm(tmp_path / "llama", "llama", True)
    on_queries = random_lora(lm)  # The converter permutes their rows.
    on_queries.network.names[0] = "model.layers.0.self_attn.q_proj"
    on_queries.times = lambda weight: on_queries
    with pytest.raises(steerlet.UserError, match=r"q_proj .* Use --format model"):
        steerlet.merge(on_queries, tmp_path / "a.gguf", format="gguf")
    assert not (tmp_path / "a.gguf").exists()


@pytest.mark.usefixtures("short_check")
def test_a_gguf_file_holds_its_card_and_only_a_merge_replaces_it(cli, tied):
    random_lora(tied).save("guide")
    args = ["merge", "--guide=guide", "--format=gguf"]
    for _ in range(2):
        said = cli(*args, "--out=a.gguf").err
    card = gguf.GGUFReader("a.gguf").fields["general.description"].contents()
    for text in (said, card):
        assert "Share of the effect kept" in text and "llama-server --model BASE.gguf --lora" in text
        assert "ollama" not in text.lower()  # It refuses adapters.
    base = engines.write_gguf(tied.model, None, Path("base.gguf"))
    before = base.read_bytes()
    for out in ("base.gguf", "guide", "new.txt"):
        assert "is neither" in cli(*args, "--out", out, code=2).err
    assert base.read_bytes() == before
    assert "no adapter on the output layer" in cli(*args, "--out=b.gguf", "--output_layer=true", code=2).err


@pytest.mark.usefixtures("short_check")
def test_a_card_has_only_commands_that_run_all_of_its_file(tied, untied, models, tmp_path):
    """The flags are from the engines' documentation and source. No test runs vLLM, SGLang or Ollama."""

    def commands(guide, **options):
        return commands_on(steerlet.merge(guide, tmp_path / "out", **options))

    vllm = 'vLLM, as the model "steered"'
    sglang = 'SGLang, as the model "base:steered"'  # Asked for "steered", it answers with the plain LM.
    inner = commands(random_lora(untied), format="adapter")
    assert list(inner) == ["transformers", vllm, sglang]
    assert inner[vllm].endswith("--enable-lora --lora-modules steered=out")
    assert "--served-model-name base --lora-paths steered=out" in inner[sglang]

    on_output = commands(random_guides(untied)["value"], format="adapter")
    assert list(on_output) == ["transformers", vllm] and "--enable-lora-embedding-modules" in on_output[vllm]
    assert list(commands(random_guides(tied)["value"], format="adapter", output_layer=True)) == ["transformers"]

    gpt2 = steerlet.load_lm(models["gpt2"], device="cpu")
    assert list(commands(random_lora(gpt2), format="adapter")) == ["transformers"]  # vLLM's GPT-2 takes no LoRA.
    assert "SGLang" not in commands(random_guides(gpt2)["value"])  # Its GPT-2 skips lm_head.

    gemma = tiny_lm(tmp_path / "gemma", "gemma2", True)
    assert list(commands(random_guides(gemma)["value"], output_layer=True)) == ["transformers"]
    whole = commands(random_lora(tied), dtype="bfloat16")
    assert list(whole) == ["transformers", "vLLM", "SGLang", "llama.cpp", "Ollama"]
    assert "ADAPTER" not in whole["Ollama"] and "--outtype bf16" in whole["Ollama"]


@pytest.mark.usefixtures("short_check")
def test_a_weak_guide_does_not_vanish_beside_a_strong_one(untied, tmp_path):
    strong = random_lora(untied, rank=16)
    weak = random_lora(untied, rank=16, size=0.03, seed=1)
    out = steerlet.merge([strong, weak], tmp_path / "out", format="adapter")
    # The effect that is measured is the weak guide's alone.
    both = engines.Positions.of(untied, [strong, weak], PROMPTS)
    with torch.no_grad(), strong.hook(untied.model):
        without = [untied.model(torch.tensor([context])).logits[0, -1] for context in both.contexts]
    positions = engines.Positions(both.contexts, both.guided, torch.stack(without).log_softmax(-1))
    assert positions.kept(engines.in_transformers(untied, out)) > 0.99
    assert json.loads((out / "adapter_config.json").read_text())["r"] == 32
    assert "--max-lora-rank 32" in (out / "README.md").read_text()


def test_a_guide_that_does_not_fit_is_refused_beside_one_that_hides_it(cli, tied, monkeypatch):
    """On a tied LM, an adapter cannot change the output layer."""
    monkeypatch.setattr(fitting, "_STEPS", 8)
    random_lora(tied).save("strong")
    random_guides(tied)["value"].save("value")
    guides = ["--guide=strong", "--guide=value:0.2"]
    said = cli("merge", *guides, "--format=adapter", "--out=out", code=2).err
    assert "guide 2 (a value guide)" in said and "Use --format model, which keeps 100%" in said
    cli("merge", *guides, "--format=model", "--out=out")
    assert [guide["kept"] for guide in engines.record_of(Path("out"))["guides"]] == pytest.approx([1, 1], abs=1e-3)


def test_the_share_of_a_voice_holds_on_other_prompts_and_under_90_percent_is_refused(untied, tmp_path, monkeypatch):
    """A voice's bias needs a constant direction in the hidden state, which a random LM lacks."""
    voice = random_guides(untied)["voice"]
    with monkeypatch.context() as patched:
        patched.setattr(merge, "LEAST_KEPT", -torch.inf)
        out = steerlet.merge(voice, tmp_path / "forced", format="adapter")
    record = engines.record_of(out)
    kept = engines.Positions.of(untied, voice, engines.requests("validation")[:16]).kept(
        engines.in_transformers(untied, out)
    )
    assert 0.5 < record["kept"] < kept + 0.1
    assert record["lowest"]["kept"] < 0.9

    monkeypatch.setattr(fitting, "_STEPS", 8)
    with pytest.raises(steerlet.UserError, match=r"so it is not written\. `steerlet train --config distil`"):
        steerlet.merge(voice, tmp_path / "out", format="adapter")
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("short_check")
@pytest.mark.parametrize("scale", [0.5, torch.nan])
def test_a_file_that_lost_its_changes_does_not_replace_a_good_one(tied, tmp_path, monkeypatch, scale):
    out = steerlet.merge(random_lora(tied), tmp_path / "out", format="adapter")
    before = {path: path.read_bytes() for path in out.iterdir()}
    write_adapter = merge.write_adapter

    def lossy(folder, changes, *more):
        write_adapter(folder, {name: Factors(down, scale * up) for name, (down, up) in changes.items()}, *more)

    monkeypatch.setattr(merge, "write_adapter", lossy)
    with pytest.raises(steerlet.UserError, match=r"so it is not written\. Use --format model"):
        steerlet.merge(random_lora(tied), out, format="adapter")
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_a_lower_rank_is_the_nearest_one():
    down, up = torch.randn(2, 9, 5, generator=torch.Generator().manual_seed(0))
    u, sizes, v = torch.linalg.svd(up @ down.T)
    found = Factors(down, up).of_rank(2)
    torch.testing.assert_close(found.up @ found.down.T, u[:, :2] * sizes[:2] @ v[:2], atol=1e-4, rtol=0)


def test_a_distribution_of_nan_is_not_near_any():
    log_p = torch.zeros(2, 3).log_softmax(-1)
    assert not kl_divergence(log_p, log_p * torch.nan) < 1
