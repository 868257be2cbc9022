"""The bridge's mathematics, sentence splitting, and the encoder."""

import json
import math

import pytest
import tiny
import torch
from jobs import assert_same_run, checkpoint, curve, slurm
from probes import callbacks
from torch.distributions import Normal, kl_divergence

import steerlet
from steerlet.data.documents import Document
from steerlet.data.outline import Splitter
from steerlet.guides.time_control.bridge import Dynamics, bridge_scores, contrast
from steerlet.guides.time_control.encoder import EncoderNetwork
from steerlet.guides.time_control.probes import Sentences, probe
from steerlet.guides.time_control.training_paths import TrainingPaths
from steerlet.keys import normals
from steerlet.lightning_modules.bridge_encoder import BridgeEncoder
from steerlet.lm.frozen import FrozenLM

SIGMA = torch.tensor([[2.0, 0.6], [0.6, 0.5]], dtype=torch.float64)


def recursion(first, last, steps, root):
    """The method's own step, one latent at a time."""
    path = [first]
    for left in range(steps, 0, -1):
        noise = torch.randn_like(first) @ root.T
        path.append(path[-1] + (last - path[-1]) / left + ((left - 1) / left) ** 0.5 * noise)
    return torch.stack(path, dim=-2)


def test_plans_have_the_bridges_ends_mean_and_covariance():
    dynamics, first, last = Dynamics(2), torch.tensor([1.0, -2]).double(), torch.tensor([6.0, 3]).double()
    dynamics.sigma = SIGMA
    noise = torch.from_numpy(normals(("test",), 4000 * 10)).view(4000, 5, 2)
    plans, t = torch.stack([dynamics.bridge(first, last, one) for one in noise]), torch.arange(6.0).double()
    torch.testing.assert_close(plans[:, [0, -1]], torch.stack([first, last]).expand(4000, 2, 2))
    torch.testing.assert_close(plans.mean(0), first + t[:, None] / 5 * (last - first), atol=0.08, rtol=0)
    exact = torch.kron(torch.minimum(t[:, None], t) - t[:, None] * t / 5, SIGMA)
    torch.testing.assert_close(plans.flatten(1).T.cov(), exact, atol=0.15, rtol=0)


def test_sigma_is_recovered_and_typical_documents_score_one():
    torch.manual_seed(0)
    ends = torch.randn(2, 1500, 2).double()
    documents = list(recursion(ends[0], 3 + 2 * ends[0] + 0.01 * ends[1], 3, torch.linalg.cholesky(SIGMA)))
    dynamics = Dynamics.of(documents)
    torch.testing.assert_close(dynamics.sigma, SIGMA, atol=0.12, rtol=0)
    assert sum(dynamics.jumps(path).mean() for path in documents) / 1500 == pytest.approx(1, abs=0.01)
    assert dynamics.length(0.3) == 4
    given = torch.tensor([1.0, -1]).double()
    torch.testing.assert_close(dynamics.ends(torch.ones(4).double(), given, None)[1], 3 + 2 * given, atol=0.1, rtol=0)
    torch.testing.assert_close(dynamics.ends(torch.ones(4).double(), None, 3 + 2 * given)[0], given, atol=0.1, rtol=0)


def test_an_empirical_plan_is_a_training_documents_path():
    documents = [torch.arange(count).double()[:, None] + 100 * (count == 9) for count in (5, 9, 64)]
    paths = TrainingPaths.of(documents)
    for document in documents:
        torch.testing.assert_close(paths.draw(len(document), 0.5), document)
    assert paths.draw(18, 0.99)[:, 0].tolist() == [100 + place // 2 for place in range(18)]


def test_scores_use_each_triplets_own_times_and_skip_its_own_document():
    torch.manual_seed(0)
    (a, b, c), t, total = torch.randn(3, 3, 2), torch.tensor([1.0, 2, 7]), torch.tensor([2.0, 9, 8])
    scores = bridge_scores(a, c, t, total, b)
    for row in range(3):
        law = torch.distributions.Normal(
            a[row] + t[row] / total[row] * (c[row] - a[row]), (t * (total - t) / total)[row] ** 0.5
        )
        torch.testing.assert_close(scores[row].log_softmax(0), law.log_prob(b).sum(1).log_softmax(0))
    loss, _ = contrast(scores, torch.arange(3), torch.tensor([5, 5, 6]))
    assert loss[0].item() == pytest.approx(-scores[0, [0, 2]].log_softmax(0)[0].item(), abs=1e-5)


def triplets(module):
    """Three, of different documents. The first opens its document, and the last ends its own."""
    middles = torch.tensor([[1], [4], [9]])
    ends = torch.tensor([[0, 1, 3], [1, 4, 5], [2, 9, 11]])
    places = torch.cat([ends, middles + torch.arange(-module.history, 0)], dim=1)
    features = 20 * torch.randn(3, places.shape[1], module.lm.width)  # So large that the latents lie well apart
    counts = torch.tensor([9, 9, 12])
    return {"features": features, "places": places, "counts": counts, "documents": torch.arange(3), "keys": [5, 6, 7]}


@pytest.mark.parametrize("objective", ["bridge", "motion", "implicit"])
def test_a_contrastive_loss_against_its_closed_form(models, objective):
    torch.manual_seed(0)
    module = BridgeEncoder(models["gpt2"], objective, latent_size=4, pin_ends=0.5).eval()
    batch = triplets(module)
    z = module.network(batch["features"])
    expected = []
    for row, (a, b, c) in enumerate(batch["places"][:, :3].tolist()):
        if objective == "bridge":
            mean = ((c - b) * z[row, 0] + (b - a) * z[row, 2]) / (c - a)
            scores = Normal(mean, ((b - a) * (c - b) / (c - a)) ** 0.5).log_prob(z[:, 1]).sum(1)
        elif objective == "motion":
            scores = Normal(z[row, 1], (c - b) ** 0.5).log_prob(z[:, 2]).sum(1)
        else:
            state = None
            for latent in z[row, 3:][-b:]:  # Only b sentences lie before sentence b.
                state = module.recurrence(latent, state)
            scores = z[:, 1] @ module.prediction(state)
        expected.append(-scores.log_softmax(0)[row])
    assert (torch.stack(expected) - math.log(3)).abs().max() > 0.05  # Equal scores would hide their sign.
    expected[0] += 0.5 * z[0, 0].square().mean()
    expected[2] += 0.5 * (z[2, 2].abs() - 1).square().mean()
    torch.testing.assert_close(module(batch)[:, 0], torch.stack(expected), atol=1e-4, rtol=0)


def test_the_vaes_loss_against_its_closed_form(models):
    torch.manual_seed(0)
    module = BridgeEncoder(models["gpt2"], "vae", latent_size=4).eval()
    batch = triplets(module)
    middles = batch["features"][:, 1]
    posterior = Normal(module.network(middles), module.log_variance(module.network.hidden(middles)).exp().sqrt())
    noise = torch.stack([torch.from_numpy(normals((key, "vae"), 4)) for key in batch["keys"]]).float()
    rebuilt = module.reconstruction(posterior.mean + posterior.stddev * noise)
    kl = kl_divergence(posterior, Normal(0.0, 1.0)).sum(1)
    assert kl.min() > 0.1
    torch.testing.assert_close(module(batch)[:, 0] - (rebuilt - middles).square().sum(1) / 2, kl, atol=0.01, rtol=0)


def test_the_encoder_recovers_bridges_behind_a_mixing_map():
    """Half of what is mixed in is noise, which an encoder has to learn to ignore."""
    torch.manual_seed(0)
    mixing = torch.randn(8, 16)

    def documents(count):
        paths = recursion(*5 * torch.randn(2, count, 2), 9, torch.eye(2))
        return paths, (torch.cat([paths, 8 * torch.randn(count, 10, 6)], dim=2) @ mixing / 40).tanh()

    def explained():
        paths, seen = (part.flatten(0, 1) for part in documents(200))
        found = torch.nn.functional.pad(network(seen).detach(), (0, 1), value=1)
        return 1 - (found @ torch.linalg.lstsq(found, paths).solution - paths).var() / paths.var()

    network = EncoderNetwork(16, 64, 2)
    network.standardised.fit(documents(100)[1].flatten(0, 1))
    optimiser, before, rows = torch.optim.Adam(network.parameters(), 1e-2), explained(), torch.arange(64)
    for _ in range(300):
        places = torch.rand(64, 10).topk(3).indices.sort().values
        z, (a, b, c) = network(documents(64)[1][rows[:, None], places]), places.float().T
        optimiser.zero_grad()
        contrast(bridge_scores(z[:, 0], z[:, 2], b - a, c - a, z[:, 1]), rows, rows)[0].mean().backward()
        optimiser.step()
    assert before < 0.5
    assert explained() > 0.85


def test_splitting_shortening_and_showing():
    rows = [{"name": " History ", "text": "Dr. Li came.\r\n\r\nIt  rained. All left."}, {"name": "x", "text": " "}]
    document = Document("", None, {"sections": [*rows, {"name": "End", "text": "Done."}]})
    outline = Splitter()(document)
    assert outline.sentences == ["Dr. Li came.", "It rained.", "All left.", "Done."]
    assert (
        outline.only(outline.kept(0.5)).shown("sentence") == "## history\n\nDr. Li came. It rained.\n\n## end\n\nDone."
    )
    for splitter in (Splitter(), Splitter("section")):
        assert splitter.parse(splitter(document).shown(splitter.unit), ["history", "end"]) == splitter(document)
    assert Splitter("section")(document).shown("section") == "history: Dr. Li came. It rained. All left.\nend: Done."
    assert Splitter()(Document("", None, {"sentences": ["One. Two.", "Three"]})).sentences == ["One. Two.", "Three"]


@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_a_probe_reaches_what_the_features_allow_and_no_more(kind):
    """Position plus unit noise puts neighbours in order with probability Φ(1/√2) = 0.76."""
    torch.manual_seed(0)

    def accuracy(slope):
        splits = [
            Sentences(torch.randn(3000, 2) + slope * torch.arange(3000)[:, None] % 6 - 2, [6] * 500) for _ in range(3)
        ]
        found = probe(kind, *(Sentences(split.features[:, :1], split.lengths) for split in splits), 1)
        assert len(found) == 2500
        return sum(right for _, (right, _) in found) / 2500

    assert accuracy(1) == pytest.approx(0.76, abs=0.03)
    assert accuracy(0) == pytest.approx(0.5, abs=0.03)


@pytest.fixture
def flags(models, sections):
    return tiny.time_control_settings(models, sections, "bridge_encoder")


def test_an_encoder_resumes_exactly_and_computes_no_feature_twice(cli, encoder, flags, tmp_path, monkeypatch):
    monkeypatch.setattr(FrozenLM, "pool", None)
    cli("train", *tiny.flags({**flags, "run_dir": "run", **callbacks(Signal={"step": 33})}), code=143)
    cli("train", *tiny.flags({**flags, "run_dir": "run"}))
    assert_same_run(encoder, tmp_path / "run")


def test_two_ranks_give_one_ranks_loss_and_gradients(cli, flags, tmp_path):
    given = {**flags, "model.dropout": 0, "model.pin_ends": 0.5, "trainer.max_steps": 3, "trainer.gradient_clip_val": 0}
    slurm({**given, "run_dir": "two", "data.batch_size": 16}, tmp_path, 2, 0)
    cli("train", *tiny.flags({**given, "run_dir": "one"}))
    one, two = tmp_path / "one", tmp_path / "two"
    for column in ("train/loss", "train/gradient_norm"):
        assert dict(curve(two, column)) == pytest.approx(dict(curve(one, column)), rel=1e-4)
    # Adam's first moment is a weighted sum of the steps' gradients.
    moments = [
        [state["exp_avg"] for state in checkpoint(run)["optimizer_states"][0]["state"].values()] for run in (one, two)
    ]
    torch.testing.assert_close(*moments, atol=1e-6, rtol=1e-3)


def test_coherence_finds_the_jump_and_tells_of_short_texts(cli, encoder, tmp_path):
    mayor, police = ["The mayor praised the bridge."] * 3, ["A farmer denied two schools."] * 3
    rows = [
        {"sentences": mayor + police},
        {"text": f"## start\n\n{' '.join(mayor)}\n\n## end\n\n{' '.join(police)}"},
        {"text": "One. Two."},
        {"text": ""},
    ]
    given, plain, short, empty = cli("score", encoder, tiny.write_rows(tmp_path / "rows.jsonl", rows), "--json").rows
    assert given["transitions"] == pytest.approx(plain["transitions"], rel=1e-3)
    assert given["score"] == pytest.approx(sum(given["transitions"]) / 5)
    assert max(given["transitions"]) == given["transitions"][2]
    assert short == {"score": None, "reason": "coherence needs 3 sentences, and the text has 2"}
    assert empty["score"] is None
    assert steerlet.score(encoder, [(mayor + police)[::-1]])[0].score == pytest.approx(given["score"], rel=1e-3)


def test_short_documents_are_counted_and_told(cli, flags, tmp_path):
    tiny.write_jsonl(tmp_path / "texts.jsonl", [*tiny.documents(30), "Too short.", "Also. Short."])
    said = cli("train", *tiny.flags({**flags, "data.source": "texts.jsonl", "trainer.max_steps": 1, "run_dir": "run"}))
    assert "2 documents too short for a triplet" in said.err
    tiny.write_jsonl(tmp_path / "short.jsonl", ["One.", "Two."])
    assert "gives no triplets" in cli("train", *tiny.flags({**flags, "data.source": "short.jsonl"}), code=2).err


@pytest.mark.parametrize("documents", [1, 3])
def test_validation_on_one_document_is_told_to_have_no_negatives(cli, flags, tmp_path, documents):
    texts = tiny.documents(12)
    tiny.write_jsonl(tmp_path / "texts/train.jsonl", texts[documents:])
    tiny.write_jsonl(tmp_path / "texts/validation.jsonl", texts[:documents])
    said = cli("train", *tiny.flags({**flags, "data.source": "texts", "trainer.max_steps": 1, "run_dir": "run"}))
    assert ("no negatives" in said.err) == ("validation: loss 0.000" in said.err) == (documents == 1)


def test_every_ablation_learns_and_joins_the_table(cli, encoder, flags, models, tmp_path):
    others = []
    for objective in ("motion", "implicit", "vae"):
        cli("train", *tiny.flags({**flags, "model.objective": objective, "run_dir": objective}))
        others += ["--compare", objective]
    for run in (encoder, tmp_path / "motion", tmp_path / "implicit", tmp_path / "vae"):
        losses = [loss for _, loss in curve(run)]
        assert 0 < sum(losses[-10:]) / 10 < losses[0] - 0.05, run  # A loss of the wrong sign falls too, below 0.
    pooled = ["--pooled", json.dumps([models["bert"]]), "--pooled_documents=40"]
    rows = cli("evaluate", "--damage=false", encoder, *others, *pooled, "--report=r.html", "--json").rows
    order = [row for row in rows if row["table"] == "Order"]
    assert [row["probe_documents"] for row in order] == [200] * 7 + [40] * 2
    assert all("k=10" not in row for row in order)
    assert order[0]["k=5"] > 0.9
    assert next(row for row in order if row["features"] == "Bag of words")["k=5"] == 1
    assert rows[len(order)]["real_preferred"] > 0.65
    assert "Latent trajectories" in (tmp_path / "r.html").read_text()
