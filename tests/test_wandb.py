"""Real offline runs, read back."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import tiny
import wandb
import yaml
from jobs import curve
from probes import callbacks

from steerlet.training.settings import parse_settings


def read_back(run_dir):
    """The records of all starts, in order, by their type."""
    records = defaultdict(list)
    for file in sorted(run_dir.glob("wandb/offline-run-*/*.wandb")):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)]
        for record in map(json.loads, subprocess.check_output(command, text=True).splitlines()):
            records[record["type"]].append(record.get(record["type"]))
    return records


@pytest.fixture(autouse=True)
def _logged_out(monkeypatch, tmp_path):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    wandb.teardown()  # It keeps the variables that an earlier test's run found.
    yield
    wandb.teardown()


def test_one_run_over_restarts_holds_the_config_the_curves_the_table_and_the_export(train, tmp_path):
    named = {
        "wandb.project": "p",
        "wandb.entity": "e",
        "wandb.name": "n",
        "wandb.tags": "[a, b]",
        "wandb.log_export": True,
        "samples.upload": True,
    }
    assert "not logged in" in train("run", {**named, **callbacks(Signal={"step": 2})}, code=143).err
    train("run", named)
    records = read_back(tmp_path / "run")
    run_id = (tmp_path / "run/wandb_id.txt").read_text().strip()
    starts = [[run[key] for key in ("run_id", "project", "entity", "display_name", "tags")] for run in records["run"]]
    assert starts == [[run_id, "p", "e", "n", ["a", "b"]]] * 2
    assert [run.get("resume") for run in records["run"]] == [True] * 2
    assert records["run"][0]["config"]["update"]["data.prefix_tokens"] == 8

    history = [record["item"] for record in records["history"]]
    for name in ("train/loss", "train/energy_real", "train/tokens_per_second", "val/auroc"):
        assert [(row["trainer/global_step"], row[name]) for row in history if name in row] == curve(
            tmp_path / "run", name
        )
    assert any("test/pair_accuracy" in row for row in history)

    tables = [row for row in history if "samples.path" in row]
    assert [row["trainer/global_step"] for row in tables] == [4, 6]
    (file,) = (tmp_path / "run/wandb").glob(f"offline-run-*/files/{tables[-1]['samples.path']}")
    table = json.loads(file.read_text())
    assert table["columns"] == ["prefix", "real", "plain", "resampled"]
    assert any("".join(table["data"][0][:2]) in text for text in tiny.documents(120))

    (export,) = (artifact for artifact in records["artifact"] if artifact["name"] == f"export-{run_id}")
    assert "weights.safetensors" in [entry["path"] for entry in export["manifest"]["contents"]]


def test_an_encoders_trajectories_and_its_report_reach_wandb(cli, models, sections, tmp_path):
    given = {**tiny.time_control_settings(models, sections, "bridge_encoder"), "trainer.max_steps": 2, "run_dir": "run"}
    cli("train", *tiny.flags(given))
    history = [record["item"] for record in read_back(tmp_path / "run")["history"]]
    (plot,) = (row["trajectories.path"] for row in history if "trajectories.path" in row)
    (file,) = (tmp_path / "run/wandb").glob(f"offline-run-*/files/{plot}")
    assert file.read_bytes().startswith(b"\x89PNG")

    rows = cli(
        "evaluate",
        "--damage=false",
        "run",
        "--pooled=[]",
        "--probe_documents=10",
        "--wandb=p",
        "--report=r.html",
        "--json",
    ).rows
    (files,) = tmp_path.glob("r-*/wandb/offline-run-*/files/media")
    (page,), (table,) = files.glob("html/*"), files.glob("table/Order*")
    assert page.read_text() == (tmp_path / "r.html").read_text()
    assert len(json.loads(table.read_text())["data"]) == sum(row["table"] == "Order" for row in rows)


@pytest.mark.parametrize("failing", ["init", "log"])
def test_a_failure_of_wandb_never_ends_training(train, tmp_path, monkeypatch, failing):
    def fail(*_, **__):
        raise wandb.errors.CommError("the service is down")

    monkeypatch.setattr(wandb if failing == "init" else wandb.Run, failing, fail)
    assert "the service is down" in train("run").err
    assert len(curve(tmp_path / "run")) == 6


def test_a_logged_in_user_goes_online_and_falls_back_to_offline(train, tmp_path, monkeypatch):
    asked, init = [], wandb.init

    def unreachable(**options):
        asked.append((options["mode"], options["resume"], options["id"]))
        if options["mode"] == "online":
            raise wandb.errors.CommError("no network")
        return init(**options)

    monkeypatch.setattr(wandb, "login", lambda **options: not options["prompt"])
    monkeypatch.setattr(wandb, "init", unreachable)
    assert "no network" in train("run").err
    run_id = (tmp_path / "run/wandb_id.txt").read_text().strip()
    assert asked == [("online", "allow", run_id), ("offline", "allow", run_id)]


def test_wandb_mode_is_obeyed(train, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    train("run")
    assert not (tmp_path / "run/wandb").exists()


def test_each_point_of_the_example_sweep_gets_its_own_folder():
    sweep = yaml.safe_load((Path(__file__).parent.parent / "examples/sweep.yaml").read_text())
    fixed = sweep["command"][sweep["command"].index("train") + 1 : -1]
    points = [f"--{name}={value}" for name, choice in sweep["parameters"].items() for value in choice["values"][1:]]
    folders = {parse_settings([*fixed, *flags], "train", "").run_dir for flags in [[], *([point] for point in points)]}
    assert len(folders) == len(points) + 1


def test_no_text_of_the_corpus_reaches_wandb_unless_asked(train, tmp_path):
    train("run", {"wandb.mode": "offline"})
    wandb.teardown()
    sent = b"".join(path.read_bytes() for path in (tmp_path / "run/wandb").rglob("*") if path.is_file())
    assert b"val/auroc" in sent
    assert not [word for word in [*tiny.SUBJECTS, *tiny.OBJECTS] if word.encode() in sent]
    (row,) = json.loads((tmp_path / "run/samples/step-6.json").read_text())
    assert any(row["prefix"] + row["real"] in text for text in tiny.documents(120))
