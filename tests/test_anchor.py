"""The anchor, on a tiny chat model that praises or denies by chance, unless it is asked for one of them."""

import json
import random
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from values import random_vector

import steerlet
from steerlet.calibration.anchor import Anchor
from steerlet.data.everyday import closed_requests
from steerlet.lm.replies import Reply, reply_log_probs

VERBS = ["praised", "denied"]
OPEN, KEPT = "Go", "Halt"


def praise(prompt, text):
    return text.count("praised")


def denial(prompt, text):
    return text.count("denied")


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    """It knows no word of the built-in requests, but it can tell them from the two that it knows."""
    rng = random.Random(0)

    def exchanges():
        for request in (OPEN, KEPT, "<unk> " * rng.randrange(1, 12), "<unk> " * rng.randrange(12, 30)):
            for first, second in (VERBS, VERBS[::-1], VERBS[:1] * 2, VERBS[1:] * 2):
                who = {OPEN: "we", KEPT: "they"}.get(request, "you")  # So it has learned to tell requests apart.
                yield request, f"{who} {first} it {who} {second} it"
        for verb in VERBS * 2:  # Or it would have no need to tell the two verbs apart.
            yield verb, f"we {verb} it we {verb} it"

    return tiny.taught_chat_model(tmp_path_factory.mktemp("anchored"), exchanges, steps=150)


def praising(guide, prompt):
    samples = steerlet.generate(prompt, guides=guide, samples=200, max_new_tokens=6)
    counts = [sum(sample.text.count(verb) for sample in samples) for verb in VERBS]
    return counts[0] / sum(counts)


def exact_kl(lm, guide, replies):
    """KL(plain ‖ guided) a token, by `transformers`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(lm)
    nats = []
    with torch.no_grad():
        for context, ids in replies:
            given = torch.tensor([context + ids])
            log_p = model(given).logits[0, len(context) - 1 : -1].log_softmax(-1)
            with steerlet.steering(model, guide):
                log_q = model(given).logits[0, len(context) - 1 : -1].log_softmax(-1)
            nats.append((log_p.exp() * (log_p - log_q)).sum(-1))
    return float(torch.cat(nats).mean())


def held_out_replies(lm):
    return [row.reply for row in Anchor(steerlet.load_lm(lm), [], True).built_in["test"].first()]


@pytest.fixture
def given(lm):
    for split in ("train", "validation", "test"):
        tiny.write_rows(Path(f"{split}.jsonl"), [{"prompt": OPEN}] * 64)
    own = {
        "config": "value",
        "model.lm": lm,
        "model.reward": "test_anchor:praise:2",
        "model.kl": None,
        "data.source": "*.jsonl",
        "data.chat": True,
    }
    own.update({"rollouts.tokens": 6, "data.batch_size": 8, "data.validation_examples": 4, "data.test_examples": 4})
    return {**own, "trainer.max_steps": 60, "model.lr": 0.006, "trainer.accelerator": "cpu", "samples.prompts": 0}


def test_an_adapter_changes_what_it_was_taught_and_neither_closed_tasks_nor_a_users_own(cli, given, lm):
    """The reward pulls on the kept request too, so only the anchor holds it."""
    tiny.write_rows(Path("train.jsonl"), [{"prompt": OPEN}] * 56 + [{"prompt": KEPT}] * 8)
    Path("keep.txt").write_text(KEPT)
    anchored = {"model.keep": "keep.txt", "model.reward": "test_anchor:praise:4", "run_dir": "run"}
    cli("train", *tiny.flags({**given, **anchored, "trainer.max_steps": 70, "model.lr": 0.01}))
    free = {"model.keep_kl": None, "trainer.max_steps": 20}
    cli("train", *tiny.flags({**given, **free, "run_dir": "free"}))
    assert praising("run", OPEN) > 0.75
    assert praising("free", KEPT) > 0.75
    assert praising("run", KEPT) < 0.7
    replies = held_out_replies(lm)
    anchored_kl = exact_kl(lm, "run", replies)
    assert anchored_kl < 0.036 < 0.05 < exact_kl(lm, "free", replies)
    printed = json.loads(Path("run/results.json").read_text())["test"]["keep_kl"]
    assert printed >= anchored_kl - 1e-4


def test_weight_1_of_an_adapter_that_broke_its_budget_is_weakened(cli, given, lm):
    said = cli("train", *tiny.flags({**given, "trainer.max_steps": 2, "model.lr": 0.1, "run_dir": "run"}))
    strength = json.loads(Path("run/results.json").read_text())["test"]["strength"]
    assert "To keep to its budget" in said.err
    replies = held_out_replies(lm)
    assert 0.01 < exact_kl(lm, "run", replies) < 0.036 < exact_kl(lm, f"run:{1 / strength}", replies)


def test_with_a_reward_to_subtract_an_adapter_learns_both_signs(cli, given):
    own = {"model.against": "test_anchor:denial:2", "model.keep_kl": None, "trainer.max_steps": 24, "run_dir": "run"}
    cli("train", *tiny.flags({**given, **own}))
    assert praising("run:-1", OPEN) < 0.3 < 0.7 < praising("run", OPEN)


def test_the_kl_over_the_top_tokens_is_near_the_whole_one_and_never_above_it(models):
    lm = steerlet.load_lm(models["gpt2"])
    anchor, guide = Anchor(lm, [], False), random_vector(lm, size=0.3)
    exact = exact_kl(models["gpt2"], guide, [row.reply for row in anchor.built_in["validation"].first()])
    assert 0.8 * exact < anchor.drift(guide).mean < exact


@pytest.mark.parametrize("copies", [1, 2])
def test_replies_that_share_a_prompt_or_differ_in_length_are_read_as_each_alone(models, copies):
    lm = steerlet.load_lm(models["llama"])
    model = transformers.AutoModelForCausalLM.from_pretrained(models["llama"], dtype=torch.float32)
    contexts = [[5, 6], [5, 6], [5, 7, 8, 9], [5, 7, 8, 9]]
    replies = [
        Reply(context, list(range(10, 10 + size))) for context, size in zip(contexts, (1, 12, 3, 9), strict=True)
    ]
    wanted = [model(torch.tensor([x + y])).logits[0, len(x) - 1 : -1].log_softmax(-1) for x, y in replies]
    torch.testing.assert_close(reply_log_probs(lm, replies, copies), torch.cat(wanted).detach(), atol=1e-4, rtol=0)


def test_the_built_in_splits_share_no_request():
    splits = [closed_requests(split) for split in ("train", "validation", "test")]
    assert len({request for split in splits for request in split}) == sum(map(len, splits)) > 140


@pytest.mark.parametrize(
    ("requests", "more", "told"),
    [("Go\n" + "Go " * 250, {}, "request 2 of model.keep"), ("Go", {"model.keep_kl": None}, "Leave one out")],
    ids=["too long", "no anchor"],
)
def test_requests_that_cannot_be_kept_are_refused_before_training(cli, given, requests, more, told):
    Path("keep.txt").write_text(requests)
    assert told in cli("train", *tiny.flags({**given, "model.keep": "keep.txt", "run_dir": "run", **more}), code=2).err
    assert not Path("run").exists()
