"""The value guide: what it learns, its rewards, its decoding and its strength."""

import json
import math
import shutil
from collections import Counter

import pytest
import tiny
import torch
import transformers
from exact import PROMPT, enumerate_lm, tilted
from jobs import Job, assert_same_run, checkpoint, curve, slurm
from probes import callbacks
from test_generation import light_energy
from test_steering import PROMPTS, WORDS
from values import guided_logits, random_head, random_value, rollouts_of

import steerlet
from steerlet.api.assembly import generator, reward_scorer
from steerlet.datamodules.prompts import PromptDataModule
from steerlet.generation.prompts import Prompt
from steerlet.guides.value.rewards import Reward, discounted_shares, weighted

REWARDS = """import os
def e_count(prompt, text): return text.count("e")
def constant(prompt, text): return len(prompt)
def undefined(prompt, text): return float("nan")
calls = []
def flaky(prompt, text):
    calls.append(text)
    if len(calls) > 20 and os.path.exists("broken_today") and os.environ.get("SLURM_PROCID", "1") == "1":
        raise KeyError("no such thing")
    return e_count(prompt, text)
"""


@pytest.fixture(scope="module")
def lm(models):
    return steerlet.load_lm(models["gpt2"], device="cpu")


@pytest.fixture
def given(models, corpus, tmp_path):
    (tmp_path / "own_rewards.py").write_text(REWARDS)
    own = {"config": "value", "model.lm": models["gpt2"], "model.reward": "own_rewards.py:e_count", "run_dir": "run"}
    own.update({"data.source": corpus, "data.prompt_tokens": 6, "data.batch_size": 4, "rollouts.tokens": 5})
    own.update({"data.validation_examples": 6, "data.test_examples": 6, "trainer.accelerator": "cpu"})
    own.update({"rollouts.count": 2, "model.keep_kl": "null"})
    return {**own, "trainer.max_steps": 6, "trainer.val_check_interval": 3, "samples.prompts": 1}


def ids_of(*args, **arguments):
    return [sample.token_ids for sample in steerlet.generate(*args, **{"max_new_tokens": 6, **arguments})]


def kl(p, q):
    return sum(share * math.log(share / q[ids]) for ids, share in p.items() if share)


@pytest.mark.parametrize("shares", [True, False])
def test_training_moves_the_lm_toward_p_exp_r_in_exact_kl(models, tmp_path, shares):
    """The reward pays for b after a and fines c, so no constant shift of the logits can match it."""

    def reward(prompt, text):
        return 0.8 * f"{prompt} {text}".replace(" ", "")[1:].count("ab") - 0.5 * text.count("c")

    letters = steerlet.load_lm(models["letters"], device="cpu")
    rows = {
        split: [{"prompt": "a b", "response": str(n)} for n in range(count)]
        for split, count in {"train": 256, "validation": 256}.items()
    }
    run = steerlet.train(
        "value",
        lm=models["letters"],
        source=rows,
        model={"reward": reward, "kl": None, "shares": shares, "discount": 1.0, "lr": 0.02, "keep_kl": None},
        rollouts={"tokens": 3, "count": 4},
        data={"batch_size": 16, "validation_examples": 256, "test_examples": 0},
        trainer={"max_steps": 80, "val_check_interval": 80, "accelerator": "cpu"},
        run_dir=tmp_path / "run",
    )
    plain = enumerate_lm(letters, 3)
    wanted, _ = tilted(plain, lambda ids: reward("a b", letters.tokens.decode(list(ids))))
    steered = {}
    for weight in (1, -1):
        merged = steerlet.merge((run, weight), tmp_path / f"merged{weight}")
        steered[weight] = enumerate_lm(steerlet.load_lm(merged, device="cpu"), 3, PROMPT)
    assert kl(wanted, steered[1]) < 0.3 * kl(wanted, plain) < 0.3 * kl(wanted, steered[-1])


def test_a_token_earns_its_own_share_and_the_discounted_ones_after_it():
    scores = torch.tensor([[[1.0, 3.0, 7.0], [0.0, 0.0, -8.0]]], dtype=torch.float64)
    assert discounted_shares(scores, 0.5).tolist() == [[[1 + 1 + 1, 2 + 2, 4], [0 + 0 - 2, -4, -8]]]
    assert discounted_shares(scores, 0.0).tolist() == [[[1, 2, 4], [0, 0, -8]]]


@pytest.mark.parametrize("weight", [2, -2])
def test_a_text_that_is_ruled_out_or_has_no_score_comes_last_at_any_weight(weight):
    found = weighted(torch.tensor([[1.0, -torch.inf, -3.0, torch.inf]]), weight)[0]
    assert found[[0, 2]].tolist() == [weight, -3 * weight]
    assert found[[1, 3]].max() < found[[0, 2]].min()


@pytest.mark.parametrize("name", ["head", "head of another LM", "light", "causal", "words", "function"])
def test_a_rewards_prefix_scores_are_its_scores_of_each_prefix(models, lm, name, tmp_path):
    writer = steerlet.load_lm(models["letters"], device="cpu") if name != "words" else lm
    if name == "causal":
        window = {"prefix_tokens": 2, "continuation_tokens": 6}
        energy = {"network": "causal", "every_prefix": True, "lr": 0.1}
        texts = [" ".join(f"{n:08b}").replace("0", "a").replace("1", "c") for n in range(40)]
        choice = steerlet.train("smoke", lm=writer, source=texts, model=energy, data=window, run_dir=tmp_path).folder
    else:
        choice = {
            "head": lambda: (random_head(writer), "b", -2.0),
            "head of another LM": lambda: (random_head(lm), "a"),
            "light": lambda: light_energy(writer, 1.0),
            "words": lambda: WORDS,
            "function": lambda: lambda prompt, text: len(prompt + text),
        }[name]()
    prompts = [Prompt("", ids) for ids in ([1, 2], [3])]
    rollouts = rollouts_of(writer, prompts, [[0, *prompt.ids] for prompt in prompts], 12, 4)
    scorer = reward_scorer(choice, writer)
    with writer.running():
        found = rollouts.prefix_scores(scorer)
    for end in range(1, 5):
        cut = [[ids[:end] for ids in group] for group in rollouts.texts]
        assert found[..., end - 1] == pytest.approx(scorer.scores(writer.tokens, rollouts.prompts, cut), abs=1e-4)
    assert found.std() > 0
    assert name == "words" or not rollouts.is_written.all()
    assert scorer.preferences.scores_prefixes == (name != "function")
    assert Reward([scorer], None, 0.7).of(rollouts).rewards == pytest.approx(found[..., -1], abs=1e-4)


def test_it_raises_its_reward_and_weight_1_has_the_kl_that_was_asked_for(cli, given, lm, tmp_path):
    more = {"data.batch_size": 32, "trainer.max_steps": 40, "trainer.val_check_interval": 20, "model.lr": 0.03}
    more.update({"data.validation_examples": 64, "data.test_examples": 96, "model.kl": 0.1, "wandb.mode": "offline"})
    said = cli("train", *tiny.flags({**given, **more, "model.shares": True, "samples.upload": True}))
    assert all(word in said.out for word in ("toward", "away", "steered_reward"))
    found = json.loads((tmp_path / "run/results.json").read_text())["test"]
    assert found["steered_reward"] > found["reward"] + 0.3
    assert list(tmp_path.glob("run/wandb/offline-run-*/files/media/table/samples*"))
    assert "own_rewards.py:e_count" in (tmp_path / "run/export/README.md").read_text()

    prompts, kls, counts = [text[:20] for text in tiny.documents(40, seed=1)], [], {}
    for sample in steerlet.generate(prompts, lm=lm, top_k=0, max_new_tokens=5):
        ids = lm.tokens.encode([sample.prompt])[0]
        plain, *both = (guided_logits(lm, [("run", w)], ids, sample.token_ids[:4]).log_softmax(-1) for w in (0, 1))
        kls += [float((q.exp() * (q - plain)).sum(-1).mean()) for q in both]
    assert sum(kls) / len(kls) == pytest.approx(0.1, rel=0.3)
    for weight in (-1, 0, 1):
        samples = steerlet.generate(prompts, guides=f"run:{weight}", top_k=50, max_new_tokens=10, samples=16)
        counts[weight] = sum(sample.text.count("e") for sample in samples)
    assert counts[-1] * 1.05 < counts[0] < counts[1] / 1.2
    steerlet.check_guide("run")


def test_against_is_subtracted_and_every_spelling_of_a_reward_trains(cli, given, models, trained, tmp_path):
    (tmp_path / "words.txt").write_text("\n".join(tiny.VERBS + tiny.SUBJECTS))
    judge = tiny.classifier(tmp_path / "judge", models["roberta"], ["bad", "good"])
    short = {**given, "trainer.max_steps": 1, "data.validation_examples": 32, "samples.prompts": 0}

    def rewards(name, reward, against=None):
        own = {"run_dir": name, "model.reward": reward, **({"model.against": against} if against else {})}
        cli("train", *tiny.flags({**short, **own}))
        return curve(tmp_path / name, "val/reward")[0][1]

    good, energy, words = rewards("a", f"{judge}:good"), rewards("b", trained), rewards("c", "words.txt")
    assert rewards("d", "words.txt:2", f"{judge}:good") == pytest.approx(2 * words - good, abs=1e-5)
    assert words > 0 > good != energy
    assert "scores no text" in cli("train", *tiny.flags({**short, "model.reward": "a"}), code=2).err
    assert "needs a reward" in cli("train", "--config=value", code=2).err


@pytest.mark.parametrize(
    ("name", "message", "changes"),
    [
        ("constant", "the same for all the rollouts of each of 6 validation prompts", {}),
        ("constant", "of each of 256 prompts", {"data.batch_size": 128}),
        ("undefined", "gave NaN", {}),
        ("e_count", "context of 96. Shorten it", {"rollouts.tokens": 95}),
    ],
)
def test_a_reward_that_cannot_be_learned_is_refused(cli, given, name, message, changes):
    assert (
        message in cli("train", *tiny.flags({**given, "model.reward": f"own_rewards.py:{name}", **changes}), code=2).err
    )


def test_two_ranks_resume_exactly_after_a_signal_and_after_one_ranks_reward_raised(cli, given, tmp_path):
    own = {**given, "model.reward": "own_rewards.py:flaky", "data.batch_size": 2}
    slurm({**own, "run_dir": "unbroken"}, tmp_path, 2, 0)
    slurm({**own, **callbacks(Signal={"step": 0, "rank": 1})}, tmp_path, 2, 143)
    (tmp_path / "broken_today").touch()
    assert "the reward flaky raised KeyError: 'no such thing'" in slurm(own, tmp_path, 2, 2)
    assert 1 < checkpoint(tmp_path / "run")["global_step"] < 6
    (tmp_path / "broken_today").unlink()
    slurm(own, tmp_path, 2, 0)
    assert_same_run(tmp_path / "unbroken", tmp_path / "run")
    cli("train", *tiny.flags({**own, "run_dir": "single", "data.batch_size": 4}))
    for column in ("train/loss", "train/gradient_norm", "val/loss"):
        assert dict(curve(tmp_path / "run", column)) == pytest.approx(
            dict(curve(tmp_path / "single", column)), abs=1e-3
        )


def test_a_run_does_not_go_on_with_a_retrained_reward(cli, given, lm, tmp_path):
    own = tiny.flags({**given, "model.reward": "head:a", "trainer.max_steps": 1})
    random_head(lm).save("head")
    cli("train", *own)
    shutil.rmtree("head")
    random_head(lm, seed=1).save("head")
    assert "the reward changed" in cli("train", *own, "--trainer.max_steps=2", code=2).err


@pytest.mark.parametrize("column", ["prompt", "text"])
def test_prompts_are_whole_and_texts_are_cut_with_nothing_left_out(given, lm, tmp_path, column):
    texts = tiny.documents(3)
    for split in ("train", "validation", "test"):
        tiny.write_rows(tmp_path / f"{split}.jsonl", [{column: text} for text in texts])
    data = PromptDataModule(8, source=str(tmp_path / "*.jsonl"))
    data.prepare(lm.tokens)
    found, whole = [x.ids for x in data.collate(data.held_out["validation"])["prompts"]], lm.tokens.encode(texts)
    assert Counter(token for ids in found for token in ids) == Counter(token for ids in whole for token in ids)
    assert sorted(found) == sorted(whole) if column == "prompt" else max(map(len, found)) == 8


def test_weight_0_is_the_plain_lm_and_guides_add(lm):
    one, other, ids = random_value(lm), random_value(lm, seed=1), ([5, 9], [7, 8])
    assert ids_of(PROMPTS, lm=lm, guides=(one, 0)) == ids_of(PROMPTS, lm=lm) != ids_of(PROMPTS, lm=lm, guides=one)
    assert ids_of(PROMPTS, lm=lm, guides=(one, -2)) == ids_of(PROMPTS, lm=lm, guides=(one, -1), strength=2)
    plain, first, second = (guided_logits(lm, guides, *ids) for guides in ([], [one], [other]))
    both = guided_logits(lm, [(one, 2), (other, -1)], *ids)
    assert both - plain == pytest.approx(2 * (first - plain) - (second - plain), abs=1e-3)
    states = lm.model.transformer(torch.tensor([[0, *ids[0], *ids[1]]])).last_hidden_state[0, 2:]
    by_hand = lm.model.lm_head(states + states @ one.network.down @ one.network.up.T)
    assert first.log_softmax(-1) == pytest.approx(by_hand.log_softmax(-1), abs=1e-3)
    steerlet.check_guide(one, lm=lm)


def test_it_combines_with_plans_energies_ranking_and_pplm(lm, trained, decoder, tmp_path):
    writer = steerlet.load(decoder, device="cpu")
    for own, beside in [
        (writer.lm, {"plan": writer, "sentences": 2, "max_new_tokens": 12}),
        (lm, {"energy": trained, "candidates": 3, "resample": "smc", "block_tokens": 2}),
        (lm, {"attribute": (random_head(lm), "a"), "words": WORDS, "candidates": 2}),
    ]:
        guide = random_value(own, size=1.0)
        merged = steerlet.load_lm(steerlet.merge(guide, tmp_path / "merged"), device="cpu")
        assert (
            ids_of("The", guides=(guide, 0), **beside)
            == ids_of("The", **beside)
            != ids_of("The", guides=guide, **beside)
        )
        if "energy" in beside:
            assert ids_of(PROMPTS, guides=guide, **beside) == ids_of(PROMPTS, lm=merged, **beside)


def test_a_guide_for_another_lm_is_refused(lm, models, decoder):
    other = steerlet.load_lm(models["other_gpt2"], device="cpu")
    for wrong in ({"lm": other}, {"plan": decoder}):
        with pytest.raises(steerlet.UserError, match="is another model"):
            generator(guides=random_value(lm), **wrong)
    with pytest.raises(steerlet.UserError, match="for two LMs"):
        generator(guides=[random_value(lm), random_value(other)])


def test_weight_1_is_weakened_until_it_does_not_ruin_the_text(cli, given, models, tmp_path):
    source = tiny.write_jsonl(tmp_path / "many.jsonl", tiny.documents(400))
    fluent = {"model": {"lr": 0.01}, "trainer": {"accelerator": "cpu", "max_steps": 60}, "data": {"max_tokens": 64}}
    steerlet.train("language_model", lm=models["gpt2"], source=source, run_dir="lm", **fluent)
    cli("train", *tiny.flags({**given, "model.lm": "lm", "trainer.max_steps": 6, "model.lr": 0.3}))
    model, prompts = transformers.AutoModelForCausalLM.from_pretrained("lm/export"), tiny.SUBJECTS
    tokenizer = transformers.AutoTokenizer.from_pretrained("lm/export")

    def perplexity(weight):
        samples = steerlet.generate(prompts, guides=f"run:{weight}", samples=8, max_new_tokens=30)
        texts = [torch.tensor([tokenizer(one.prompt)["input_ids"] + one.token_ids]) for one in samples]
        return math.exp(sum(float(model(ids, labels=ids).loss.detach()) for ids in texts) / len(texts))

    plain = perplexity(0)
    strength = checkpoint(tmp_path / "run")["state_dict"]["strength"]
    assert perplexity(1) < 1.7 * plain < perplexity(1 / float(strength))


def test_a_resume_notices_a_changed_python_reward(cli, given, tmp_path):
    cli("train", *tiny.flags({**given, "trainer.max_steps": 1}))
    for text, code in ((REWARDS.replace('count("e")', 'count("a")'), 2), (f"# A remark\n{REWARDS}", 0)):
        (tmp_path / "own_rewards.py").write_text(text)
        with Job(tiny.flags({**given, "trainer.max_steps": 2}), tmp_path / "log") as job:
            assert ("reward changed" in job.expect(code)) == bool(code)
