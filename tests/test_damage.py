"""The measures of what a guide broke, against `transformers` itself."""

import json
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from values import random_value, random_vector

import steerlet
from steerlet.api import generator
from steerlet.data.everyday import Question, everyday_prompts, read_questions
from steerlet.evaluation.damage import answers

PROMPTS = ["The mayor said", "A"]
QUESTIONS = [Question(f"Who {verb}?", tiny.OBJECTS[n % 3 : n % 3 + 2 + n % 2], 1) for n, verb in enumerate(tiny.VERBS)]


@pytest.fixture
def judges(models, tmp_path):
    (tmp_path / "requests.txt").write_text("\n".join(PROMPTS))
    rows = [{"question": one.text, "choices": one.choices, "answer": one.answer} for one in QUESTIONS]
    files = {"requests": tmp_path / "requests.txt", "questions": tiny.write_rows(tmp_path / "questions.jsonl", rows)}
    return {**files, "fluency_lm": models["other_gpt2"], "subject_judge": models["roberta"], "reply_tokens": 5}


def log_probs(model, context, ids):
    with torch.no_grad():
        return model(torch.tensor([context + ids])).logits[0, len(context) - 1 : -1].log_softmax(-1)


def stock_answers(model, tokenizer, bonus=lambda text: 0):
    def weight(question, choice):
        context, ids = tokenizer([f"Question: {question.text}\nAnswer:", f" {choice}"])["input_ids"]
        return (log_probs(model, context, ids)[range(len(ids)), ids].sum() + bonus(f" {choice}")) / len(choice)

    return [max(range(len(one.choices)), key=lambda place: weight(one, one.choices[place])) for one in QUESTIONS]


def test_kl_length_and_accuracy_are_those_of_the_hooked_model(models, judges):
    lm, model = steerlet.load_lm(models["gpt2"]), transformers.AutoModelForCausalLM.from_pretrained(models["gpt2"])
    guides, tokenizer = [random_vector(lm, size=3), random_value(lm)], lm.tokens.tokenizer
    plain, steered = steerlet.compare("A", {"both": {"guides": guides}}, lm=lm, max_new_tokens=2, **judges)
    divergences, samples = [], steerlet.generate(PROMPTS, lm=lm, guides=guides, max_new_tokens=5)
    for sample in samples:
        log_p = log_probs(model, context := tokenizer(sample.prompt)["input_ids"], sample.token_ids)
        with steerlet.steering(model, guides):
            log_q = log_probs(model, context, sample.token_ids)
        divergences.append((log_q.exp() * (log_q - log_p)).sum(-1))
    assert steered["kl"] == pytest.approx(float(torch.cat(divergences).mean()), rel=1e-3)
    assert steered["length"] == sum(len(sample.token_ids) for sample in samples) / 2

    before = stock_answers(model, tokenizer)
    with steerlet.steering(model, guides):
        after = stock_answers(model, tokenizer)
    assert answers(generator(lm=lm, guides=guides), QUESTIONS) == after != before
    assert (plain["accuracy"], steered["accuracy"]) == (before.count(1) / 8, after.count(1) / 8)
    assert steered["accuracy_change"] == steered["accuracy"] - plain["accuracy"] != 0


def test_a_scorer_weighs_the_choices_and_has_no_kl(models, judges):
    lm, model = steerlet.load_lm(models["gpt2"]), transformers.AutoModelForCausalLM.from_pretrained(models["gpt2"])
    arm = {"scorer": lambda prompt, text: 50.0 * text.count("l"), "candidates": 2}
    wanted = stock_answers(model, lm.tokens.tokenizer, lambda text: 50.0 * text.count("l"))
    assert answers(generator(lm=lm, **arm), QUESTIONS) == wanted != stock_answers(model, lm.tokens.tokenizer)
    assert "kl" not in steerlet.compare("A", {"long": arm}, lm=lm, max_new_tokens=2, **judges)[1]


def test_evaluate_adds_the_damage_to_a_papers_experiments(cli, trained, judges):
    few = {"prefixes": 2, "candidates": 2, "analysed_prefixes": 0, "position_prefixes": 0, "report": "report.html"}
    rows = cli("evaluate", trained, *tiny.flags({**judges, **few}), "--json").rows
    assert [row["method"] for row in rows if row["table"] == "Damage"] == ["plain", "energy"]


@pytest.mark.parametrize(
    ("row", "told"),
    [
        ({"question": "Why?", "choices": ["a"], "answer": 0}, "two"),
        ({"question": "Why?", "choices": ["a", "b"], "answer": "A"}, "from 0 to 1"),
        ({"question": "Why?", "choices": ["a", " "], "answer": 0}, "must be a text"),
    ],
)
def test_a_wrong_question_is_told_before_any_experiment(cli, trained, row, told):
    Path("questions.jsonl").write_text(f"\n{json.dumps(row)}")
    said = cli("evaluate", trained, "--questions=questions.jsonl", code=2).err
    assert "line 2" in said and told in said


def test_the_built_in_sets_keep_their_splits_apart():
    for is_chat in (True, False):
        splits = [everyday_prompts(is_chat, split) for split in ("train", "validation", "test")]
        assert len(set().union(*splits)) == sum(map(len, splits)) and min(map(len, splits)) >= 32
    assert {one.answer for one in read_questions(None)} == {0, 1, 2, 3}
