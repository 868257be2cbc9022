"""The loss, the networks, scoring and exports."""

import json
import math
import shutil
from dataclasses import asdict

import pytest
import tiny
import torch

import steerlet
from steerlet.guides.energy.nce import nce_loss, nce_metrics
from steerlet.lightning_modules.energy import ResidualEnergy
from steerlet.lm.probe_texts import FITTING_TEXT
from steerlet.models.settings import Sampling

NETWORKS = ["roberta", "bert", "causal", "light"]


def build(models, kind):
    """An energy whose scores are not all 0."""
    torch.manual_seed(0)
    choice = {"network": kind} if kind in ("causal", "light") else {"encoder": models[kind]}
    module = ResidualEnergy(models["gpt2"], context_tokens=5, **choice)
    module.set_task(prefix_tokens=8, continuation_tokens=6, negatives=asdict(Sampling(top_k=7)))
    module.network.projection.weight.data.normal_()
    return module.eval().guide()


def test_the_optimum_of_the_loss_is_the_log_ratio():
    real = torch.tensor([0] * 6 + [1] * 3 + [2] * 1)
    sampled = torch.tensor([0, 1, 2, 2]).expand(10, 4)
    s = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.SGD([s], lr=3)
    for _ in range(200):
        optimizer.zero_grad()
        nce_loss(s[torch.cat([real[:, None], sampled], dim=1)]).backward()
        optimizer.step()
    torch.testing.assert_close(s.detach(), torch.tensor([0.6 / 0.25, 0.3 / 0.25, 0.1 / 0.5]).log(), atol=1e-3, rtol=0)


def test_metrics_against_a_count_by_hand():
    metrics = {name: value.item() for name, value in nce_metrics(torch.tensor([[60.0, 50, -1], [-2, -2, 3]])).items()}
    del metrics["loss"]
    shares = {"accuracy": (1 / 2 + 2 / 4) / 2, "pair_accuracy": 2.5 / 4, "auroc": 4.5 / 8}
    assert metrics == pytest.approx({**shares, "energy_real": -29, "energy_sampled": -12.5})


@pytest.mark.parametrize("kind", NETWORKS)
def test_a_score_depends_on_its_own_text_up_to_eos_and_on_nothing_else(models, kind):
    energy = build(models, kind)
    a, b, c = energy.tokens.encode(["The mayor denied the bridge", " the old mill at dawn", " Police visited"])
    prefixes, groups = [a, []], [[b, c, [*c, 0], [*c, 0, *b]], [c, b, b, [0]]]
    with torch.no_grad():
        together = energy.network(prefixes, groups)
        alone = [
            [energy.network([p], [[ids]]).item() for ids in group] for p, group in zip(prefixes, groups, strict=True)
        ]
    torch.testing.assert_close(together, torch.tensor(alone), atol=1e-3, rtol=1e-4)
    assert together[0, 2].item() == pytest.approx(together[0, 3].item(), abs=1e-4)
    assert len({round(score, 3) for score in [*alone[0][:3], *alone[1][:2]]}) == 5


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_causal_energy_starts_from_features_of_unit_size(models, kind):
    network = ResidualEnergy(models[kind], "causal").network.eval()
    ids = network.tokens.after_bos(network.tokens.encode([FITTING_TEXT])[0])[:96]
    states = network.backbone(torch.tensor([ids])).last_hidden_state[0, 1:]
    torch.testing.assert_close(states.square().mean(0), torch.ones(32), atol=0.01, rtol=0)


def test_ids_are_mapped_where_tokens_are_shared_and_go_through_text_elsewhere(models):
    for kind, is_mapped in [("roberta", True), ("bert", False)]:
        given = build(models, kind).network.input
        prefix, continuation = given.source.encode(["The mayor", " denied the bridge"])
        ((read, pooled),) = given.layout(prefix, [continuation])
        own = given.target.tokenizer
        assert (given.table is not None) == is_mapped
        assert read + pooled == [
            own.cls_token_id,
            *given.target.encode(["The mayor denied the bridge"])[0],
            own.sep_token_id,
        ]


def test_a_long_continuation_is_scored_in_blocks_that_add(models):
    energy, prompt, ids = build(models, "roberta"), [5, 6, 7], list(range(100, 115))

    def s(prefix, block):
        return energy.weigh(energy.tokens, [prefix], [[block]]).item()

    parts = s(prompt, ids[:6]) + s(prompt + ids[:6], ids[6:12]) + s(prompt + ids[:12], ids[12:]) / 2
    assert s(prompt, ids) == pytest.approx(parts, abs=1e-3)


def test_a_text_is_scored_by_the_mean_of_its_windows_from_the_end(models):
    energy = build(models, "causal")
    text = " ".join(tiny.documents(3))
    ids = energy.tokens.encode([text])[0][:31]
    windows = [
        energy.weigh(energy.tokens, [ids[end - 14 : end - 6]], [[ids[end - 6 : end]]]).item() for end in (31, 17)
    ]
    (result,) = steerlet.score(energy, energy.tokens.decode(ids))
    assert result.score == pytest.approx(sum(windows) / 2, abs=1e-3)


@pytest.mark.parametrize("kind", NETWORKS)
def test_saved_equals_loaded(models, kind, tmp_path):
    energy, texts = build(models, kind), [*tiny.documents(3), "Police"]
    energy.save(tmp_path, {"data": "made up", "best_step": 0})
    loaded = steerlet.load(tmp_path, device="cpu")
    assert steerlet.score(loaded, texts) == steerlet.score(energy, texts)
    assert loaded.spec.negatives["top_k"] == 7
    assert loaded.tokens.fingerprint == energy.tokens.fingerprint


def test_an_energy_of_prefixes_starts_from_a_whole_ones_scores(models, trained, tmp_path):
    earlier, texts = steerlet.load(trained, device="cpu"), [[list(range(n, n + 6)) for n in (40, 90, 200)]]
    network = ResidualEnergy(models["gpt2"], encoder=str(trained), every_prefix=True).network.eval()
    expected = earlier.network([[5, 6]], texts)
    assert expected.abs().max() > 0.01
    torch.testing.assert_close(network([[5, 6]], texts), expected * 7 / 6)  # The closing mark is summed too.
    build(models, "causal").save(tmp_path, {"data": "made up", "best_step": 0})
    with pytest.raises(steerlet.UserError, match="Only a bidirectional"):
        ResidualEnergy(models["gpt2"], encoder=str(tmp_path))


def test_a_light_energy_refuses_an_lm_that_has_changed(models, tmp_path):
    lm = shutil.copytree(models["gpt2"], tmp_path / "lm")
    build({"gpt2": str(lm)}, "light").save(tmp_path / "export", {"data": "made up", "best_step": 0})
    shutil.copytree(models["other_gpt2"], lm, dirs_exist_ok=True)
    with pytest.raises(steerlet.UserError, match="another model"):
        steerlet.load(tmp_path / "export")


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("weights.safetensors", "junk", "weights.safetensors is missing or damaged"),
        ("steerlet.json", "{", "steerlet.json is missing or damaged"),
        ("steerlet.json", '{"format_version": 1, "kind": "energy"}', "damaged"),
        ("steerlet.json", '{"format_version": 99}', "newer steerlet"),
    ],
)
def test_a_damaged_export_is_refused(trained, tmp_path, name, content, told):
    export = shutil.copytree(trained / "export", tmp_path / "export")
    (export / name).write_text(content)
    with pytest.raises(steerlet.UserError, match=told):
        steerlet.load(export)


def test_a_models_own_code_does_not_run_unless_asked_for(models, tmp_path):
    folder = shutil.copytree(models["gpt2"], tmp_path / "lm")
    config = json.loads((folder / "config.json").read_text())
    config.update(model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(steerlet.UserError, match="custom code"):
        steerlet.load_lm(folder)
    assert not (tmp_path / "ran").exists()


def test_score_prints_a_line_for_each_row_in_order(cli, trained, tmp_path):
    texts = ["Police repaired the harbour.", "", "zq zq xx ~~ kk", "a"]
    source = tiny.write_jsonl(tmp_path / "texts.jsonl", texts)
    source.write_text(source.read_text() + "\n{broken\n")
    assert "line 6" in cli("score", trained, source, code=2).err
    assert "guide comes first" in cli("score", source, trained, code=2).err
    rows = cli("score", trained, source, "--json", "--data.on_bad_row", "skip").rows
    assert [row["score"] for row in rows] == pytest.approx([s.score for s in steerlet.score(trained, texts)] + [None])
    assert [row.get("reason") for row in rows] == [None, "the text is empty", None, None, "the row is broken"]
    assert math.isfinite(rows[3]["score"])
    assert len(cli("score", trained, source, "--data.on_bad_row", "skip").out.splitlines()) == 5
