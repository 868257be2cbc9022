"""The commands and Python examples of the README and the docs run, on tiny models and a made-up corpus."""

import csv
import re
import shlex
from pathlib import Path

import pytest
import tiny
from values import random_value

import steerlet
from steerlet.api import assembly
from steerlet.data.words import WordList
from steerlet.guides.pplm import choices
from steerlet.training.settings import parse_settings

ROOT = Path(__file__).parent.parent


def shrunk(args, models):
    recipe = parse_settings(args, "train", "").recipe
    given = {"model.lm": models["gpt2"], "trainer.accelerator": "cpu"}
    if recipe == "energy":
        given.update({"model.encoder": models["roberta"], "data.prefix_tokens": 8, "data.continuation_tokens": 6})
    elif recipe == "value":
        given["rollouts.tokens"] = 4
    else:
        given["data.max_tokens"] = 48
    return ["train", *args, "--config=smoke", *tiny.flags(given)]


def write_reviews(folder, texts):
    with (folder / "reviews.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *zip(texts, ["positive", "negative"] * 30, strict=True)])


@pytest.mark.parametrize("page", ["README.md", "docs/walkthrough.md"])
def test_every_example_runs(cli, models, tmp_path, monkeypatch, capsys, page):
    texts = tiny.documents(60)
    for name in ("news/part.jsonl", "other.jsonl"):
        tiny.write_jsonl(tmp_path / name, texts)
    write_reviews(tmp_path, texts)
    # The tiny LM stands in for the default one, and has no token for any word of a real topic.
    monkeypatch.setattr(assembly, "DEFAULT_LM", models["gpt2"])
    monkeypatch.setattr(choices, "read_words", lambda name: WordList(name, ("the",)))

    ran = 0
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        if language == "python":
            exec(block, {})
            assert capsys.readouterr().out
        for line in re.split(r"\n|&&", block) if language == "sh" else ():
            words = shlex.split(line, comments=True)
            if words[:2] == ["python", "train.py"] or words[:1] == ["steerlet"]:
                assert cli(*(words[1:] if words[0] == "steerlet" else shrunk(words[2:], models))).out
                ran += 1
    assert ran > 8
    assert page != "README.md" or steerlet.generate("A", lm="cheerful") == steerlet.generate("A", guides="runs/value")


@pytest.mark.parametrize("page", ["docs/guides.md", "docs/training.md", "docs/chat.md"])
def test_every_python_example_runs(models, tmp_path, monkeypatch, capsys, page):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(assembly, "DEFAULT_LM", models["gpt2"])
    write_reviews(tmp_path, tiny.documents(60))
    random_value(steerlet.load_lm(models["gpt2"], device="cpu")).save("runs/value")
    text = (ROOT / page).read_text("utf-8").replace("distilbert/distilgpt2", models["gpt2"])
    first, second = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    for block in (first, second):
        exec(block, {})
        assert capsys.readouterr().out
