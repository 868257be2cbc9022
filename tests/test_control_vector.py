"""Control vectors, read and written. llama.cpp itself says what one does, where it is installed."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import engines
import gguf
import numpy as np
import pytest
import torch
import transformers
from random_lms import random_lora, tiny_lm
from test_shipping import IN_GGUF, PROMPTS, needs_llama_cpp
from values import guided_logits, random_vector

import steerlet
from steerlet.serving.admission import Admission
from steerlet.serving.settings import Serving
from steerlet.shipping import fitting, merge
from steerlet.shipping.families import FAMILIES

#: It has directions of width 64 for the layers 1 to 3.
FIELD = Path(__file__).parent / "inputs/field/control_vector.gguf"
PROMPT = [5, 9, 11]


pytestmark = pytest.mark.usefixtures("short_check")


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return tiny_lm(tmp_path_factory.mktemp("lm"), "llama", True, num_hidden_layers=4)


def write_gguf(path, tensors, architecture="controlvector"):
    """As repeng writes one."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_string("controlvector.model_hint", "llama")
    writer.add_uint32("controlvector.layer_count", len(tensors))
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_directions(layers, width=64):
    draw = np.random.default_rng(0)
    return {f"direction.{layer}": draw.normal(0, 0.3, width).astype(np.float32) for layer in layers}


def kept_by_llama_cpp(lm, guides, scratch, *flags):
    """The share of what the guides do in `generate` that llama-server does under those flags."""
    positions = engines.Positions.of(lm, guides, PROMPTS[:1], every=8)
    with engines.in_llama_cpp(lm.name, scratch, *flags) as engine:
        return positions.kept(engine)


@needs_llama_cpp
def test_a_written_control_vector_gives_the_distribution_of_generate_in_llama_cpp(cli, lm, tmp_path):
    random_vector(lm, layer=1, size=0.3).save("first")
    random_vector(lm, layer=3, size=0.5, labels={"glad": (0, 1), "sad": (0, -1)}).save("last")
    guides = ["first:1.5", "first:-0.5", "last:sad"]
    said = cli("merge", *(f"--guide={guide}" for guide in guides), "--format=control-vector", "--out=a.gguf").err
    assert "llama-server --model BASE.gguf --control-vector" in said and "effect kept: 100.0%" in said
    assert kept_by_llama_cpp(lm, guides, tmp_path, "--control-vector", "a.gguf") > 0.999
    torch.testing.assert_close(guided_logits(lm, "a.gguf", PROMPT, []), guided_logits(lm, guides, PROMPT, []))


@needs_llama_cpp
@pytest.mark.parametrize("method", ["mean", "pca"])
def test_one_from_llama_cpps_generator_gives_its_distribution_here(lm, tmp_path, method):
    base = engines.write_gguf(engines.stock_model(lm.name), lm.tokens.tokenizer, tmp_path / "base.gguf")
    (tmp_path / "positive.txt").write_text("What a lovely day\nI am so glad to see you\n")
    (tmp_path / "negative.txt").write_text("What an awful day\nI am so sorry to see you\n")
    files = ["--positive-file", "positive.txt", "--negative-file", "negative.txt", "--output", "made.gguf"]
    command = ["llama-cvector-generator", "--model", base, "--threads", "1", "--method", method, *files]
    subprocess.run([*command, "--pca-iter", "100"], cwd=tmp_path, check=True, capture_output=True)

    scaled = f"{tmp_path / 'made.gguf'}:-2.5"
    assert kept_by_llama_cpp(lm, scaled, tmp_path, "--control-vector-scaled", scaled) > 0.999


@needs_llama_cpp
@pytest.mark.parametrize("family", IN_GGUF)
def test_llama_cpp_adds_a_control_vector_after_the_layers_that_merge_allows(tmp_path, family):
    lm = tiny_lm(tmp_path / "lm", family, is_tied="lm_head" not in FAMILIES[family].tensors)
    layers = range(1, len(lm.forward.layers))
    every = write_gguf(tmp_path / "every.gguf", random_directions(layers))

    directions = random_directions(layers)
    layer_type = FAMILIES[family].control_vector_layer_type
    for layer in layers:
        if layer_type and lm.model.config.layer_types[layer] != layer_type:
            del directions[f"direction.{layer}"]
    allowed = write_gguf(tmp_path / "allowed.gguf", directions)
    assert kept_by_llama_cpp(lm, allowed, tmp_path, "--control-vector", every) > 0.999


def test_the_fields_control_vector_steers_by_its_weight_in_every_way_of_use(cli, lm):
    """The reference is `transformers`, with the file's tensors added by hooks of this test's."""
    model = transformers.AutoModelForCausalLM.from_pretrained(lm.name)
    ids = torch.tensor([[0, *PROMPT]])
    with torch.no_grad(), steerlet.steering(model, f"{FIELD}:-2"):
        in_steering = model(ids).logits[:, -1]
    for tensor in gguf.GGUFReader(FIELD).tensors:
        vector = -2 * torch.tensor(tensor.data)
        layer = model.model.layers[int(tensor.name.removeprefix("direction."))]
        layer.register_forward_hook(lambda module, inputs, states, vector=vector: states + vector)
    with torch.no_grad():
        wanted = model(ids).logits[:, -1]

    torch.testing.assert_close(in_steering, wanted)
    for spelling in (f"{FIELD}:-2", (FIELD, -2), (steerlet.load(FIELD), -2)):
        torch.testing.assert_close(guided_logits(lm, [spelling], PROMPT, []), wanted, atol=1e-4, rtol=0)
    by_strength = guided_logits(lm, (FIELD, -1), PROMPT, [], strength=2)
    torch.testing.assert_close(by_strength, wanted, atol=1e-4, rtol=0)
    steerlet.check_guide(FIELD, lm)

    greedy = {"greedy": True, "max_new_tokens": 6}
    steered = steerlet.generate("The", lm=lm, guides=(FIELD, -2), **greedy)[0].text
    assert steered != steerlet.generate("The", lm=lm, **greedy)[0].text
    flags = [f"--lm={lm.name}", f"--guide={FIELD}:-2", "--prompt=The", "--greedy", "--max_new_tokens=6"]
    cli("generate", *flags, "--out=samples.jsonl")
    assert json.loads(Path("samples.jsonl").read_text().splitlines()[-1])["text"] == steered

    server = Admission({"lm": lm, "guides": [str(FIELD)], **greedy}, Serving())
    assert server.guides.weights == {"control_vector": 1.0}
    assert next(server.generator({"control_vector": -2}, {}).generate("The")).text == steered


def test_it_takes_the_lm_of_another_guide_or_arm(lm, models):
    vector = random_vector(lm, layer=1)
    both = steerlet.generate("The", guides=[FIELD, vector], max_new_tokens=4)
    assert both[0].text == steerlet.generate("The", lm=lm, guides=[vector, FIELD], max_new_tokens=4)[0].text

    arms = {"control": {"guides": str(FIELD)}, "trained": {"guides": vector}}
    rows = steerlet.compare(["The", "A"], arms, max_new_tokens=4, fluency_lm=models["gpt2"], damage=False)
    by_method = {row["method"]: row for row in rows}
    assert by_method["control"]["perplexity"] != by_method["plain"]["perplexity"]


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (random_directions([1, 2], width=48), "has the width 48, and"),
        (random_directions([1, 4]), "direction for layer 4, and"),
        ({**random_directions([1]), **random_directions([2], width=48)}, "differ in width"),
        ({"direction.1": np.full(64, np.nan, np.float32)}, "holds NaN"),
        ({"direction.1": np.zeros((2, 64), np.float32)}, "only rows of floats"),
        ({"direction.1": np.zeros(64, np.int32)}, "only rows of floats"),
        ({"mean.1": np.zeros(64, np.float32)}, "holds the tensor mean.1"),
        ({}, "holds no direction"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_with_the_cause(cli, lm, tensors, cause):
    write_gguf("a.gguf", tensors)
    assert cause in cli("generate", "--lm", lm.name, "--guide=a.gguf:2", "--prompt=The", code=2).err


def test_other_mistakes_are_named(cli, lm):
    write_gguf("adapter.gguf", {}, architecture="llama")
    write_gguf("shallow.gguf", random_directions([1, 2]))
    Path("cut.gguf").write_bytes(FIELD.read_bytes()[:-100])
    Path("text.gguf").write_text("direction")
    causes = {
        "adapter.gguf": "a model or an adapter",
        "cut.gguf": "is damaged",
        "text.gguf": "is no GGUF file",
        "missing.gguf:2": "missing.gguf does not exist",
        "shallow.gguf:glad": "takes no label",
    }
    generate = ["generate", "--prompt=The", "--max_new_tokens=1"]
    for guide, cause in causes.items():
        assert cause in cli(*generate, "--lm", lm.name, "--guide", guide, code=2).err
    assert "Give that as --lm" in cli(*generate, "--guide", FIELD, code=2).err
    assert "shallower model" in cli(*generate, "--lm", lm.name, "--guide=shallow.gguf").err
    assert "shallower model" not in cli(*generate, "--lm", lm.name, "--guide", FIELD).err


def test_what_the_format_cannot_hold_is_refused_or_measured(cli, lm, tmp_path):
    command = ["merge", "--format=control-vector", "--out=a.gguf"]
    random_vector(lm, layer=0).save("first_layer")
    assert "only from layer 1 on. Use --format gguf" in cli(*command, "--guide=first_layer", code=2).err
    random_lora(lm).save("adapter")
    assert "and not an adapter. Use --format gguf" in cli(*command, "--guide=adapter", code=2).err
    random_vector(tiny_lm(tmp_path / "nemotron", "nemotron_h", False), layer=2).save("after_attention")
    assert "only after layers of the type 'mlp'" in cli(*command, "--guide=after_attention", code=2).err
    assert not Path("a.gguf").exists()

    vector = random_vector(lm, layer=2, size=0.3)  # Its two ends are independent.
    vector.save("two_ends")
    assert "At the scale -1 this file keeps 0%" in cli(*command, "--guide=two_ends").err
    assert "At the scale -1" in gguf.GGUFReader("a.gguf").fields["general.description"].contents()
    assert "At the scale -1" not in cli(*command, "--lm", lm.name, "--guide", FIELD).err


def test_a_control_vector_that_learned_from_chats_turns_chat_on(tmp_path):
    lm = tiny_lm(tmp_path / "lm", "llama", True)
    lm.tokens.tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}:"
    lm.tokens.tokenizer.save_pretrained(lm.name)
    vector = random_vector(steerlet.load_lm(lm.name, device="cpu"), layer=1)
    vector.spec = replace(vector.spec, chat=True)
    assert steerlet.load(steerlet.merge(vector, tmp_path / "a.gguf", format="control-vector")).preferences.chat
    assert not steerlet.load(FIELD).preferences.chat


def test_a_control_vector_becomes_an_adapter(lm, tmp_path, monkeypatch):
    """llama.cpp lets a request scale an adapter, and not a control vector."""
    monkeypatch.setattr(fitting, "_STEPS", 1)  # The closed form must do.
    monkeypatch.setattr(merge, "LEAST_KEPT", 0)
    adapter = steerlet.merge(FIELD, tmp_path / "adapter", format="adapter", lm=lm.name)
    assert engines.Positions.of(lm, FIELD, PROMPTS).kept(engines.in_transformers(lm, adapter)) > 0.8
