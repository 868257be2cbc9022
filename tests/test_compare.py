"""`compare` and `evaluate`: which LM an arm runs on, what a failure leaves, and what a report gives away."""

import base64
import json
import re
import shlex
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
from values import random_head, random_value, random_vector

import steerlet
from steerlet.errors import Stopped
from steerlet.generation.generator import Generator

FEW_WINDOWS = {"prefixes": 2, "candidates": 2, "analysed_prefixes": 0, "position_prefixes": 0}


def failing(prompt, text):
    raise steerlet.UserError("this scorer broke.")


@pytest.fixture
def compare(cli, models, tmp_path):
    """With a guide for the chat model in the folder `tone`."""
    (tmp_path / "prompts.txt").write_text("The mayor\nA\n")
    random_value(steerlet.load_lm(models["chat"], device="cpu")).save(tmp_path / "tone")

    def call(*arms, flags=("--damage=false",), code=0):
        given = ["--prompts=prompts.txt", "--shared=--max_new_tokens 3", "--fluency_lm", models["gpt2"], "--json"]
        return cli("compare", *given, *flags, *(f"--arm={arm}" for arm in arms), code=code)

    return call


@pytest.fixture
def steering(models, tmp_path):
    """The settings of a short evaluation of steering."""
    judge = tiny.classifier(tmp_path / "judge", models["roberta"], ["a", "b", "c"])
    short = {"prompts": ["A"], "samples": 1, "max_new_tokens": 2, "strengths": (), "damage": False}
    return {**short, "judge": judge, "fluency_lm": models["other_gpt2"]}


def page_with_plots(path):
    page = Path(path).read_text()
    plots = [base64.b64decode(image).decode() for image in re.findall('base64,([^"]*)', page)]
    return page + "".join(plots)


def test_an_arm_that_names_no_lm_takes_that_of_the_others(compare, models):
    wanted = compare(f"--system Hi --lm {models['chat']}").rows[-1]["perplexity"]
    assert compare("--guide tone", "--system Hi").rows[2]["perplexity"] == wanted
    assert compare("--system Hi", "--guide tone").rows[1]["perplexity"] == wanted


def test_a_report_quotes_no_system_prompt(compare, models):
    rows = compare(f"--system Merger --lm {models['chat']}", "--system=Takeover").rows
    assert [row["method"] for row in rows] == ["plain", "system prompt lm chat", "system=prompt"]
    assert not re.search("Merger|Takeover", page_with_plots("report.html"))


def test_an_arm_that_cannot_run_is_refused_before_any_has(compare, models):
    said = compare("--guide tone", f"--system Hi --lm {models['llama']}", code=2).err
    assert "in the arm 'system prompt lm llama': this LM has no chat template" in said
    assert "Writing" not in said

    question = {"question": "Why? " * 60, "choices": ["a", "b"], "answer": 0}
    tiny.write_rows(Path("questions.jsonl"), [question])
    damage = ["--questions=questions.jsonl", "--requests=prompts.txt", "--subject_judge", models["roberta"]]
    said = compare("--guide tone", f"--lm {models['llama']}", flags=damage, code=2).err
    assert "in the arm 'lm llama': a question has" in said
    assert "Writing" not in said


def test_finished_arms_are_kept_when_a_later_one_fails(compare):
    said = compare("--guide tone", "--scorer test_compare:failing --candidates 2", code=2)
    assert [row["method"] for row in said.rows] == ["plain", "guide tone"]
    assert "this scorer broke" in said.err
    assert "is not whole" in Path("report.html").read_text()


@pytest.mark.parametrize("kind", ["head", "vector"])
def test_finished_targets_are_kept_when_an_evaluation_is_stopped(kind, models, steering, tmp_path, monkeypatch):
    lm = steerlet.load_lm(models["gpt2"], device="cpu")
    guide = random_head(lm) if kind == "head" else random_vector(lm, labels={"a": [0, 1], "b": [0, -1]})
    calls = []
    generate = Generator.generate

    def counted(*arguments):
        calls.append(arguments)
        if len(calls) > limit:
            raise Stopped(signal.SIGTERM)
        return generate(*arguments)

    monkeypatch.setattr(Generator, "generate", counted)
    limit = 100
    first_target = steerlet.evaluate(guide, targets=["a"], **steering)
    limit = 2 * len(calls)
    with pytest.raises(Stopped) as stop:
        steerlet.evaluate(guide, targets=["a", "b"], report=tmp_path / "report.html", **steering)
    assert {row["perplexity"] for row in stop.value.rows} == {row["perplexity"] for row in first_target}
    assert "is not whole" in (tmp_path / "report.html").read_text()


def test_a_head_that_learned_from_chats_is_evaluated_in_one(models, steering):
    head = random_head(steerlet.load_lm(models["chat"], device="cpu"))
    given = {**steering, "targets": ["a"]}
    unsteered_in_plain_text = steerlet.evaluate(head, **given)[0]
    head.spec = replace(head.spec, context="template")
    rows = steerlet.evaluate(head, **given)
    assert rows == steerlet.evaluate(head, chat=True, **given)
    assert rows[0]["perplexity"] != unsteered_in_plain_text["perplexity"]


def test_a_comparison_names_no_local_path(compare, models, tmp_path, tmp_path_factory):
    twin = tmp_path / "my runs/tone"
    steerlet.load(tmp_path / "tone").times(-1).save(twin)
    judging = ["--damage=false", "--topic=bridge", "--judge", models["roberta"]]
    said = compare(f"--guide {tmp_path}/tone", f"--guide {shlex.quote(str(twin))}", "--stop=a/b/c", flags=judging)
    assert [row["method"] for row in said.rows][-3:] == ["guide tone", "guide tone (2)", "stop=a/b/c"]
    assert tmp_path_factory.getbasetemp().name not in said.out + page_with_plots("report.html")


@pytest.mark.parametrize("kind", ["energy", "encoder", "decoder", "head", "value"])
def test_an_evaluation_names_no_local_path(kind, request, models, steering, tmp_path, tmp_path_factory):
    lm = steerlet.load_lm(models["gpt2"], device="cpu")
    runs = {"energy": "trained", "encoder": "encoder", "decoder": "decoder"}
    guides = {"head": random_head(lm), "value": random_value(lm)}
    guide = request.getfixturevalue(runs[kind]) if kind in runs else guides[kind]
    settings = {
        # The damage fails, with an error that names a path.
        "energy": {**FEW_WINDOWS, "compare": [models["other_gpt2"]], "fluency_lm": str(tmp_path / "missing")},
        "encoder": {"pooled": [models["roberta"]], "probe_documents": 4, "damage": False},
        "decoder": {"documents": 1, "experiments": ("latents",), "damage": False},
        "head": {**steering, "targets": ["a"]},
        "value": {**steering, "targets": ["a"]},
    }
    rows = steerlet.evaluate(guide, report=tmp_path / "report.html", **settings[kind])
    assert tmp_path_factory.getbasetemp().name not in json.dumps(rows) + page_with_plots(tmp_path / "report.html")
