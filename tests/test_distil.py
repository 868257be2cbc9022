"""The distil recipe: its student against the teacher's own samples, and its export against `peft`."""

import json
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from jobs import assert_same_run, checkpoint, curve, slurm
from probes import callbacks
from test_steering import WORDS
from values import e_count, guided_logits, random_vector

import steerlet
from steerlet.guides.distil.learning import reverse_divergence, sampled_nats
from steerlet.guides.value.rewards import leave_one_out
from steerlet.models.settings import Sampling

INPUTS = Path(__file__).with_name("inputs")


@pytest.fixture
def given(models, corpus):
    found = {"config": "distil", "model.lm": models["gpt2"], "data.source": corpus, "run_dir": "run", "model.lr": 0.02}
    found.update({"data.prompt_tokens": 6, "rollouts.tokens": 4, "data.validation_examples": 8, "samples.prompts": 0})
    found["model.keep_kl"] = None  # A random LM cannot tell the anchor's requests from others.
    return {**found, "data.test_examples": 16, "trainer.accelerator": "cpu", "trainer.max_steps": 30}


def results():
    return json.loads(Path("run/results.json").read_text())["test"]


def test_a_student_learns_a_distribution_and_is_an_adapter_in_every_way(cli, given, models):
    lm = steerlet.load_lm(models["gpt2"])
    random_vector(lm).save("vector")
    cli("train", *tiny.flags({**given, "model.guides": "[vector]"}))
    prompt, tokens = lm.tokens.encode(["Police denied the", " old mill"])
    teacher, student, plain = (guided_logits(lm, x, prompt, tokens).log_softmax(-1) for x in ("vector", "run", None))
    assert (teacher.exp() * (teacher - student)).sum() < 0.4 * (teacher.exp() * (teacher - plain)).sum()
    assert results()["kept"] > 0.6
    steerlet.check_guide("run")
    torch.testing.assert_close(guided_logits(lm, "run:0", prompt, tokens).log_softmax(-1), plain)

    stock = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(lm.name), "run/export")
    merged = transformers.AutoModelForCausalLM.from_pretrained(steerlet.merge("run", "merged"))
    for model in (stock, merged, steerlet.load_lm("run").model):
        found = model(input_ids=torch.tensor([[0, *prompt, *tokens]])).logits[0, len(prompt) :].log_softmax(-1)
        torch.testing.assert_close(found, student, atol=1e-3, rtol=0)


@pytest.mark.parametrize("pick", ["draw", "best"])
def test_a_student_learns_from_the_texts_that_a_scorer_chose(given, models, pick):
    teacher = {"guides": [(e_count, 3)], "teacher": {"candidates": 8, "pick": pick}}
    run = steerlet.train(given.pop("config"), **{**given, "run_dir": given["data.source"].parent / pick}, model=teacher)
    texts = (steerlet.generate(tiny.SUBJECTS, guides=(run, x), samples=20, max_new_tokens=4) for x in (0, 1))
    plain, learned = (sum(one.text.count("e") for one in samples) for samples in texts)
    assert learned > 1.3 * plain
    assert run.results["test"]["kept"] > 0.3 if pick == "draw" else "kept" not in run.results["test"]


def test_the_gradient_under_a_scorer_is_that_of_the_kl_from_the_resampled_law():
    """Over all pairs of texts of one token."""
    draw = torch.Generator().manual_seed(0)
    logits, log_p, scores = torch.randn(3, 4, generator=draw, dtype=torch.float64)
    log_q, log_p = logits.requires_grad_().log_softmax(-1), log_p.log_softmax(-1)
    pairs = torch.cartesian_prod(torch.arange(4), torch.arange(4))
    losses = reverse_divergence(log_p, log_q) - (leave_one_out(scores[pairs]) * log_q[pairs]).mean(1)
    (found,) = torch.autograd.grad(log_q[pairs].sum(1).exp().detach() @ losses, logits, retain_graph=True)
    (wanted,) = torch.autograd.grad(log_q.exp() @ (log_q - (log_p + scores).log_softmax(-1)), logits)
    torch.testing.assert_close(found, wanted)


def test_a_system_prompt_and_a_ban_teach_and_the_card_says_how_often_it_is_broken(cli, given):
    def exchanges():
        for verb in ("praised", "denied"):
            yield "Go", f"we {verb} it"
            yield "<unk> <unk> <unk> <unk> Go", f"we {verb} it"  # Much as it reads a system prompt
            yield verb, f"we {verb} it"  # Or it would have no need to tell the two verbs apart.

    lm = tiny.taught_chat_model(Path("lm"), exchanges, steps=100)
    Path("ban.txt").write_text("praised")
    for split in ("train", "validation", "test"):
        tiny.write_rows(Path(f"{split}.jsonl"), [{"prompt": "Go"}] * 64)
    teacher = {"model.lm": lm, "model.system": "Be brief", "model.ban": "ban.txt"}
    sizes = {"data.source": "*.jsonl", "data.batch_size": 8, "data.test_examples": 64, "trainer.max_steps": 16}
    cli("train", *tiny.flags({**given, **teacher, **sizes}))
    assert results()["kept"] > 0.5
    assert results()["banned"] < 0.15 < 0.3 < results()["banned_plain"]
    assert f"{results()['banned']:.1%} of its replies" in Path("run/export/README.md").read_text()
    assert "of its replies" in (steerlet.merge("run", "out", format="adapter") / "README.md").read_text()


def test_pplm_teaches_on_two_ranks_as_on_one_and_a_stopped_run_ends_as_an_unbroken_one(cli, given, tmp_path):
    (tmp_path / "words.txt").write_text("\n".join(WORDS.words))
    given.update({"model.guides": "[words.txt]", "trainer.max_steps": 3, "data.batch_size": 4, "data.test_examples": 0})
    cli("train", *tiny.flags({**given, **callbacks(Signal={"step": 0})}), code=143)
    cli("train", *tiny.flags(given))
    cli("train", *tiny.flags({**given, "run_dir": "whole"}))
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    slurm({**given, "data.batch_size": 2, "run_dir": "two"}, tmp_path, 2, 0)
    one, two = (checkpoint(tmp_path / name)["state_dict"]["network.ups.1"] for name in ("run", "two"))
    assert torch.cosine_similarity(one.flatten(), two.flatten(), 0) > 0.99
    (tmp_path / "words.txt").write_text("the")
    assert "the teacher changed" in cli("train", *tiny.flags({**given, "trainer.max_steps": 4}), code=2).err


def test_an_encoders_plan_teaches(cli, given, encoder):
    """Every step has the same four prompts, so that a few steps learn the texts that the plan chose for them."""
    teacher = {"model.teacher": f"{{plan: {encoder}, sentences: 3, candidates: 2}}"}
    same_prompts = {"data.batch_size": 4, "data.reuse_span": 4, "data.reuse": 12, "trainer.max_steps": 12}
    cli("train", *tiny.flags({**given, **teacher, **same_prompts, "data.test_examples": 4}))
    losses = [loss for _, loss in curve(Path("run"), "train/loss")]
    assert 0 < losses[-1] < 0.6 * losses[0]
    assert "`plan`" in Path("run/export/README.md").read_text()


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({}, "needs a teacher"),
        ({"model.system": "Hi"}, "needs a chat model"),
        ({"model.teacher": "{strenght: 2}"}, "not strenght"),
        ({"model.guides": "[values:e_count]", "rollouts.tokens": 95}, "lower --rollouts.tokens"),
    ],
)
def test_what_cannot_teach_is_refused(cli, given, changes, told):
    assert told in cli("train", *tiny.flags({**given, **changes}), code=2).err


def test_a_texts_likelihood_is_that_under_its_sampler():
    log_p = torch.tensor([[0.5, 0.3, 0.15, 0.05]] * 2).log()
    found = sampled_nats(log_p, torch.tensor([1, 3]), Sampling(top_k=2)).neg().exp()
    torch.testing.assert_close(found, torch.tensor([0.3 / 0.8, 0.05 / 0.85]))


@pytest.mark.parametrize("recipe", ["distil", "value"])
def test_a_prompt_that_is_too_long_is_named_before_training_or_skipped(cli, given, recipe):
    own = {"model.guides": "[values:e_count]"} if recipe == "distil" else {"model.reward": "values:e_count"}
    given.update({"config": recipe, "data.source": INPUTS / "field/one_long_prompt.jsonl", **own})
    given.update({"trainer.max_steps": 3, "data.batch_size": 16, "data.test_examples": 0})
    lines = given["data.source"].read_text().splitlines()
    said = cli("train", *tiny.flags(given), code=2)
    assert f"one_long_prompt.jsonl, line {lines.index(max(lines, key=len)) + 1}: this prompt" in said.err
    assert not Path("run").exists()
    assert "1 prompt too long" in cli("train", *tiny.flags({**given, "data.on_bad_row": "skip"})).err


class ScoresSomeTexts:
    """A text with an e has no score, as one that is too short has no coherence. The others score below 0."""

    def weigh(self, tokens, prompts, continuations):
        has_e = torch.tensor([["e" in tokens.decode(ids) for ids in group] for group in continuations])
        return torch.full(has_e.shape, -5.0).masked_fill(has_e, torch.inf)


def test_a_text_with_no_score_earns_the_least(given, tmp_path):
    teacher = {"guides": [ScoresSomeTexts()], "teacher": {"candidates": 4}}
    run = steerlet.train(given.pop("config"), **{**given, "run_dir": tmp_path, "trainer.max_steps": 12}, model=teacher)
    texts = (steerlet.generate(tiny.SUBJECTS, guides=(run, x), samples=20, max_new_tokens=4) for x in (0, 1))
    plain, learned = (sum("e" in one.text for one in samples) for samples in texts)
    assert learned < 0.7 * plain


def test_no_share_is_given_of_a_teacher_that_gains_nothing(given, tmp_path):
    teacher = {"guides": [lambda prompt, text: len(text) * 1e-9], "teacher": {"candidates": 2}}
    run = steerlet.train(given.pop("config"), **{**given, "run_dir": tmp_path, "trainer.max_steps": 2}, model=teacher)
    assert "kept" not in run.results["test"]
