"""Estimates of log Z, the bound and SMC against exact enumeration, and the energy's evaluation and baselines."""

import itertools
import json
import math
from collections import Counter
from pathlib import Path

import pytest
import tiny
import torch
from exact import PROMPT, Lookup, distance, enumerate_lm, tilted
from jobs import Job, assert_same_run, curve
from probes import callbacks
from torch.nn.functional import cross_entropy

import steerlet
from steerlet.guides.energy import pools as pools_module
from steerlet.guides.energy.analyses import repeated
from steerlet.guides.energy.following import Follower
from steerlet.guides.energy.partition import bound_gain, leave_one_out, log_mean_exp, too_few, upper_estimate
from steerlet.guides.energy.pools import Pools, Window


@pytest.fixture(scope="module")
def letters(models):
    return steerlet.load_lm(models["letters"], device="cpu")


def mild(ids):
    return 0.9 * ids.count(3) - 0.6 * ids.count(1) - 0.7 * ids.count(0) + 0.8 * (ids[:1] == ids[-1:])


def draws(law, *shape):
    torch.manual_seed(0)
    return torch.tensor(list(law.values())).multinomial(math.prod(shape), replacement=True).view(shape)


def test_log_z_and_per_token_probabilities_against_exact_values(letters):
    joint, log_z = tilted(base := enumerate_lm(letters, 3), mild)
    pools, window = Pools(letters, Lookup(letters, 3, mild), 0), Window(0, 0, PROMPT, [3, 1, 2])
    sampled = pools.pool(window, 4000)[1][1:]
    assert [float(log_mean_exp(sampled)), float(upper_estimate(sampled))] == pytest.approx([log_z] * 2, abs=0.06)

    def conditionals(law):
        return (
            torch.tensor([sum(p for ids, p in law.items() if ids[:t] == (3, 1, 2)[:t]) for t in range(4)]).log().diff()
        )

    exact = conditionals(joint) - conditionals(base)
    assert exact.abs().max() > 0.4
    torch.testing.assert_close(pools.token_gains(window, 4000).float(), exact, atol=0.08, rtol=0)


def test_leave_one_out_survives_a_weight_that_dominates():
    scores = torch.tensor([0.5, 900.0, -1.0, 2.0], dtype=torch.float64)
    plain = torch.stack([log_mean_exp(scores[torch.arange(4) != i]) for i in range(4)])
    torch.testing.assert_close(leave_one_out(scores), plain)


def test_the_bound_holds_for_every_text_and_stays_under_log_n(letters):
    """Pools of three can be enumerated, and so can the sampler's true law."""
    base = enumerate_lm(letters, 2)
    p, s = torch.tensor(list(base.values())).double(), torch.tensor([mild(ids) / 2 for ids in base]).double()
    others = torch.tensor(list(itertools.product(range(len(p)), repeat=2)))
    chance = p[others].prod(1)
    gains = torch.stack([bound_gain(own.expand(len(others)), s[others]) for own in s])
    law = torch.zeros_like(p)
    for pool in torch.tensor(list(itertools.product(range(len(p)), repeat=3))):
        law.index_add_(0, pool, p[pool].prod() * s[pool].softmax(0))
    slack = (law / p).log() - gains @ chance
    assert 0 <= slack.min() <= slack.max() < 0.1 < (law / p).log().abs().max()
    assert bound_gain(torch.tensor(99.0), s[:2]) == pytest.approx(math.log(3))


def test_at_small_n_both_estimates_flatter_the_model_and_the_warning_fires(letters):
    """The energy wants what the LM seldom writes, as a trained one does."""
    base = enumerate_lm(letters, 5)
    rare = sorted(base.values())[len(base) // 10]
    for scale, n, is_too_few in [(12.0, 8, True), (0.5, 256, False)]:
        joint, log_z = tilted(base, lambda ids, scale=scale: scale * (base[ids] <= rare))
        s = scale * torch.tensor([p <= rare for p in base.values()])
        real, sampled = s[draws(joint, 3000, 1)], s[draws(base, 3000, n)]
        errors = [float(estimate(sampled).mean()) - log_z for estimate in (log_mean_exp, upper_estimate)]
        assert too_few(torch.cat([real, sampled], dim=1)) == is_too_few
        assert errors[0] < errors[1] < -1 if is_too_few else max(map(abs, errors)) < 0.01, errors
        assert bound_gain(real[:, 0], sampled[:, 1:]).mean() < real.mean() - log_z + 0.01


def test_smc_approaches_the_joint_distribution(letters):
    joint, _ = tilted(base := enumerate_lm(letters, 3), lambda ids: 1.5 * mild(ids))
    energy = Lookup(letters, 3, lambda ids: 1.5 * mild(ids))
    options = {"resample": "smc", "block_tokens": 1, "top_k": 0, "batch_size": 8192}
    samples = steerlet.generate("a b", lm=letters, energy=energy, samples=1200, candidates=48, **options)
    assert distance(samples, joint) < 0.07
    assert distance(samples, base) > 0.4


def test_blocks_have_the_enumerated_law_and_their_bound_holds(letters):
    def step(past):
        """The law of one token, chosen from a pool of two."""
        law = Counter()
        for (a, p), (b, q) in itertools.product(enumerate_lm(letters, 1, PROMPT + list(past)).items(), repeat=2):
            share = 1 / (1 + math.exp(mild(past + b) - mild(past + a)))
            law.update({past + a: p * q * share})
            law.update({past + b: p * q * (1 - share)})
        return law

    exact = Counter()
    for first, p in step(()).items():
        exact.update({first: p} if first == (0,) else {ids: p * q for ids, q in step(first).items()})
    energy, options = (
        Lookup(letters, 2, mild),
        {"resample": "blocks", "block_tokens": 1, "top_k": 0, "batch_size": 8192},
    )
    assert (
        distance(steerlet.generate("a b", lm=letters, energy=energy, samples=4000, candidates=2, **options), exact)
        < 0.035
    )
    bound = (
        sum(Pools(letters, energy, seed).block_gain(Window(0, 0, PROMPT, [3, 3]), 2, 1) for seed in range(100)) / 100
    )
    assert 0 < bound < math.log(exact[3, 3] / enumerate_lm(letters, 2)[3, 3]) + 0.03


@pytest.mark.parametrize(
    ("network", "every_prefix"), [("causal", True), ("light", True), ("bidirectional", True), ("causal", False)]
)
def test_following_a_text_as_it_grows_equals_scoring_it_whole(train, tmp_path, network, every_prefix):
    given = {"model.network": network, "model.every_prefix": every_prefix, "trainer.max_steps": 12, "model.lr": 5e-3}
    train("run", given)
    assert curve(tmp_path / "run", "val/loss")[-1][1] < 2 * math.log(2)
    energy, prompt = steerlet.load("run", device="cpu"), list(range(20, 31))
    texts = torch.randint(1, 200, (4, 20), generator=torch.Generator().manual_seed(0)).tolist()
    texts[1][5] = 0
    follower = Follower(energy, prompt, 4)
    for length in (4, 8, 12, 13, 20):  # Windows hold 6 tokens.
        shown = [energy.tokens.through_eos(ids[:length]) for ids in texts]
        torch.testing.assert_close(
            follower.read(shown), energy.weigh(energy.tokens, [prompt], [shown])[0], atol=1e-3, rtol=0
        )
        rows = [1, 0, 0, 3]
        follower.select(torch.tensor(rows))
        texts = [texts[row][:length] + own[length:] for row, own in zip(rows, texts, strict=True)]
    if every_prefix and network != "bidirectional":
        running = energy.network.running([prompt[-8:]], [[ids[:6] for ids in texts]])[0, :, 2].double()
        torch.testing.assert_close(
            running, energy.weigh(energy.tokens, [prompt], [[ids[:3] for ids in texts]])[0], atol=1e-3, rtol=0
        )
    (sample,) = steerlet.generate("The", energy=energy, resample="smc", candidates=4, max_new_tokens=30, block_tokens=4)
    written = sample.token_ids + [0] * sample.ended
    whole = energy.weigh(energy.tokens, energy.tokens.encode(["The"]), [[written]])
    assert sample.scores["energy"] == pytest.approx(whole.item(), abs=1e-3)


def test_prompts_and_responses_of_any_length(cli, train, tmp_path):
    rows = [
        {"prompt": text[:25], "response": "Police" + " again" * (n % 3)} for n, text in enumerate(tiny.documents(60))
    ]
    given = {
        "data.source": tiny.write_rows(tmp_path / "pairs.jsonl", rows),
        "data.continuation_tokens": 16,
        "trainer.max_steps": 20,
    }
    train("run", {**given, **callbacks(Record={"folder": tmp_path})})
    tokens, batch = steerlet.load("run").tokens, json.loads((tmp_path / "train-0.jsonl").read_text().splitlines()[0])
    assert all(tokens.decode(prefix).endswith("\n") for prefix in batch["prefixes"])
    assert all(real[-1] == tokens.eos and tokens.decode(real).startswith("Police") for real in batch["real"])
    tiny.write_rows(tmp_path / "two.jsonl", [rows[0], {**rows[0], "response": "q#x zz ~"}])
    real, noise = (row["score"] for row in cli("score", "run", "two.jsonl", "--json").rows)
    assert real > noise
    (row,) = cli("generate", "--energy=run", "--prompt=A", "--json").rows
    ids = row["token_ids"] + [0] * row["ended"]
    assert row["scores"]["energy"] == pytest.approx(
        steerlet.load("run").weigh(tokens, tokens.encode(["A\n"]), [[ids]]).item(), abs=1e-4
    )


@pytest.fixture
def lm_flags(models, corpus):
    given = {"model.lm": models["gpt2"], "data.source": corpus, "data.max_tokens": 24, "trainer.accelerator": "cpu"}
    return {**given, "model.lr": 5e-3, "trainer.max_steps": 25, "trainer.val_check_interval": 25}


def test_a_residual_lm_starts_as_the_lm_resumes_exactly_and_generates_the_sum(cli, lm_flags, models, tmp_path):
    given = {**lm_flags, "config": "residual_lm"}
    cli("train", *tiny.flags({**given, "run_dir": "unbroken"}))
    cli("train", *tiny.flags({**given, "run_dir": "run", **callbacks(Signal={"step": 9})}), code=143)
    cli("train", *tiny.flags({**given, "run_dir": "run"}))
    assert_same_run(tmp_path / "unbroken", tmp_path / "run")
    cli(
        "train",
        *tiny.flags({**given, "config": "language_model", "run_dir": "plain", "trainer.max_steps": 1, "model.lr": 0}),
    )
    assert curve(tmp_path / "run")[0][1] == pytest.approx(curve(tmp_path / "plain")[0][1], rel=0.05)  # But for dropout
    first, second, text = steerlet.load_lm(models["gpt2"], device="cpu"), steerlet.load("run", device="cpu").second, [0]
    for _ in range(5):
        text.append(int(sum(lm.model(torch.tensor([text])).logits[0, -1] for lm in (first, second)).argmax()))
    assert steerlet.generate("", residual="run", greedy=True, max_new_tokens=5)[0].token_ids == text[1:]
    assert steerlet.generate("", lm=first, greedy=True, max_new_tokens=5)[0].token_ids != text[1:]

    # The exported sum predicts unseen text better than the LM, by the loss that training logged.
    ids = torch.tensor([first.tokens.encode(tiny.documents(1, seed=7))[0][:24]])
    plain, residual = (lm.model(ids[:, :-1]).logits[0] for lm in (first, second))
    assert cross_entropy(plain + residual, ids[0, 1:]) < cross_entropy(plain, ids[0, 1:]) - 1
    assert 0 < curve(tmp_path / "run")[-1][1] < curve(tmp_path / "run")[0][1] - 1
    assert (
        "--config residual_lm"
        in cli("generate", "--residual=run", "--prompt=A", "--lm", models["other_gpt2"], code=2).err
    )


SMALL = ["--prefixes=6", "--candidates=4", "--analysed_prefixes=3", "--position_prefixes=1", "--position_candidates=2"]


def test_evaluate_sets_baselines_beside_the_energy_and_shares_its_cache(cli, lm_flags, trained, tmp_path, monkeypatch):
    cli("train", *tiny.flags({**lm_flags, "config": "residual_lm", "run_dir": "ralm"}))
    larger = {"model.pretrained": False, "model.lm_config": "{n_layer: 3}"}
    cli("train", *tiny.flags({**lm_flags, **larger, "config": "language_model", "run_dir": "balm"}))
    args = [
        "evaluate",
        trained,
        "--damage=false",
        "--compare=ralm",
        "--compare=balm",
        *SMALL,
        "--block_tokens=3",
        "--report=r.html",
        "--device=cpu",
        "--json",
    ]
    command = str(Path(steerlet.__file__).with_name("__main__.py"))

    def rank(number):
        """As torchrun starts it. The two have a cache of their own, and nothing else links them."""
        env = {"RANK": str(number), "LOCAL_RANK": str(number), "WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": ""}
        env["STEERLET_CACHE"] = str(tmp_path / "cache")
        return Job(list(map(str, args)), tmp_path / f"rank-{number}.log", env=env, script=command)

    def printed_rows(job):
        return [line for line in job.expect(0).splitlines() if line.startswith("{")]

    with rank(0) as first, rank(1) as second:
        assert printed_rows(second) == []
        on_two_ranks = printed_rows(first)
    said = cli(*args)
    assert on_two_ranks == said.out.splitlines()
    base, whole, blocks, ralm, balm = (row for row in said.rows if row["table"] == "Perplexity")
    assert 0 < whole["gain"] < 1 - math.exp(-math.log(4) / 5)
    assert whole["gain"] < blocks["gain"]
    assert whole["perplexity"] == pytest.approx(base["perplexity"] * (1 - whole["gain"]))
    assert max(ralm["perplexity"], balm["perplexity"]) < base["perplexity"]
    assert balm["parameters"] > steerlet.load_lm(lm_flags["model.lm"]).model.num_parameters()
    assert "too few" in said.err
    assert "are rough" in said.err
    assert (tmp_path / "r.html").read_text().count("<img") == 3
    monkeypatch.setattr(pools_module, "decode", None)
    assert cli(*args).out == said.out


def test_there_is_no_perplexity_under_truncation(cli, train, trained):
    assert "no perplexity" in cli("evaluate", trained, "--top_k=10", code=2).err
    train("run", {"negatives.top_k": 10, "trainer.max_steps": 1})
    said = cli("evaluate", "--damage=false", "run", *SMALL, "--json")
    assert "no perplexity" in said.err
    assert {row["table"] for row in said.rows} == {"Accuracy", "Repetition", "Phrases that the LM overuses"}


def test_repeats_against_a_count_by_hand():
    assert repeated([1, 2, 3, 4, 1, 2, 3, 4], [1, 2, 9]) == 2
    assert repeated([7], [7] * 5) == 2
