"""`steerlet train`, in this process."""

import json
import shutil

import pytest
import tiny
import torch
import yaml
from jobs import checkpoint, curve
from probes import Keep, callbacks, recorded
from safetensors.torch import load_file

import steerlet
from steerlet.callbacks import negatives
from steerlet.lightning_modules.base import rate_factor
from steerlet.lightning_modules.energy import ResidualEnergy
from steerlet.training.settings import parse_settings


def results(run_dir):
    return json.loads((run_dir / "results.json").read_text())


def test_a_run_leaves_the_folder_of_the_design(trained, models):
    assert yaml.safe_load((trained / "config.yaml").read_text())["model"]["lm"] == models["gpt2"]
    assert {"steerlet.json", "weights.safetensors", "README.md"} <= {
        path.name for path in (trained / "export").iterdir()
    }
    for name in ("loss", "accuracy", "pair_accuracy", "auroc", "energy_real", "energy_sampled"):
        assert [step for step, _ in curve(trained, f"train/{name}")] == list(range(1, 31))
        assert [step for step, _ in curve(trained, f"val/{name}")] == [*range(4, 30, 4), 30]
    assert all(rate > 0 for _, rate in curve(trained, "train/tokens_per_second"))
    assert results(trained)["test"]["rows"] == 6


def test_the_export_and_the_results_are_of_the_best_step(train, tmp_path, models):
    """Validation text that is the LM's own gets worse as the energy learns."""
    tiny.write_jsonl(tmp_path / "data" / "train.jsonl", tiny.documents(60))
    own = steerlet.generate("", lm=models["gpt2"], samples=8, top_k=0, device="cpu")
    tiny.write_jsonl(tmp_path / "data" / "validation.jsonl", [sample.text for sample in own])
    train("run", {"data.source": "data", "trainer.max_steps": 24})
    run = tmp_path / "run"
    step, loss = min(curve(run, "val/loss"), key=lambda point: point[1])
    best = checkpoint(run, "best")
    assert step == best["global_step"] == results(run)["best_step"] < 24
    assert loss == results(run)["validation"]["loss"]
    assert torch.equal(
        load_file(run / "export/weights.safetensors")["projection.weight"],
        best["state_dict"]["network.projection.weight"],
    )


@pytest.fixture(scope="module")
def large_corpus(tmp_path_factory):
    """The shared corpus has ten test windows, on which an accuracy moves by 5% with each pair."""
    folder = tmp_path_factory.mktemp("large_corpus")
    for seed, (split, count) in enumerate({"train": 400, "validation": 10, "test": 100}.items()):
        tiny.write_jsonl(folder / f"{split}.jsonl", tiny.documents(count, seed))
    return folder


@pytest.mark.parametrize("network", ["roberta", "bert", "config", "causal", "light"])
def test_each_network_learns_and_leaves_the_lm_alone(train, models, large_corpus, tmp_path, network):
    choice = {
        "roberta": {},
        "bert": {"model.encoder": models["bert"]},
        "config": {
            "model.encoder": f"{models['bert']}/config.json",
            "model.pretrained": False,
            "model.encoder_config": "{num_hidden_layers: 1}",
        },
    }.get(network, {"model.network": network})
    length = {"trainer.max_steps": 40, "trainer.val_check_interval": 20, "data.test_examples": 200, "model.lr": 5e-3}
    data = {"data.source": large_corpus, "data.batch_size": 16, "data.continuation_tokens": 12}
    said = train("run", {**choice, **length, **data, **callbacks(Keep={})})
    tested = results(tmp_path / "run")["test"]
    assert tested["rows"] > 100
    assert tested["pair_accuracy"] > 0.9
    assert all(word in said.out for word in ("pair_accuracy", "real", "plain", "resampled"))
    assert Keep.modes == ({True}, {False})

    module, stored = Keep.trainer.lightning_module, load_file(f"{models['gpt2']}/model.safetensors")
    assert all(torch.equal(module.lm.model.state_dict()[name], tensor) for name, tensor in stored.items())
    for name in ("last", "best"):
        saved = checkpoint(tmp_path / "run", name)["state_dict"]
        assert saved.keys() == {name for name, parameter in module.named_parameters() if parameter.requires_grad}
        assert not any(torch.equal(one, other) for one in saved.values() for other in stored.values())
    assert "energy" in steerlet.generate("The court", energy=tmp_path / "run", candidates=2)[0].scores


@pytest.mark.parametrize("network", ["bidirectional", "causal", "light"])
def test_the_null_control_stays_at_chance(train, models, tmp_path, network):
    """The corpus is the LM's own text, which ends at EOS a good part of the time. Sharper text must be told apart."""

    def accuracy(name, temperature):
        options = {"top_k": 0, "max_new_tokens": 7, "seed": 9, "batch_size": 4096, "temperature": temperature}
        own = steerlet.generate("a", lm=models["letters"], samples=5000, device="cpu", **options)
        texts = [sample.prompt + sample.text for sample in own]
        for split, part in {"train": texts[:3400], "validation": texts[3400:3500], "test": texts[3500:]}.items():
            tiny.write_jsonl(tmp_path / name / f"{split}.jsonl", part)
        sizes = {
            "data.prefix_tokens": 4,
            "data.continuation_tokens": 4,
            "data.batch_size": 32,
            "data.test_examples": 999,
        }
        model = {"model.lm": models["letters"], "model.network": network, "model.freeze_embeddings": False}
        train(
            f"{name}-run",
            {
                **sizes,
                **model,
                "data.source": name,
                "negatives.count": 4,
                "trainer.max_steps": 40,
                "trainer.val_check_interval": 40,
            },
        )
        return results(tmp_path / f"{name}-run")["test"]["pair_accuracy"]

    assert abs(accuracy("own", 1.0) - 0.5) < 0.06
    assert accuracy("sharper", 0.3) > 0.6


def test_negatives_are_reused_within_an_epoch_fresh_in_the_next_and_fixed_in_validation(train, tmp_path, monkeypatch):
    calls, decode = [], negatives.decode
    monkeypatch.setattr(negatives, "decode", lambda *args: calls.append(args) or decode(*args))
    for split, count in {"train": 8, "validation": 4, "test": 1}.items():  # A window in each document
        tiny.write_jsonl(tmp_path / "data" / f"{split}.jsonl", [f"{split[:2]}{n}23456789" for n in range(count)])
    reuse = {
        "data.source": "data",
        "data.reuse": 3,
        "data.reuse_span": 4,
        "negatives.count": 5,
        "trainer.max_steps": 12,
    }
    train("run", {**reuse, **callbacks(Record={"folder": tmp_path}, Keep={})})

    drawn = {}
    for batch in recorded(tmp_path):
        for window, epoch, group in zip(batch["ids"], batch["epochs"], batch["negatives"], strict=True):
            assert [len(ids) for ids in group] == [6] * 5
            drawn.setdefault((window, epoch), []).append(group)
    assert len(drawn) == 16
    assert all(groups == [groups[0]] * 3 for groups in drawn.values())
    assert len({tuple(ids) for groups in drawn.values() for ids in groups[0]}) == 16 * 5
    validations = [batch["negatives"] for batch in recorded(tmp_path, "val")]
    assert validations == [validations[0]] * 3
    assert len(calls) == 4 + 1 + 1
    assert len(Keep.trainer.callbacks[1].training) == 4


def test_negatives_do_not_depend_on_the_batch_size(train, tmp_path):
    def drawn(size):
        (tmp_path / str(size)).mkdir()
        train(
            f"run{size}",
            {
                "data.batch_size": size,
                "trainer.max_steps": 12 // size,
                **callbacks(Record={"folder": tmp_path / str(size)}),
            },
        )
        return [group for batch in recorded(tmp_path / str(size)) for group in batch["negatives"]]

    assert drawn(2) == drawn(6)


def test_accumulation_equals_a_larger_batch(train, tmp_path):
    light = {"model.network": "light"}
    train("large", light)
    train("parts", {**light, "data.batch_size": 2, "trainer.accumulate_grad_batches": 2})
    large, parts = ([loss for _, loss in curve(tmp_path / name)] for name in ("large", "parts"))
    assert parts == pytest.approx(large, abs=1e-4)


def test_gradient_checkpointing_changes_nothing_and_bf16_little(train, tmp_path):
    runs = {"plain": {}, "frugal": {"model.gradient_checkpointing": True}, "bf16": {"trainer.precision": "bf16-mixed"}}
    for name, change in runs.items():
        train(name, {**change, **callbacks(Keep={})})
        passes, network = [], Keep.trainer.lightning_module.network.train()
        network.backbone.encoder.layer[0].attention.register_forward_hook(lambda *_, passes=passes: passes.append(1))
        network([[1]], [[[2, 3]]]).sum().backward()
        assert len(passes) == (2 if name == "frugal" else 1)
    plain, frugal, bf16 = ([loss for _, loss in curve(tmp_path / name)] for name in runs)
    assert frugal == pytest.approx(plain, abs=1e-6)
    assert plain != bf16 == pytest.approx(plain, abs=0.05)


def test_dropout_is_a_setting(models):
    def is_random(**choice):
        network = ResidualEnergy(models["gpt2"], encoder=models["roberta"], **choice).network
        network.projection.weight.data.normal_()
        return not torch.equal(network([[1]], [[[2, 3]]]), network([[1]], [[[2, 3]]]))

    for network in ("bidirectional", "causal"):
        assert [is_random(network=network, dropout=rate) for rate in (0.0, 0.2, None)] == [False, True, True]


def test_the_schedule():
    assert [rate_factor(step, 2, 6, "linear") for step in range(6)] == pytest.approx([1 / 3, 2 / 3, 1, 0.75, 0.5, 0.25])
    assert [rate_factor(step, 0, 3, "cosine") for step in range(3)] == pytest.approx([1, 0.75, 0.25])
    assert [rate_factor(step, 1, None, "constant") for step in range(3)] == [0.5, 1, 1]


def test_the_optimiser_gets_the_rate_the_decay_and_the_clipping(train):
    train(
        "run",
        {
            "model.schedule": "linear",
            "model.weight_decay": 0.3,
            "trainer.gradient_clip_val": 1e-3,
            **callbacks(Keep={}),
        },
    )
    optimizer = Keep.trainer.optimizers[0]
    assert [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups] == [(5e-4, 0.3), (5e-4, 0)]
    momentum = torch.cat([state["exp_avg"].flatten() for state in optimizer.state.values()])
    assert 0 < momentum.norm() <= 1e-3


@pytest.mark.parametrize("is_streamed", [False, True])
def test_epochs_end_a_run_and_more_of_them_extend_it(cli, settings, tmp_path, is_streamed):
    given = {name: value for name, value in settings.items() if name != "trainer.max_steps"}
    given.update({"run_dir": "run", "data.streaming": is_streamed, "data.batch_size": 64, "model.schedule": "constant"})
    for count in (1, 2):
        cli("train", *tiny.flags(given), "--trainer.max_epochs", count)
        assert [epoch for step, epoch in dict(curve(tmp_path / "run", "epoch")).items()][-2:] == [count - 1, count]


def test_the_default_folder_is_named_by_what_defines_the_run():
    def folder(*args):
        return parse_settings(list(args), "train", "").run_dir

    assert folder() == folder("--config", "energy", "--config", "ddp", "--trainer.max_steps=9", "--wandb.name=x")
    assert len({folder(), folder("--seed=1"), folder("--model.lr=0.1"), folder("--config=smoke")}) == 4
    assert folder().parent.name == "runs"


def test_flags_win_over_files_and_a_new_length_replaces_the_recipes(tmp_path):
    def values(*args):
        parsed = parse_settings(list(args), "train", "").values
        return parsed["trainer.max_steps"], parsed["trainer.max_epochs"], parsed["data.batch_size"]

    (tmp_path / "mine.yaml").write_text("data:\n  batch_size: 5\ntrainer:\n  max_epochs: 3\n")
    assert values("--data.batch_size=3", "--config=smoke") == (4, None, 3)
    assert values("--config=smoke", "--config", str(tmp_path / "mine.yaml")) == (-1, 3, 5)
    assert values("--trainer.max_steps", "999", "--trainer.max_epochs", "7")[:2] == (999, 7)


def test_a_runs_own_config_is_the_same_command(cli, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "copy")
    said = cli("train", "--config", run / "config.yaml", "--run_dir", run)
    assert "is finished" in said.err
    assert "Changed" not in said.err


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"data.source": "missing.jsonl"}, ["missing.jsonl", "does not exist"]),
        ({"data.text_column": "body"}, ["'body'", "'text'", "--data.text_column"]),
        ({"data.prefix_tokens": 80}, ["gives no windows", "--data.prefix_tokens"]),
        ({"data.prefix_tokens": 80, "data.streaming": True}, ["gives no windows"]),
        ({"data.prefix_tokens": 200}, ["holds 96", "--data.prefix_tokens"]),
        ({"data.batch_size": 0}, ["data.batch_size"]),
        ({"data.validation_share": 2}, ["validation_share"]),
        ({"model.lm": "no-such/model"}, ["no-such/model"]),
        ({"model.encoder": "./nowhere"}, ["nowhere"]),
        ({"model.network": "heavy"}, ["model.network", "light"]),
        ({"model.lr": ".nan"}, ["model.lr"]),
        ({"lr": 0.1}, ["--model.lr"]),
        ({"negatives.top_p": 3}, ["top_p"]),
        ({"trainer.strategy": "ddp_spawn"}, ["trainer.strategy"]),
        ({"trainer.accelerator": "abacus"}, ["abacus"]),
        ({"trainer.max_steps": -1}, ["--trainer.max_steps"]),
        ({"trainer.val_check_interval": 0}, ["val_check_interval"]),
        ({"config": "enrgy"}, ["enrgy", "energy"]),
        ({"ckpt_path": "none.ckpt"}, ["none.ckpt"]),
    ],
)
def test_a_mistake_exits_2_and_leaves_no_folder(train, tmp_path, change, told):
    said = train("run", change, code=2)
    assert all(part in said.err for part in told), said.err
    assert not (tmp_path / "run").exists()


def test_an_encoder_given_as_the_lm_is_refused(train, models):
    assert "masked LM" in train("run", {"model.lm": models["bert"]}, code=2).err
    assert "no weights for" in train("run", {"model.lm": models["roberta"]}, code=2).err
