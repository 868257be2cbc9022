"""A user's text and paths stay on their machine, and their control characters out of terminals and cards."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
from store_runs import HOME, RUNS, training
from test_wandb import _logged_out, read_back  # noqa: F401
from values import random_value, random_vector

import steerlet
from steerlet.errors import UserError
from steerlet.exports.sharing import public_copy

SECRET = "Never mention the merger."
SLY = "a\x1b]0;owned\x07\u202eb"


def has_controls(text):
    return any(character in text for character in "\x1b\x07\u202e")


def test_control_characters_reach_no_terminal_and_no_card(cli, models, tmp_path):
    rows = [{"text": f"{SLY} {text}", "label": [SLY, "plain"][i % 2]} for i, text in enumerate(tiny.documents(40))]
    source = tiny.write_rows(tmp_path / "a.jsonl", rows)
    given = ["--config=attribute", "--config=smoke", "--model.lm", models["gpt2"], "--trainer.accelerator=cpu"]
    (tmp_path / "ban.txt").write_text("a\x1b[2Jb")
    said = [
        cli("train", *given, "--data.source", source, "--run_dir=run", "--data.max_tokens=32"),
        cli("inspect", source),
        cli("score", "run", source),
        cli("generate", "--attribute=run:missing", "--prompt=A", code=2),
        cli("generate", "--attribute=run:plain", "--prompt", SLY, "--ban=ban.txt", "--max_new_tokens=2"),
    ]
    assert [has_controls(one.out + one.err) for one in said] == [False] * len(said)
    assert not has_controls((tmp_path / "run/export/README.md").read_text())


def test_a_merged_model_names_no_folder(models, tmp_path):
    lm = steerlet.load_lm(models["gpt2"], device="cpu")
    out = steerlet.merge(random_value(lm), tmp_path / "merged")
    home = str(Path(models["gpt2"]).parent).encode()
    assert [path.name for path in out.iterdir() if home in path.read_bytes()] == []


def holding(folder, text):
    return [path.name for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.mark.parametrize("name", [name for name in RUNS if name not in ("streamed", "sharded", "voice", "value")])
def test_no_export_or_report_names_a_folder(cli, tmp_path, name):
    home = shutil.copytree(HOME, tmp_path / "someone")
    naming_a_file = re.compile(r"^(--(model\.(lm|encoder|reward|guides|policy)|data\.source)=\[?)")
    flags = [naming_a_file.sub(rf"\1{home}/", flag).replace(",sharded", f",{home}/sharded") for flag in training(name)]
    cli(*flags, "--run_dir=run")
    assert holding("run/export", "someone") == []
    reports = [path for path in Path("run").iterdir() if path.suffix in (".json", ".html", ".txt", ".csv")]
    assert [path.name for path in reports if "someone" in path.read_text()] == []


def test_a_system_prompt_stays_out_of_the_export_and_of_wandb(cli, models, corpus, monkeypatch, tmp_path):
    given = {"model.lm": models["chat"], "model.system": SECRET, "data.source": corpus, "run_dir": "run"}
    given.update({"rollouts.tokens": 2, "data.prompt_tokens": 4, "trainer.accelerator": "cpu"})
    monkeypatch.setattr("sys.argv", ["train.py", *tiny.flags(given)])
    cli("train", "--config=distil", "--config=smoke", *tiny.flags(given))
    assert holding("run/export", SECRET) == []
    sent = json.dumps(read_back(tmp_path / "run"))
    assert "train/loss" in sent
    assert SECRET not in sent
    assert str(tmp_path.parent) not in sent
    assert holding("run/wandb", SECRET) == []


def test_an_export_finds_its_lm_from_the_cache_or_its_run_and_else_asks(trained, monkeypatch, tmp_path):
    def written(guide):
        return steerlet.generate("A", energy=guide, candidates=2, max_new_tokens=4)

    wanted = written(trained)
    shutil.copytree(trained / "export", tmp_path / "export")
    shutil.copytree(trained, tmp_path / "run")
    assert written(tmp_path / "export") == wanted
    monkeypatch.setenv("STEERLET_CACHE", str(tmp_path / "another cache"))
    assert written(tmp_path / "run") == wanted
    with pytest.raises(UserError, match="Give it as --lm"):
        written(tmp_path / "export")


def test_an_instruction_stays_here_and_is_taken_out_of_an_earlier_releases_export(models, monkeypatch, tmp_path):
    guide = random_vector(steerlet.load_lm(models["chat"]))
    guide.spec = replace(guide.spec, instruction=SECRET)
    guide.save(tmp_path / "new")
    assert holding(tmp_path / "new", SECRET) == []
    assert steerlet.load(tmp_path / "new").instruction == SECRET

    old = shutil.copytree(tmp_path / "new", tmp_path / "old")
    (old / "steerlet.json").write_text(json.dumps({"format_version": 1, **guide.describe({})}))
    (old / "README.md").write_text(f"| Instruction | `{SECRET}` |")
    assert public_copy(old, tmp_path / "pushed")
    assert holding(tmp_path / "pushed", SECRET) == holding(tmp_path / "pushed", models["chat"]) == []
    monkeypatch.setenv("STEERLET_CACHE", str(tmp_path / "another cache"))
    assert steerlet.load(tmp_path / "pushed").instruction is None
