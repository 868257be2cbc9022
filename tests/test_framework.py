"""The training folders under a plain Trainer, `steerlet.train`, and a user's own classes."""

import copy
import csv
import json
import math
import shutil
import sys
from pathlib import Path

import datasets
import pytest
import tiny
import torch
import transformers
from jobs import assert_same_run, checkpoint, curve, slurm, srun
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from probes import Signal, callbacks
from torch.utils.data import DataLoader, WeightedRandomSampler

import steerlet
from steerlet.callbacks.checkpoints import Checkpoints
from steerlet.callbacks.clock import Clock
from steerlet.callbacks.curves import Curves
from steerlet.callbacks.metrics_csv import MetricsCsv
from steerlet.callbacks.negatives import Negatives
from steerlet.callbacks.sampler import Sampler
from steerlet.callbacks.samples import SampleTable
from steerlet.callbacks.trajectories import Trajectories
from steerlet.callbacks.wandb_logger import Wandb
from steerlet.datamodules.windows import WindowDataModule
from steerlet.errors import Stopped
from steerlet.guide_base import saved
from steerlet.training.recipes import RECIPES

EXAMPLE = Path(__file__).parent.parent / "examples/word_bias.py"
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
WINDOWS = {"prefix_tokens": 8, "continuation_tokens": 4}


@pytest.fixture
def parts(models, corpus, encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def build(recipe, model=None, data=None):
        own = {"energy": {"encoder": models["roberta"]}, "bridge_decoder": {"encoder": encoder, "lora_rank": 2}}
        given = {"source": None if recipe == "attribute" else corpus / "b.jsonl", "batch_size": 16}
        given.update(
            {"energy": WINDOWS, "value": {}, "distil": {"validation_examples": 4}}.get(recipe, {"max_tokens": 16})
        )
        if recipe == "vector":
            given.update(source=tiny.write_labelled(tmp_path / "labelled.jsonl"), max_tokens=4, validation_examples=4)
        if recipe == "voice":
            given.update(source=corpus / "c.jsonl", max_tokens=48, validation_examples=4)
        if recipe == "policy":
            flags = tiny.policy_settings(models, tmp_path)
            own["policy"] = {"lm": flags["model.lm"], "policy": str(flags["model.policy"])}
            given = {"source": flags["data.source"], "batch_size": 16, "folder": tmp_path}
        own.update(value={"reward": "values:e_count"}, distil={"guides": ["words.txt"]})
        Path("words.txt").write_text("the")
        own["distil"]["teacher"] = {"method": "weighted"}
        torch.manual_seed(0)
        module = RECIPES[recipe].model(**{"lm": models["gpt2"], "lr": 0.01, **own.get(recipe, {}), **(model or {})})
        return module, RECIPES[recipe].data(**{**given, **(data or {})})

    return build


def logged(logger, name):
    with Path(logger.log_dir, "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_module_fits_one_epoch_under_a_plain_trainer_and_loads_from_its_checkpoint_alone(parts, recipe, tmp_path):
    (module, data), saver, logger = parts(recipe), ModelCheckpoint(monitor="val/loss"), CSVLogger("logs")
    short = [Sampler(tokens=4)] * (recipe == "voice")
    trainer = Trainer(max_epochs=1, callbacks=[saver, *short], logger=logger, **QUIET)
    trainer.fit(module, datamodule=data)
    steps = math.ceil(data.epoch_examples / 16)
    assert trainer.global_step == len(logged(logger, "train/loss")) == module.total_steps == steps > 1
    assert logged(logger, "train/lr")[-1] < max(logged(logger, "train/lr"))

    again = type(module).load_from_checkpoint(saver.best_model_path, weights_only=True)
    torch.testing.assert_close(again.state_dict(), module.state_dict(), rtol=0, atol=0)
    for name, one in {"fitted": module, "loaded": again}.items():
        one.export(tmp_path / name)
    for file in (tmp_path / "fitted").rglob("*.safetensors"):
        assert file.read_bytes() == (tmp_path / "loaded" / file.relative_to(tmp_path / "fitted")).read_bytes()
    (found,) = Trainer(logger=False, callbacks=short, **QUIET).validate(
        again, datamodule=parts(recipe)[1], verbose=False
    )
    assert found["val/loss"] == pytest.approx(logged(logger, "val/loss")[-1])


TWO_RANKS = """import sys, torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from steerlet.datamodules.windows import WindowDataModule
from steerlet.lightning_modules.energy import ResidualEnergy
module, saver = ResidualEnergy(sys.argv[1], encoder=sys.argv[2], lr=0.01), ModelCheckpoint("saved", monitor="val/loss")
data = WindowDataModule(8, 4, source=sys.argv[3], batch_size=8)
trainer = Trainer(max_epochs=1, accelerator="cpu", devices=2, strategy="ddp", callbacks=[saver])
trainer.fit(module, datamodule=data)
torch.testing.assert_close(ResidualEnergy.load_from_checkpoint(saver.best_model_path).state_dict(), module.state_dict())
assert trainer.global_step == -(-data.epoch_examples // 16) and module.network.projection.weight.any()
print("rank", trainer.global_rank, "of", trainer.world_size)
"""


def test_the_energy_does_so_on_two_ranks(models, corpus, tmp_path):
    (tmp_path / "own.py").write_text(TWO_RANKS)
    said = srun([models["gpt2"], models["roberta"], str(corpus / "b.jsonl")], tmp_path, 2, 0, script="own.py")
    assert [f"rank {rank} of 2" in one for rank, one in enumerate(said)] == [True, True]


@pytest.mark.parametrize("data", [{}, {"streaming": True, "validation_share": 0.2}, {"num_workers": 1}])
def test_epochs_are_lightnings_own_and_resume_and_stop_early(parts, data):
    def fit(epochs, lr, resumed=None):
        module, own = parts("language_model", {"lr": lr, "schedule": "constant", "warmup_steps": 0}, data)
        seen, step = [], module.training_step
        module.training_step = lambda batch, *_: seen.append(batch["tokens"].tolist()) or step(batch, 0)
        saver, stopper = ModelCheckpoint(f"saved{epochs}"), EarlyStopping("val/loss", patience=1)
        trainer = Trainer(max_epochs=epochs, callbacks=[saver, stopper], logger=False, **QUIET)
        trainer.fit(module, datamodule=own, ckpt_path=resumed)
        return trainer.current_epoch, seen, saver.best_model_path

    (_, both, _), (_, first, saved) = fit(2, 1e-3), fit(1, 1e-3)
    assert both == first + fit(2, 1e-3, saved)[1] != first * 2
    assert fit(9, 0.0)[0] == 2


def test_our_callbacks_give_exact_resume_under_a_plain_trainer(parts, tmp_path):
    def fit(folder, *more):
        (module, data), clock = parts("energy", {"dropout": 0.1}), Clock(max_steps=5, val_check_interval=2)
        table, own = MetricsCsv(f"{folder}/metrics.csv"), Checkpoints(folder, clock)
        given = [clock, Negatives(count=3), Curves(clock, table), own, *more]
        loggers = [table, Wandb(folder, mode="offline")]
        trainer = Trainer(callbacks=given, logger=loggers, enable_checkpointing=False, **QUIET)
        trainer.fit(module, datamodule=data, ckpt_path=own.folder.last if own.folder.last.exists() else None)

    fit("unbroken")
    with pytest.raises(Stopped):
        fit("broken", Signal(step=2))
    fit("broken")
    one, other = (checkpoint(tmp_path / name) for name in ("unbroken", "broken"))
    assert other["global_step"] == 5
    torch.testing.assert_close(one["state_dict"], other["state_dict"], rtol=0, atol=0)
    assert curve(tmp_path / "unbroken") == curve(tmp_path / "broken")
    assert len(list(tmp_path.glob("broken/wandb/offline-run-*"))) == 2
    assert steerlet.generate("A", energy="broken", candidates=2)


@pytest.mark.parametrize(("recipe", "callback"), [("energy", SampleTable(1, 2)), ("bridge_encoder", Trajectories(2))])
def test_tables_and_plots_go_to_a_plain_loggers_folder(parts, recipe, callback):
    (module, data), logger = parts(recipe), CSVLogger("logs")
    Trainer(max_epochs=1, callbacks=[callback], logger=logger, **QUIET).fit(module, datamodule=data)
    (file,) = Path(logger.log_dir).glob("*-*.*")
    assert file.read_bytes().startswith(b"\x89PNG") or "resampled" in json.loads(file.read_text())[0]


def test_a_module_refuses_data_of_another_task(parts):
    module, data = parts("energy")
    module.connect(data)
    with pytest.raises(steerlet.UserError, match="built for prefix_tokens 8, and now meets 5"):
        module.connect(parts("energy", data={"prefix_tokens": 5})[1])


@pytest.mark.parametrize("recipe", ["language_model", "residual_lm"])
def test_an_lms_loss_is_the_mean_over_all_of_a_steps_tokens(cli, models, corpus, tmp_path, recipe):
    lm = tiny.causal_model("llama", 401)  # It has no dropout.
    folder = tiny.save(tmp_path / "lm", lm, transformers.AutoTokenizer.from_pretrained(models["gpt2"]))
    given = {"config": recipe, "model.lm": folder, "data.source": corpus, "data.max_tokens": 40}
    given.update({"trainer.max_steps": 3, "trainer.accelerator": "cpu"})
    cli("train", *tiny.flags({**given, "run_dir": "whole", "data.batch_size": 4}))
    slurm({**given, "run_dir": "split", "data.batch_size": 1, "trainer.accumulate_grad_batches": 2}, tmp_path, 2, 0)
    for column in ("train/loss", "train/gradient_norm"):
        whole, split = (dict(curve(tmp_path / name, column)) for name in ("whole", "split"))
        assert split == pytest.approx(whole, rel=1e-4)


SHORT = {"trainer": {"max_steps": 3, "accelerator": "cpu"}}


def test_train_from_python_is_the_command(cli, settings, tmp_path):
    cli("train", *tiny.flags({**settings, "run_dir": "command"}))
    run = steerlet.train(**settings, run_dir=tmp_path / "python")
    assert_same_run(tmp_path / "command", run.folder)
    assert run.results["step"] == 6
    assert steerlet.generate("A", energy=run, candidates=2) == steerlet.generate("A", guides=[run], candidates=2)
    with pytest.raises(steerlet.UserError, match="max_stepz"):
        steerlet.train(trainer={"max_stepz": 1})


@pytest.mark.parametrize("recipe", ["energy", "attribute", "language_model", "residual_lm", "bridge_decoder"])
def test_live_models_and_data_train_as_their_files_do_and_are_left_alone(models, tmp_path, monkeypatch, recipe):
    monkeypatch.chdir(tmp_path)
    rows = [{"text": text, "label": "ab"[number % 2]} for number, text in enumerate(tiny.documents(30))]
    lm, tokenizer = (
        x.from_pretrained(models["gpt2"]) for x in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    before, size = copy.deepcopy(lm.state_dict()), len(tokenizer)
    table = datasets.Dataset.from_list(rows).class_encode_column("label")
    source = {"energy": [row["text"] for row in rows], "attribute": table, "residual_lm": {"train": table}}
    given = {**SHORT, "data": WINDOWS if recipe == "energy" else {"max_tokens": 16}}
    named = {"bridge_decoder": {"conditioning": "progress"}, "energy": {"encoder": models["roberta"]}}
    live = (
        {"encoder": transformers.AutoModel.from_pretrained(models["roberta"])}
        if recipe == "energy"
        else named.get(recipe)
    )
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    files = steerlet.train(recipe, lm=models["gpt2"], source=file, model=named.get(recipe, {}), **given)
    call = {"lm": lm, "tokenizer": tokenizer, "source": source.get(recipe, rows), "model": live or {}, **given}
    run = steerlet.train(recipe, **call)
    assert run.folder != files.folder
    assert steerlet.train(recipe, **call) == run
    torch.testing.assert_close(checkpoint(run.folder)["state_dict"], checkpoint(files.folder)["state_dict"])
    torch.testing.assert_close(lm.state_dict(), before, rtol=0, atol=0)
    assert len(tokenizer) == size
    assert all(parameter.requires_grad and parameter.grad is None for parameter in lm.parameters())
    with pytest.raises(steerlet.UserError, match="the data changed"):
        steerlet.train(recipe, **{**call, "source": rows[1:]}, run_dir=run.folder)


def test_a_guide_of_a_model_that_has_no_name_takes_that_model_again(models, tmp_path):
    lm = steerlet.load_lm(
        tiny.causal_model("gpt2", 401, seed=7), tokenizer=steerlet.load_lm(models["gpt2"]).tokens.tokenizer
    )
    given = {"model": {"network": "light"}, "data": WINDOWS, "run_dir": tmp_path, **SHORT}
    run = steerlet.train(lm=lm, source=tiny.documents(30), **given)
    assert steerlet.generate("A", lm=lm, energy=run, candidates=2)[0].scores["energy"]
    few = {"prefixes": 1, "candidates": 2, "position_prefixes": 0}
    assert steerlet.evaluate(run, damage=False, lm=lm, source=tiny.documents(30), **few)[0]["perplexity"] > 1


class Halved(RECIPES["language_model"].model):
    def __init__(self, share: float = 0.5, **kwargs):
        super().__init__(**kwargs)
        self.share = share

    def training_step(self, batch, batch_idx):
        return {"loss": self.share * super().training_step(batch, batch_idx)["loss"]}


class Numbers(LightningDataModule):
    """As a user writes one, with nothing of ours."""

    def __init__(self, count: int = 10, is_weighted: bool = False):
        super().__init__()
        self.count, self.is_weighted = count, is_weighted

    def setup(self, stage):
        self.rows = [{"tokens": torch.arange(row, row + 6), "lengths": 6} for row in range(self.count)]

    def train_dataloader(self):
        how = {"sampler": WeightedRandomSampler([1] * 3, 3)} if self.is_weighted else {"shuffle": True}
        return DataLoader(self.rows, batch_size=2, **how)

    def val_dataloader(self):
        return DataLoader(self.rows[:3], batch_size=2)


def test_a_subclass_takes_its_recipe_and_its_own_flags_and_is_kept_in_the_run(cli, models, corpus, tmp_path):
    given = tiny.flags(
        {"model.lm": models["gpt2"], "data.source": corpus, "data.max_tokens": 8, "trainer.accelerator": "cpu"}
    )
    cli("train", "--config=language_model", "--config=smoke", *given, "--run_dir=stock")
    cli("train", "--model", "test_framework:Halved", "--model.share=0.25", "--config=smoke", *given, "--run_dir=own")
    assert curve(tmp_path / "own")[0][1] == pytest.approx(curve(tmp_path / "stock")[0][1] / 4)
    assert "Resuming from step 4" in cli("train", "--config=own/config.yaml", "--trainer.max_steps=5").err
    assert (
        "model.class" in cli("train", "--config=language_model", "--config=smoke", *given, "--run_dir=own", code=2).err
    )
    assert Halved.load_from_checkpoint("own/checkpoints/last.ckpt").share == 0.25
    for flag, told in [("--model=math:pi", "subclass of"), ("--data=gone.py:Data", "cannot be imported")]:
        assert told in cli("train", flag, code=2).err


def test_a_plain_datamodule_gets_ddp_and_exact_resume(cli, models, tmp_path):
    given = {"config": "language_model", "data": "test_framework.Numbers", "data.count": 7, "model.lm": models["gpt2"]}
    given.update({"trainer.max_steps": 5, "trainer.accelerator": "cpu"})
    slurm({**given, "run_dir": "unbroken"}, tmp_path, 2, 0)
    slurm({**given, "run_dir": "broken", **callbacks(Signal={"step": 1})}, tmp_path, 2, 143)
    slurm({**given, "run_dir": "broken"}, tmp_path, 2, 0)
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")
    assert curve(tmp_path / "broken", "val/rows") == [(5, 3)]
    assert "no sampler" in cli("train", *tiny.flags({**given, "data.is_weighted": True}), code=2).err
    run = steerlet.train(model=Halved(lm=models["gpt2"]), data=Numbers(), **SHORT)
    assert (run.folder.name.partition("-")[0], run.results["data"]) == ("halved", "Numbers")


def test_the_example_guide_trains_on_two_ranks_resumes_passes_the_check_and_joins_an_energy(
    cli, models, corpus, trained, tmp_path, monkeypatch
):
    for known in (saved._KINDS, sys.modules):  # Another test may have imported it.
        monkeypatch.delitem(known, "word_bias", raising=False)
    shutil.copy(EXAMPLE, tmp_path)
    given = {"model": "word_bias.py:WordBiasModule", "model.lm": models["gpt2"], "data.source": corpus}
    given.update({"model.lr": 0.2, "trainer.max_steps": 12, "trainer.accelerator": "cpu", "wandb.mode": "offline"})
    slurm({**given, "run_dir": "unbroken"}, tmp_path, 2, 0)
    slurm({**given, "run_dir": "broken", **callbacks(Signal={"step": 4, "rank": 1})}, tmp_path, 2, 143)
    hint = 'Try it: steerlet generate --guide broken --prompt "Some text" --trust_remote_code'
    assert hint in slurm({**given, "run_dir": "broken"}, tmp_path, 2, 0)
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")
    found = json.loads((tmp_path / "broken/results.json").read_text())["test"]
    assert found["loss"] < found["plain_loss"] - 0.5
    assert list(tmp_path.glob("broken/wandb/offline-run-*"))

    args = ["generate", "--energy", trained, "--prompt=The", "--candidates=3", "--json"]
    assert "--trust_remote_code" in cli(*args, "--guide=broken", code=2).err
    assert "word_bias" not in sys.modules
    (guided,), (plain,) = cli(*args, "--guide=broken", "--trust_remote_code").rows, cli(*args).rows
    assert guided["token_ids"] != plain["token_ids"]
    assert "energy" in guided["scores"]
    assert cli(*args, "--guide=broken:0").rows == [plain]
    steerlet.check_guide("broken")
    assert "another model" in cli(*args, "--guide=broken", "--lm", models["llama"], code=2).err


def test_the_cache_tells_a_users_cut_from_ours_and_from_itself_with_other_settings(models, corpus):
    class Thinned(WindowDataModule):
        keep = 1

        def cut(self, documents, tally):
            yield from list(super().cut(documents, tally))[:: self.keep]

    def windows(kind, **attributes):
        data = kind(**WINDOWS, source=corpus, validation_share=0.01, test_share=0)
        vars(data).update(attributes)
        data.prepare(steerlet.load_lm(models["gpt2"], device="cpu").tokens)
        return data.epoch_examples + len(data.held_out["validation"])

    halved, whole = windows(Thinned, keep=2), windows(WindowDataModule)
    assert (halved, windows(Thinned, keep=5)) == (math.ceil(whole / 2), math.ceil(whole / 5))


def test_a_guide_of_a_model_with_no_name_asks_for_that_model(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["gpt2"])
    live = {"lm": tiny.causal_model("gpt2", len(tokenizer), seed=5), "tokenizer": tokenizer}
    run = steerlet.train("attribute", **live, data={"max_tokens": 16}, **SHORT)
    with pytest.raises(steerlet.UserError, match=r"lm=steerlet\.load_lm"):
        steerlet.score(run, "Fine.")
    assert steerlet.score(run, "Fine.", lm=steerlet.load_lm(live["lm"], tokenizer=tokenizer))[0].score
