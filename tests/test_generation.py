"""Resampling against exact enumeration, and `steerlet generate`."""

import math
import weakref
from collections import Counter

import pytest
import torch
import transformers
from exact import PROMPT, Lookup, distance, enumerate_lm, tilted

import steerlet
from steerlet.generation import resampling
from steerlet.generation.contract import Weighted
from steerlet.generation.prompts import Prompt
from steerlet.generation.resampling import Resampler
from steerlet.guides.energy.guide import Energy, EnergySpec
from steerlet.guides.energy.networks import LightEnergy
from steerlet.models.settings import Sampling

LENGTH = 2


@pytest.fixture(scope="module")
def letters(models):
    return steerlet.load_lm(models["letters"], device="cpu")


def light_energy(lm, spread):
    torch.manual_seed(0)
    network = LightEnergy(lm, width=8).eval()
    network.projection.weight.data.normal_(0, spread)
    return Energy(network, EnergySpec("light", lm.name, lm.fingerprint, 8, LENGTH, None, {}))


def test_resampling_approaches_the_enumerated_joint_distribution(letters):
    def score(ids):
        return 1.2 * ids.count(3) - 0.8 * ids.count(1) - ids.count(0)

    joint, _ = tilted(base := enumerate_lm(letters, LENGTH), score)

    def resampled(candidates):
        scorers = [Weighted(Lookup(letters, LENGTH, score))]
        return next(
            Resampler(letters, scorers, Sampling(), LENGTH, 2000, candidates, 4096, 0).run([Prompt("", PROMPT)])
        )

    plain, few, many = resampled(1), resampled(3), resampled(48)
    assert distance(plain, base) < 0.05
    assert distance(plain, joint) > 0.3
    assert distance(plain, joint) > distance(few, joint) > distance(many, joint)
    assert distance(many, joint) < 0.05


def test_an_energy_of_zero_gives_the_lm(letters):
    samples = steerlet.generate(
        "a b", energy=light_energy(letters, 0), samples=2000, candidates=3, top_k=0, batch_size=512
    )
    assert {sample.scores["energy"] for sample in samples} == {0}
    assert distance(samples, enumerate_lm(letters, LENGTH)) < 0.05


def test_a_network_as_the_energy_gives_its_joint_distribution(letters):
    energy, base = light_energy(letters, 1.0), enumerate_lm(letters, LENGTH)
    weights = energy.weigh(letters.tokens, [PROMPT], [[list(ids) for ids in base]])[0].exp() * torch.tensor(
        list(base.values())
    )
    joint = Counter(dict(zip(base, (weights / weights.sum()).tolist(), strict=True)))
    samples = steerlet.generate("a b", energy=energy, samples=600, candidates=24, top_k=0, batch_size=512)
    assert distance(samples, joint) < 0.08 < 0.16 < distance(samples, base)


def test_a_pool_of_any_size_holds_only_a_chunk_of_candidates(letters, monkeypatch):
    alive, most, real = weakref.WeakValueDictionary(), [], resampling.Candidate

    def tracked(*args):
        candidate = real(*args)
        alive[id(candidate)] = candidate
        most.append(len(alive))
        return candidate

    monkeypatch.setattr(resampling, "Candidate", tracked)
    list(
        Resampler(letters, [Weighted(Lookup(letters, LENGTH, len))], Sampling(), LENGTH, 1, 10_000, 64, 0).run(
            [Prompt("", PROMPT)]
        )
    )
    assert len(most) == 10_000
    assert max(most) <= 2 * 64 + 1


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_greedy_text_is_that_of_transformers(models, name):
    lm = steerlet.load_lm(models[name], device="cpu")
    prompts = ["The mayor denied the old mill", "", "Police"]
    samples = steerlet.generate(prompts, lm=lm, greedy=True, max_new_tokens=8, top_k=3, temperature=0)
    for prompt, sample in zip(prompts, samples, strict=True):
        given = torch.tensor([transformers.AutoTokenizer.from_pretrained(models[name])(prompt).input_ids or [0]])
        stock = lm.model.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=8, do_sample=False)
        assert sample.token_ids + [0] * sample.ended == stock[0, given.shape[1] :].tolist()


def test_output_does_not_depend_on_the_batch_size(trained):
    energy, prompts = steerlet.load(trained, device="cpu"), ["The court", "", "A farmer praised the harbour at dawn."]
    runs = [
        steerlet.generate(prompts, energy=energy, device="cpu", samples=2, candidates=5, batch_size=size, seed=seed)
        for size, seed in [(3, 0), (64, 0), (64, 1)]
    ]
    small, large, other_seed = ([sample.token_ids for sample in run] for run in runs)
    assert small == large != other_seed
    assert [sample.prompt for sample in runs[0]] == [prompt for prompt in prompts for _ in range(2)]


def test_the_command_gives_what_python_gives(cli, trained, tmp_path):
    (tmp_path / "prompts.txt").write_bytes(b"\xef\xbb\xbfThe court\r\n\r\n007\r\n")
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "The court"}\n{"prompt": "007"}\n')
    (tmp_path / "texts.jsonl").write_text('{"text": "The court"}\n{"text": "007"}\n')
    expected = [sample.as_row() for sample in steerlet.generate(["The court", "007"], energy=trained, candidates=4)]
    assert all(len(row["token_ids"]) == 6 or row["ended"] for row in expected)
    for name in ("prompts.txt", "prompts.jsonl", "texts.jsonl"):
        assert (
            cli("generate", "--energy", trained / "export", "--prompts", name, "--candidates", 4, "--json").rows
            == expected
        )


@pytest.mark.parametrize("prompt", ["null", "007", "true", "a: b", "[1, 2]", " # x", ""])
def test_a_prompt_is_never_parsed(cli, models, prompt):
    (row,) = cli("generate", "--lm", models["gpt2"], "--prompt", prompt, "--max_new_tokens", 1, "--json").rows
    assert row["prompt"] == prompt
    assert row["scores"] == {}


@pytest.mark.parametrize("lm", ["other_gpt2", "llama"])
def test_an_energy_scores_another_lms_text_with_a_notice(cli, trained, models, lm):
    said = cli("generate", "--energy", trained, "--lm", models[lm], "--prompt", "The court", "--json")
    assert models[lm] in said.err
    assert models["gpt2"] in said.err
    assert math.isfinite(said.rows[0]["scores"]["energy"])


@pytest.mark.parametrize(
    ("args", "told"),
    [
        (["--prompt", "the mill " * 90], ["prompt 1", "holds 96", "Shorten"]),
        (["--prompt", "a", "--top_p", "0"], ["top_p"]),
        (["--prompt", "a", "--temperature", "0"], ["greedy"]),
        (["--prompt", "a", "--samples", "0"], ["samples"]),
        (["--prompt", "a", "--samples", "many"], ["samples", "many"]),
        (["--prompt", "a", "--candidates", "4"], ["energy"]),
        (["--prompt", "a", "--topk", "4"], ["--top_k"]),
        (["--prompt", "\udcff"], ["not valid text"]),
        (["--prompt", "a", "--energy", "nowhere"], ["nowhere", "does not exist"]),
        (["--prompt", "a", "--energy", "."], ["steerlet.json"]),
        (["--prompt", "a", "--lm", "no-such/model"], ["no-such/model", "Hugging Face id"]),
        (["--prompt", "a", "--device", "abacus"], ["abacus"]),
        (["--prompts", "nothing.txt"], ["nothing.txt"]),
        ([], ["--prompt"]),
    ],
)
def test_mistakes_exit_2_and_say_what_to_fix(cli, models, args, told):
    said = cli("generate", "--lm", models["gpt2"], *args, code=2)
    assert all(part in said.err for part in told), said.err
    assert not said.out
