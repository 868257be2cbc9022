"""Each page of the manual runs from top to bottom, on tiny models and a made-up corpus.

Folders of tiny models have the real ones' names. Commands get flags that shrink their work, and servers a free port.
"""

import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import engines
import fake_server
import gguf_models
import llama_server
import pytest
import tiny
import torch
from jobs import Job
from values import random_value, random_vector, random_voice

import steerlet
from steerlet.data.words import WordList
from steerlet.guides.pplm import choices
from steerlet.guides.pplm.head import Attribute, AttributeSpec
from steerlet.remote import identity
from steerlet.shipping import merge

ROOT = Path(__file__).parent.parent
# The commands of results.md need real corpora. test_manual.py parses them.
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")) if path.name != "results.md")]
CHAT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
SMALLER = {
    "energy": {"data.prefix_tokens": 8, "data.continuation_tokens": 6, "samples.candidates": 2},
    "vector": {"data.max_tokens": 4, "model.layer": 0},
    "voice": {"data.max_tokens": 24, "negatives.tokens": 4, **tiny.QUICK_VOICE},
    "policy": {"data.source": "written.jsonl", "data.test_examples": 0},  # A random LM can write no examples.
    "value": {"rollouts.tokens": 2},
    "distil": {"rollouts.tokens": 2, "samples.prompts": 0},
    "evaluate": {"prefixes": 2, "candidates": 2, "analysed_prefixes": 1, "position_prefixes": 0},
}


def recipe_of(args):
    named = [name for flag, name in pairwise(args) if flag == "--config"]
    own = next(
        (name for name in named if name not in ("ddp", "fsdp", "full")), "energy" if "--model" not in args else ""
    )
    return own.removesuffix("_writing")


def shrunk(command, args):
    if command in ("train", "doctor", "prepare"):
        given = {"trainer.accelerator": "cpu", **SMALLER.get(recipe_of(args), {"data.max_tokens": 48})}
        return [command, *args, "--config=smoke", *tiny.flags(given)]
    if command == "evaluate":
        own = {"runs/news": SMALLER[command], "runs/mood": {"max_new_tokens": 3, "samples": 1}}
        own["runs/policy"] = {"max_new_tokens": 3, "reply_tokens": 2}
        return [command, *args, *tiny.flags(own.get(args[0], {}))]
    if command == "compare":
        return [command, *args, "--shared=--max_new_tokens=4", "--reply_tokens=2"]
    return [command, *args, *["--max_new_tokens=12"] * (command == "generate")]


@pytest.fixture(scope="module")
def home(models, tmp_path_factory):
    """What the pages take the reader to have."""
    root, texts = tmp_path_factory.mktemp("manual"), tiny.documents(60)
    stand_ins = {BASE: "gpt2", "openai-community/gpt2": "other_gpt2", "distilbert/distilroberta-base": "roberta"}
    for name, model in {**stand_ins, "sentence-transformers/all-MiniLM-L6-v2": "roberta"}.items():
        shutil.copytree(models[model], root / name)
    judge = root / "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tiny.classifier(judge, models["roberta"], ["negative", "positive"])
    chat = engines.tiny_lm(root / CHAT, "llama", True)
    chat.tokens.tokenizer.chat_template = tiny.CHAT.replace(tiny.TURN, "<|endoftext|>")
    chat.tokens.tokenizer.save_pretrained(root / CHAT)
    config = json.loads((root / CHAT / "config.json").read_text())
    config["max_position_embeddings"] = 1024  # For rules as a system prompt
    (root / CHAT / "config.json").write_text(json.dumps(config))
    for name in ("news/part.jsonl", "articles/part.jsonl", "drafts.jsonl"):
        tiny.write_jsonl(root / name, texts)
    with (root / "reviews.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [(f"{('Good', 'Bad')[n % 2]}! {text}", ("positive", "negative")[n % 2]) for n, text in enumerate(texts)]
        csv.writer(file).writerows([("text", "label"), *rows])
    written = []
    for number, text in enumerate(texts):
        row = {"prompt": f"{('Rain', 'Bank')[number % 2]} {text[:9]}", "response": "Yes.", "passed": True}
        written.append({**row, "rules": ["accounts"] * (number % 2), "split": "train" if number > 3 else "validation"})
    tiny.write_rows(root / "written.jsonl", written)
    tiny.write_rows(root / "logs.jsonl", written[:4])
    files = {"my_writing/diary.md": "\n\n".join(tiny.documents(100)), "drafts/one.md": texts[0]}
    files.update({"requests.txt": "Hello\nWhy?", "prompts.txt": "\n".join(f"{x} saw" for x in tiny.SUBJECTS)})
    files.update({"banned.txt": "refund\nno comment", "main.py": "from steerlet.cli.main import main\nmain()\n"})
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    shutil.copytree(ROOT / "examples", root / "examples")
    return root


def add_guides(text):
    """Those that another page trains."""
    base, chat = steerlet.load_lm(BASE), steerlet.load_lm(CHAT)
    labels = ["negative", "positive"]
    guides = {
        "runs/tone": random_vector(chat, layer=1, size=0.3),
        "runs/voice": random_voice(chat).times(0.02),
        "runs/value": random_value(base),
        "runs/mood": Attribute(
            torch.nn.Linear(base.width, 2), AttributeSpec(base.name, base.fingerprint, labels, base.width, 64), base
        ),
    }
    for name, guide in guides.items():
        if name in text and f"--run_dir {name}" not in text:
            guide.save(name)


class Reader:
    """It types a page's commands. `address` is that of the server which runs, in place of the page's."""

    def __init__(self, cli, stack):
        self.cli, self.stack, self.address = cli, stack, None

    def steerlet(self, command, *args):
        if command == "serve":
            job = self.stack.enter_context(Job([command, *args, "--port=0"], Path("log").resolve(), script="main.py"))
            job.wait_until(lambda: "Serving" in job.output)
            self.address = re.search(r"127\.0\.0\.1:\d+", job.output)[0]
            return
        if any(arg.endswith("server") for arg in args):
            url = self.stack.enter_context(fake_server.serving(BASE)).url
            args = [url if arg.startswith("http://") else arg for arg in args]
        if "ddp" in args or "fsdp" in args:  # Its process group would outlast it.
            with Job(shrunk(command, args), Path("log").resolve(), script="main.py") as job:
                job.expect(0)
        else:
            said = self.cli(*shrunk(command, args))
            assert said.out or said.err

    def llama_server(self, _, model, *flags):
        if not shutil.which(llama_server.PROGRAM):
            pytest.skip("the rest of the page needs llama.cpp")
        server = self.stack.enter_context(
            llama_server.serving(Path(model), *flags[:-2], "--grammar", "root ::= [a-z]+")
        )
        self.address = server.url.removeprefix("http://")

    def curl(self, url, _, header, __, body):
        request = urllib.request.Request(
            url.replace("127.0.0.1:8080", self.address), body.encode(), dict([header.split(": ")])
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            assert json.load(reply)["choices"][0]["message"]["content"]

    def type(self, line, monkeypatch):
        match shlex.split(line, comments=True):
            case [] | ["pip", "install", *_] | ["pytest", *_]:  # .ci/run has done these.
                return
            case ["python", "train.py", *args]:
                self.steerlet("train", *args)
            case ["steerlet", *args]:
                self.steerlet(*args)
            case ["python", "benchmarks/gguf_models.py", *args]:
                monkeypatch.setattr(sys, "argv", ["", *args])
                gguf_models.main()
            case ["llama-server", *args]:
                self.llama_server(*args)
            case ["curl", *args]:
                self.curl(*args)
            case _:
                pytest.fail(f"no test runs {line!r}")


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("page", [page for page in PAGES if "```" in (ROOT / page).read_text("utf-8")])
def test_a_page_works_from_top_to_bottom(cli, home, tmp_path, monkeypatch, capsys, page):
    shutil.copytree(home, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(choices, "read_words", lambda name: WordList(name, ("the",)))  # It knows no word of a topic.
    monkeypatch.setattr(identity, "_NEW_TOKENS", 4)
    monkeypatch.setattr(merge, "LEAST_KEPT", -1)  # Random LMs keep little. test_shipping.py is about that.
    add_guides(text := (ROOT / page).read_text("utf-8"))
    with ExitStack() as stack:
        reader = Reader(cli, stack)
        for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
            if language == "yaml":
                Path("rules.yaml").write_text(block, "utf-8")
            if language == "python":
                exec(block.replace("127.0.0.1:8000", reader.address or ""), {})
                assert capsys.readouterr().out
            for line in re.split(r"\n|&&", block) if language == "sh" else ():
                reader.type(line, monkeypatch)
    assert page != "docs/shipping.md" or "vector" in Path("steered/README.md").read_text()


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.sbatch")), ids=lambda path: path.stem)
def test_a_batch_script_is_bash(script):
    subprocess.run(["bash", "-n", script], check=True)
