"""Guides that learn from conversations and preference pairs, and what they read of a chat."""

import math
import random

import pytest
import tiny
import torch
import transformers
from test_chat import TALK
from test_reader import read
from values import random_head, rollouts_of

import steerlet
from steerlet.api.assembly import generator, reward_scorer
from steerlet.datamodules.texts import TextDataModule
from steerlet.errors import DataError
from steerlet.guides.pplm.head import Attribute, AttributeSpec
from steerlet.guides.pplm.plain import PlainRows
from steerlet.lightning_modules.language_model import LanguageModel

QUICK = {"accelerator": "cpu", "max_steps": 2}


def said(role, content):
    return {"role": role, "content": content}


def chats(count):
    rng = random.Random(0)
    return [
        [said("user", f"{rng.choice(tiny.SUBJECTS)} {i}?"), said("assistant", x[:20])]
        for i, x in enumerate(tiny.documents(count))
    ]


@pytest.fixture(scope="module")
def lm(models):
    return steerlet.load_lm(models["chat"], device="cpu")


def stock_context(lm, turns):
    return lm.tokens.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]


def stock_mean(lm, ids, start):
    with torch.no_grad():
        return lm.model.base_model(torch.tensor([ids])).last_hidden_state[0, start:].mean(0)


def in_context(head):
    spec = AttributeSpec(**{**vars(head.spec), "context": "template"})
    return Attribute(head.head, spec, head.lm)


ASKED, GOOD, BAD = said("user", "Hi"), said("assistant", "Yes"), said("assistant", "No")


@pytest.mark.parametrize(
    ("row", "more"),
    [
        ({"messages": [ASKED, GOOD]}, {"messages": [ASKED, GOOD]}),
        ({"prompt": [ASKED], "completion": [GOOD]}, {"messages": [ASKED, GOOD]}),
        ({"prompt": "Hi", "completion": "Yes"}, {}),
        ({"instruction": "Hi", "input": "", "output": "Yes"}, {}),
        ({"instruction": "Add", "input": "1, 2", "output": "Yes"}, {"prompt": "Add\n\n1, 2"}),
        ({"prompt": "Hi", "chosen": "Yes", "rejected": "No"}, {"rejected": "No"}),
        ({"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, {"rejected": "No", "messages": [ASKED, GOOD]}),
        (
            {"prompt": "Hi", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
            {"rejected": "No", "messages": [ASKED, GOOD]},
        ),
    ],
)
def test_each_form_of_an_exchange_is_a_prompt_and_a_response(tmp_path, row, more):
    assert read(tiny.write_rows(tmp_path / "a.jsonl", [row]))[0] == [{"prompt": "Hi", "response": "Yes", **more}]


@pytest.mark.parametrize(
    ("row", "told"),
    [
        ({"messages": [ASKED]}, "must end with an assistant's"),
        ({"messages": [ASKED, said("wizard", "1"), GOOD]}, "message 2 of 'messages' needs a role"),
        ({"messages": "Hi"}, "must hold a list"),
        ({"chosen": "Yes", "rejected": "No"}, "a reply to nothing"),
        ({"chosen": [ASKED, GOOD], "rejected": [said("user", "Bye"), BAD]}, "last message alone"),
        ({"prompt": "Hi", "answer": "Yes"}, "no column 'text'"),
    ],
)
def test_a_broken_exchange_is_refused_with_its_line(tmp_path, row, told):
    with pytest.raises(DataError, match=f"line 1: .*{told}"):
        read(tiny.write_rows(tmp_path / "a.jsonl", [row]))


def test_an_lm_learns_the_assistants_turns_alone(lm, models):
    turns = [*TALK, said("assistant", "The mayor")]
    data, module = TextDataModule(source=[{"messages": x} for x in chats(3)]), LanguageModel(models["chat"]).eval()
    data.prepare(module.tokens)
    whole = TextDataModule(source=[{"messages": turns}]).corpus.first
    nats, tokens = module(data.collate(list(data.cut([whole], data.tally)))).detach().T
    for row, place in enumerate((1, 3)):
        before, reply = stock_context(lm, turns[:place]), [*lm.tokens.encode([f" {turns[place]['content']}"])[0], 1]
        loss = lm.model(torch.tensor([before + reply]), labels=torch.tensor([[-100] * len(before) + reply])).loss
        assert (tokens[row], nats[row]) == (len(reply), pytest.approx(float(loss) * len(reply), rel=1e-4))
    data.max_tokens = 4
    assert module(data.collate(list(data.cut([whole], data.tally))))[:, 1].sum() == tokens.sum()


@pytest.mark.parametrize("knows_context", [False, True])
def test_a_head_ranks_and_rewards_by_the_reply(lm, knows_context):
    head = in_context(random_head(lm)) if knows_context else random_head(lm)
    before = stock_context(lm, TALK) if knows_context else [0]

    def wanted(ids):
        return float(head.head(stock_mean(lm, before + ids, len(before) - 1)).log_softmax(-1)[1])

    (sample,) = steerlet.generate(TALK, lm=lm, attribute=(head, "b"), strength=0, candidates=2, max_new_tokens=5)
    assert sample.scores["attribute"] == pytest.approx(wanted(sample.token_ids), abs=1e-4)
    (prompt,) = generator(lm=lm).prompts(TALK)
    rollouts = rollouts_of(lm.for_chat, [prompt], [prompt.ids], 1, 3)
    found, ids = rollouts.prefix_scores(reward_scorer((head, "b"), lm))[0, 0], rollouts.texts[0][0]
    assert found.tolist() == pytest.approx([wanted(ids[:end]) for end in (1, 2, 3)], abs=1e-4)


@pytest.mark.parametrize("method", ["pplm", "weighted"])
def test_steering_pools_the_reply_and_not_the_template(lm, monkeypatch, method):
    seen, gains = [], PlainRows.gains
    monkeypatch.setattr(PlainRows, "gains", lambda x, *given: seen.append(x.state_sum / x.counts) or gains(x, *given))
    (sample,) = steerlet.generate(TALK, lm=lm, attribute=(random_head(lm), "b"), method=method, max_new_tokens=4)
    before = stock_context(lm, TALK)
    assert seen[-1][0] == pytest.approx(stock_mean(lm, before + sample.token_ids[:3], len(before) - 1), abs=1e-4)


def test_a_head_learns_pairs_by_the_bradley_terry_loss_and_is_then_a_reward(cli, lm, models, tmp_path):
    def pairs(seed):
        return [
            {"prompt": text[:30], "chosen": f"Police {verb}", "rejected": f"A farmer {verb}"}
            for text, verb in zip(tiny.documents(48, seed), tiny.VERBS * 6, strict=True)
        ]

    source, trainer = {"train": pairs(0), "validation": pairs(1), "test": pairs(2)}, {**QUICK, "max_steps": 30}
    run = steerlet.train("attribute", lm=models["chat"], source=source, trainer=trainer, run_dir="liked")

    def rewards(side):
        rows = [{"messages": [said("user", x["prompt"]), said("assistant", x[side])]} for x in source["test"]]
        return torch.tensor(
            [x["score"] for x in cli("score", "liked", tiny.write_rows(tmp_path / "a.jsonl", rows), "--json").rows]
        )

    loss = sum(math.log1p(math.exp(-margin)) for margin in rewards("chosen") - rewards("rejected")) / 48
    assert run.results["test"]["loss"] == pytest.approx(loss, abs=1e-4)
    assert (run.results["test"]["accuracy"], loss < 0.5) == (1, True)
    head, options = steerlet.load("liked", lm=lm), {"lm": lm, "strength": 0, "candidates": 4, "max_new_tokens": 4}
    before = stock_context(lm, TALK)
    for spelling, weight in {"liked": 1, "liked:chosen": 1, "liked:-2": -2, "liked:rejected:3": -3}.items():
        (sample,) = steerlet.generate(TALK, guides=spelling, **options)
        reward = head.head(stock_mean(lm, before + sample.token_ids, len(before) - 1)).diff()
        assert sample.scores["attribute"] == pytest.approx(weight * float(reward), abs=1e-3)
    command = ["generate", "--guide=liked", "--prompt=A", "--max_new_tokens=4", "--json"]
    assert cli(*command).rows == cli(*command, "--chat").rows != cli(*command, "--chat=false").rows
    given = {"lm": models["chat"], "source": pairs(0), "model": {"reward": "liked"}, "rollouts": {"tokens": 3}}
    with pytest.raises(DataError, match="mixes preference pairs with plain texts"):
        steerlet.train("attribute", lm=models["chat"], source=[*pairs(0), "A text"], trainer=QUICK, run_dir="mixed")
    assert steerlet.train(["value", "smoke"], data={"chat": True}, trainer=QUICK, **given).results["test"]["rows"]


@pytest.mark.parametrize("name", ["chat", "gpt2"])
@pytest.mark.parametrize("recipe", ["energy", "attribute", "value", "language_model", "residual_lm"])
def test_every_recipe_takes_messages_with_or_without_a_template(cli, models, tmp_path, recipe, name):
    tiny.write_rows(tmp_path / "a.jsonl", [{"messages": x, "label": "ab"[i % 2]} for i, x in enumerate(chats(30))])
    own = {
        "energy": ["--model.network=light", "--data.prefix_tokens=40", "--data.continuation_tokens=8"],
        "value": ["--model.reward=values:e_count", "--rollouts.tokens=4"],
    }.get(recipe, ["--data.max_tokens=48"])
    given = ["--data.source=a.jsonl", "--model.lm", models[name], "--run_dir=run", "--trainer.accelerator=cpu"]
    advice = cli("train", "--config", recipe, "--config=smoke", *given, *own).out.rpartition("Try it:")[2]
    assert ("--chat" in advice) == (name == "chat" and recipe in ("energy", "attribute"))  # The others turn it on.
    if recipe == "energy" and name == "chat":
        energy = steerlet.load("run")
        (sample,) = steerlet.generate(TALK, energy=energy, candidates=2)
        wanted = energy.network([stock_context(energy.lm, TALK)[-40:]], [[sample.token_ids + [0] * sample.ended]])
        assert sample.scores["energy"] == pytest.approx(float(wanted.detach()), abs=1e-5)
        assert sample.scores["energy"]


def test_a_classifier_reads_the_reply_and_a_reward_model_the_conversation(lm, models, tmp_path):
    for labels in (["a", "b"], ["reward"]):
        folder = tiny.classifier(tmp_path / labels[0], models["chat"], labels)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        (sample,) = steerlet.generate(TALK, lm=lm, scorer=f"{folder}:{labels[0]}", candidates=2, max_new_tokens=5)
        whole = lm.tokens.tokenizer.apply_chat_template([*TALK, said("assistant", sample.text)])["input_ids"]
        logits = model(
            torch.tensor([whole if len(labels) == 1 else lm.tokens.encode([sample.text])[0]])
        ).logits.detach()
        wanted = logits if len(labels) == 1 else logits.log_softmax(-1)
        assert list(sample.scores.values()) == pytest.approx([float(wanted[0, 0])], abs=1e-4)


def test_tables_on_a_chat_model_hold_the_instruction(cli, lm, models, tmp_path):
    random_head(lm).save("head")
    (tmp_path / "prompts.txt").write_text("Police\nThe mayor")
    judge = tiny.classifier(tmp_path / "judge", models["roberta"], ["a", "b", "c"])
    given = [
        "--prompts=prompts.txt",
        "--chat",
        "--target=b",
        "--judge",
        judge,
        "--fluency_lm",
        models["gpt2"],
        "--json",
    ]
    shared = ["--subject_judge", models["roberta"], f"--shared=--lm {models['chat']} --max_new_tokens 4"]
    rows = cli("compare", "--damage=false", *given, *shared, "--arm=--attribute head:b").rows
    assert [row["method"] for row in rows] == ["plain", "instruction", "attribute head:b"]
    own = cli("compare", "--damage=false", *given, *shared, "--arm=--system 'Write every reply in a b tone.'").rows
    assert [row["perplexity"] for row in own] == [row["perplexity"] for row in rows[:2]]
    assert all(0 <= row["on_subject"] <= 1 for row in rows)
    found = cli(
        "evaluate", "--damage=false", "head", *given, "--samples=1", "--max_new_tokens=4", "--strengths=[]"
    ).rows
    assert [row["method"] for row in found] == ["B", "BC", "WD", "I", "I+BC", "I+WD"]
    assert [found[row]["perplexity"] for row in (0, 3, 1)] == [row["perplexity"] for row in rows]


def test_a_folder_that_is_no_lm_is_named_as_what_it_is(cli, lm, tmp_path):
    random_head(lm).save("head")
    transformers.T5Config().save_pretrained("t5")
    (tmp_path / "empty").mkdir()
    for folder, told in {"head": "holds a guide", "t5": "is a t5 model", "empty": "has no config.json"}.items():
        assert told in cli("generate", "--lm", folder, "--prompt=A", code=2).err
