"""Runs that earlier releases stored open whole, score and go on."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from flags import flags_of
from jobs import IN_TURN, checkpoint, curve, srun
from store_runs import HOME, PROMPT, RUNS, training, written

import steerlet
from steerlet.api import generator
from steerlet.data import corpus
from steerlet.lightning_modules.language_model import LanguageModel
from steerlet.migrations import migrate_labels
from steerlet.training.recipes import RECIPES

RETIRED = ("value", "voice")
ADAPTERS = ("distil", "value_adapter", "voice_adapter")
LINEAR = (*RETIRED, *ADAPTERS, "vector")
#: The losses of steps 5 to 7, when the release that stored each run went on with it. It trained by peft.
LOSSES_BY_PEFT = {
    "lora": [3.875441, 4.025453, 3.809105],
    "residual_lora": [3.994418, 4.039077, 3.981408],
    "sharded": [2.296384, 1.477003, 1.356103],
    "encoder_lora": [1.805932, 1.512753, 1.308252],
    "decoder_lora": [7.239822, 7.430034, 7.813346],
    "experts_energy": [2.290596, 0.683577, 3.064422],
    "experts_lm": [4.030206, 3.770281, 3.728723],
}
OF_FORMAT_2 = (*ADAPTERS, *LOSSES_BY_PEFT, "vector", "voice", "pupil", "policy")
WITHOUT_A_STORED_TEXT = ("streamed", "experts_lm")  # The release of the second could not load its own export.


@pytest.fixture(autouse=True)
def _among_the_stored_runs(tmp_path, monkeypatch):
    shutil.copytree(HOME, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_every_recipe_has_a_stored_run():
    assert {recipe for recipe, *_ in RUNS.values()} == set(RECIPES), "Add it to store_runs.py, and run that."


@pytest.mark.parametrize("name", [name for name in RUNS if name not in WITHOUT_A_STORED_TEXT])
def test_a_stored_run_writes_what_it_wrote(name):
    """The release of format 1 put a BOS before each prompt. A plan's decoder still does."""
    needs_bos = name not in (*OF_FORMAT_2, "bridge_decoder")
    then = json.loads((HOME / f"{name}.json").read_text())
    now = written(name, tiny.END * needs_bos + PROMPT)
    assert now["token_ids"] == then["token_ids"]
    assert now["scores"] == pytest.approx(then["scores"], rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("name", [name for name in RUNS if name not in RETIRED])
def test_a_stored_run_opens_and_goes_on(cli, name):
    assert "is finished" in cli(*training(name)).err
    assert "is finished" in cli("train", "--config", f"{name}/config.yaml").err
    best = Path(name, "checkpoints/best.ckpt").read_bytes()
    assert "Resuming from step 4" in cli(*training(name), "--trainer.max_steps=5").err
    assert curve(Path(name))[:-1] == curve(HOME / name)
    if name not in OF_FORMAT_2:
        assert json.loads(Path(name, "results.json").read_text())["best_step"] == 5
        assert Path(name, "checkpoints/superseded_best.ckpt").read_bytes() == best
    assert written(name)["token_ids"]


def assert_goes_on_as_by_peft(name):
    """The losses of steps 6 and 7 depend on Adam's moments."""
    losses = [loss for _, loss in curve(Path(name), "train/loss")[-3:]]
    assert losses == pytest.approx(LOSSES_BY_PEFT[name], abs=1e-4)


@pytest.mark.parametrize("name", LOSSES_BY_PEFT)
def test_a_lora_that_peft_trained_goes_on_as_it_would_have(cli, name):
    cli(*training(name), "--trainer.max_steps=7")
    assert_goes_on_as_by_peft(name)


def test_a_lora_that_peft_trained_goes_on_under_fsdp(tmp_path):
    """One was stored in shards, and the others whole. The last gains parameters from its checkpoint."""
    names = ("sharded", "decoder_lora", "experts_lm")
    on_two_ranks = ["--config=fsdp", "--data.batch_size=1", "--trainer.max_steps=7"]
    runs = [[*training(name), *on_two_ranks] for name in names]
    srun([json.dumps(runs)], tmp_path, 2, 0, script=IN_TURN)
    for name in names:
        assert_goes_on_as_by_peft(name)


def test_a_lora_on_experts_stays_whole_in_later_checkpoints_and_exports(cli):
    def factors_on_experts(weights):
        return sum(tensor.numel() for name, tensor in weights.items() if ".experts." in name or ".gate." in name)

    wanted = factors_on_experts(checkpoint(HOME / "experts_energy")["state_dict"])
    shutil.rmtree("experts_energy/export")
    cli(*training("experts_energy"), "--trainer.max_steps=5")
    assert factors_on_experts(checkpoint(Path("experts_energy"))["state_dict"]) == wanted
    assert factors_on_experts(steerlet.load("experts_energy").network.backbone.lora.state_dict(prefix=".")) == wanted
    assert "Resuming from step 5" in cli(*training("experts_energy"), "--trainer.max_steps=6").err


def test_a_language_model_with_a_lora_on_experts_is_exported_anew_as_one_that_loads(cli):
    tokens = torch.tensor([[0, 5, 9, 7]])
    trained = LanguageModel.load_from_checkpoint("experts_lm/checkpoints/best.ckpt", weights_only=True).eval()
    wanted = trained.network(input_ids=tokens).logits

    shutil.rmtree("experts_lm/export")
    cli(*training("experts_lm"))
    base = transformers.AutoModelForCausalLM.from_pretrained("mixtral")
    for model in (steerlet.load_lm("experts_lm").model, peft.PeftModel.from_pretrained(base, "experts_lm/export")):
        torch.testing.assert_close(model(input_ids=tokens).logits, wanted, atol=1e-4, rtol=0)
    with pytest.raises(steerlet.UserError, match="Give it with --lm"):  # A guide would leave the experts out.
        steerlet.load("experts_lm")


@pytest.mark.parametrize("name", RETIRED)
def test_an_unfinished_run_of_a_retired_trainer_gives_the_guide_that_it_holds(cli, name):
    wanted = steerlet.load(name).network.state_dict()
    assert "is finished" in cli("train", "--config", f"{name}/config.yaml").err
    shutil.rmtree(f"{name}/export")
    Path(name, "results.json").unlink()
    assert "cannot go on" in cli(*training(name), "--trainer.max_steps=5").err
    torch.testing.assert_close(steerlet.load(name).network.state_dict(), wanted)
    assert curve(Path(name)) == curve(HOME / name)

    # Before its first validation, it had no strength.
    shutil.rmtree(f"{name}/export")
    Path(name, "checkpoints/best.ckpt").unlink()
    stored = torch.load(path := f"{name}/checkpoints/last.ckpt", weights_only=True)
    stored["state_dict"]["network.gain"].zero_()
    torch.save(stored, path)
    cli(*training(name))
    found = steerlet.load(name).network.up.flatten()
    assert torch.cosine_similarity(found, wanted["up"].flatten(), 0) > 0.999


def test_a_stored_voice_scores_as_it_did():
    """The figures are those of the release that stored it."""
    assert [score.score for score in steerlet.score("voice", [PROMPT, "The mayor"])] == pytest.approx(
        [1.0966, 1.8459], abs=1e-4
    )


@pytest.mark.parametrize(
    "name", ["energy", "light", "sharded", "encoder_lora", "experts_energy", "attribute", "bridge_encoder"]
)
def test_a_stored_guide_gives_a_text_the_score_that_it_gave(cli, name):
    then = json.loads((HOME / f"{name}.json").read_text())
    lm = RUNS[name][1].get("model.lm", "lm")
    writer = generator(guides=f"{name}:odd" if name == "attribute" else name, lm=lm, device="cpu")
    (scorer,), tokens = writer.resampler.scorers, writer.lm.tokens
    found = scorer.scores(tokens, tokens.encode([PROMPT]), [[then["token_ids"]]])
    assert {scorer.name: float(found)} == pytest.approx(then["scores"], rel=1e-3, abs=1e-4)
    assert len(cli("score", name, "corpus.jsonl", "--json").rows) == 24


@pytest.mark.parametrize("name", ["language_model", "residual_lm", "bridge_decoder", *LINEAR])
def test_a_stored_export_loads_all_of_its_weights(name):
    loaded = steerlet.load(name).network if name in LINEAR else steerlet.load_lm(name).model
    for key, stored in safetensors.torch.load_file(f"{name}/export/weights.safetensors").items():
        assert loaded.state_dict()[key].equal(stored)


def test_a_stream_goes_on_from_its_share_or_else_begins_its_epoch_again(cli):
    for name, restarts in {"light": False, "streamed": True}.items():
        assert ("begins that epoch again" in cli(*training(name), "--trainer.max_steps=5").err) == restarts


def test_a_position_past_the_end_of_todays_examples_starts_the_next_epoch(cli):
    stored = torch.load(path := "language_model/checkpoints/last.ckpt", weights_only=True)
    stored["TextDataModule"]["offset"] = 10_000
    torch.save(stored, path)
    cli(*training("language_model"), "--trainer.max_steps=5")
    assert torch.load(path, weights_only=True)["TextDataModule"] == {"place": {"epoch": 1}, "offset": 2}


def test_a_large_corpus_is_held_to_the_fingerprint_that_was_stored(cli, monkeypatch):
    """The digest is what format 1 gave for this file as a large corpus."""
    monkeypatch.setattr(corpus, "_LARGE_BYTES", 0)
    stored = torch.load(path := "language_model/checkpoints/last.ckpt", weights_only=True)
    stored["steerlet"]["fingerprints"]["data"] = "3f4864362c83380b"
    torch.save(stored, path)
    for seed, code, told in ((1, 2, "the data changed"), (0, 0, "Resuming")):
        tiny.write_jsonl(Path("corpus.jsonl"), tiny.documents(1000, seed))
        assert told in cli(*training("language_model"), "--trainer.max_steps=5", code=code).err


@pytest.mark.parametrize("task", [None, {"labels": ["0", "1", "2"]}])
def test_a_head_that_knew_numbers_keeps_each_class_under_its_name(task):
    rows = torch.arange(3)
    stored = {"task": task, "state_dict": {"head.bias": rows}, "optimizer_states": [{"state": {0: {"exp_avg": rows}}}]}
    migrate_labels(stored, now := {"labels": ["bad", "fine", "good"], "numbered": ["good", "bad", "fine"]})
    assert stored["state_dict"]["head.bias"].tolist() == [1, 2, 0]
    assert stored["optimizer_states"][0]["state"][0]["exp_avg"].tolist() == [1, 2, 0]
    assert stored["task"] == now


def test_every_flag_of_the_first_release_is_still_there():
    helps = {
        name: flags for name, flags in json.loads((HOME / "released.json").read_text()).items() if "--help" in name
    }
    assert len(helps) > 10
    for name, flags in helps.items():
        assert set(flags) <= flags_of(name.removesuffix(" --help"))
