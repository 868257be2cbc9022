"""A guide or an adapter runs only on the LM that it was trained on, and in the way that it was trained."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import transformers
from values import random_vector

import steerlet
from steerlet.errors import UserError


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def swap_layers(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.model.layers = model.model.layers[::-1]
    model.save_pretrained(folder)


def retrain(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.model.layers[0].mlp.up_proj.weight.data *= 2
    model.save_pretrained(folder)


CHANGES = {
    "weights": retrain,
    "order of layers": swap_layers,
    "config.rope_parameters.rope_theta": lambda folder: edit_config(
        folder, rope_parameters={"rope_type": "default", "rope_theta": 5.0}
    ),
    "config.hidden_act": lambda folder: edit_config(folder, hidden_act="relu"),
    "chat template": lambda folder: Path(folder, "chat_template.jinja").write_text(tiny.CHAT.replace(":", ">")),
}


@pytest.fixture
def own_lm(models, tmp_path):
    return str(shutil.copytree(models["chat"], tmp_path / "lm"))


def train_an_adapter(cli, lm, recipe):
    rows = [{"prompt": f"{who} {verb}", "response": verb} for who in tiny.SUBJECTS for verb in tiny.VERBS]
    given = {"model.lm": lm, "data.source": tiny.write_rows(Path("rows.jsonl"), rows), "data.chat": True}
    given.update({"model.lora_rank": 2, "run_dir": "run", "trainer.accelerator": "cpu"})
    if recipe == "distil":
        given.update({"model.system": "Be brief", "rollouts.tokens": 2, "samples.prompts": 0})
    cli("train", f"--config={recipe}", "--config=smoke", *tiny.flags(given))


@pytest.mark.parametrize("part", CHANGES)
def test_a_guide_refuses_an_lm_that_computes_something_else(own_lm, part):
    guide = random_vector(steerlet.load_lm(own_lm))
    CHANGES[part](own_lm)
    with pytest.raises(UserError, match=f"differs in its {part}"):
        steerlet.generate("A", guides=guide, max_new_tokens=1)


def test_what_leaves_the_logits_alone_is_no_difference(own_lm):
    guide = random_vector(steerlet.load_lm(own_lm))
    wanted = steerlet.generate("A", guides=guide, max_new_tokens=4)
    same_rope = {"rope_type": "default", "rope_theta": 10000}
    edit_config(own_lm, use_cache=False, pad_token_id=0, attention_dropout=0.5, new=1, rope_parameters=same_rope)
    assert steerlet.generate("A", guides=guide, max_new_tokens=4) == wanted


@pytest.mark.parametrize("recipe", ["language_model", "distil"])
def test_an_adapter_as_the_lm_is_given_chats_and_refuses_a_changed_base(cli, own_lm, recipe):
    train_an_adapter(cli, own_lm, recipe)
    by_default, as_chat, as_text = (
        steerlet.generate("Police", lm="run", max_new_tokens=8, chat=chat) for chat in (None, True, False)
    )
    assert by_default == as_chat != as_text
    retrain(own_lm)
    assert "differs in its weights" in cli("generate", "--lm=run", "--prompt=A", code=2).err


def test_a_run_does_not_go_on_under_another_config(cli, own_lm):
    train_an_adapter(cli, own_lm, "language_model")
    edit_config(own_lm, hidden_act="relu")
    said = cli("train", "--config=run/config.yaml", "--trainer.max_steps=5", code=2)
    assert "config.hidden_act changed" in said.err
