"""A user's text and paths stay on their machine, and their control characters out of terminals and cards."""

from pathlib import Path

import tiny
from values import random_value

import steerlet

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
