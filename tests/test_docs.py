"""The commands and Python examples of the README and the docs run, on tiny models and a made-up corpus."""

import csv
import re
import shlex
from pathlib import Path

import pytest
import tiny
from jobs import Job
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
    elif recipe == "vector":
        given.update({"model.lm": models["chat"], "data.max_tokens": 6})
    elif recipe == "voice":
        given.update({"model.lm": models["chat"], "data.max_tokens": 24, "negatives.tokens": 4})
    elif recipe == "value":
        given["rollouts.tokens"] = 4
    else:
        given["data.max_tokens"] = 48
    return ["train", *args, "--config=smoke", *tiny.flags(given)]


def write_reviews(folder, texts):
    texts = [f"{('Good', 'Bad')[number % 2]}! {text}" for number, text in enumerate(texts)]
    with (folder / "reviews.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *zip(texts, ["positive", "negative"] * 30, strict=True)])


@pytest.mark.parametrize("page", ["README.md", "docs/walkthrough.md"])
def test_every_example_runs(cli, models, tmp_path, monkeypatch, capsys, page):
    texts = tiny.documents(60)
    for name in ("news/part.jsonl", "other.jsonl"):
        tiny.write_jsonl(tmp_path / name, texts)
    write_reviews(tmp_path, texts)
    (tmp_path / "my_writing").mkdir()
    (tmp_path / "my_writing/diary.md").write_text("\n\n".join(tiny.documents(100)))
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


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_way_from_a_csv_to_a_server(cli, models, tmp_path, capsys):
    write_reviews(tmp_path, tiny.documents(60))
    (tmp_path / "reviews.csv").rename("replies.csv")
    for name, text in {"requests.txt": "Hello\nWhy?", "banned.txt": "the\nmayor"}.items():
        (tmp_path / name).write_text(text)
    page = (
        (ROOT / "docs/assistant.md").read_text("utf-8").replace("HuggingFaceTB/SmolLM2-135M-Instruct", models["chat"])
    )
    inspect, train, compare, serve = (shlex.split(line) for line in re.findall(r"^steerlet (.*)", page, re.MULTILINE))
    judge = tiny.classifier(tmp_path / "judge", models["roberta"], ["negative", "positive"])
    assert "60 documents" in cli(*inspect).out
    cli(*train, "--config=smoke", "--trainer.accelerator=cpu")
    assert "instruction" in cli(*compare, "--damage=false", "--judge", judge, "--fluency_lm", models["gpt2"]).out
    (tmp_path / "main.py").write_text("from steerlet.cli.main import main\nmain()\n")
    with Job([*serve, "--port=0"], tmp_path / "log", script="main.py") as job:
        job.wait_until(lambda: "Serving" in job.output)
        (block,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
        exec(block.replace("8000", re.search(r":(\d+)/v1", job.output)[1]), {})
    assert capsys.readouterr().out.strip()
