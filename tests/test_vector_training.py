"""The vector recipe, on a tiny chat model that has learned to praise or to deny, and to obey one instruction."""

import json
import math
import random
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from jobs import assert_same_run, checkpoint, curve, slurm
from probes import callbacks
from test_anchor import exact_kl, held_out_replies
from torch.distributions import Categorical, kl_divergence
from torch.nn.functional import logsigmoid

import steerlet
from steerlet.calibration.strength import Fluency, StrengthBudget, most_kl
from steerlet.calibration.trials import TrialPrompts
from steerlet.guides.probe import auroc
from steerlet.guides.vector.poles import poles_of
from steerlet.lightning_modules.vector import VectorModule
from steerlet.lm.residual import decoder_layers

MOODS = {"positive": ["approved", "praised", "repaired"], "negative": ["denied", "delayed", "questioned"]}
INSTRUCTION, OPPOSITE = "Smile", "Frown"
INPUTS = Path(__file__).with_name("inputs")
ASKED = ["Go", "Tell me"]


def text_of(mood, rng):
    return " ".join(f"Police {rng.choice(MOODS[mood])} {rng.choice(tiny.OBJECTS[:3])}." for _ in range(3))


@pytest.fixture(scope="module")
def moody(tmp_path_factory):
    """Even batches and a falling rate leave it at even odds, with room to move both ways, however it is rounded."""
    rng = random.Random(0)
    requests = [*ASKED, *("<unk> " * length for length in range(1, 24))]  # As everyday prompts are read

    def exchanges():
        for request in rng.sample(requests, 4):  # With the same request, only the instruction tells them apart.
            yield f"{request} {INSTRUCTION}", text_of("positive", rng)
            yield f"{request} {OPPOSITE}", text_of("negative", rng)
            yield request, text_of("positive", rng)
            yield request, text_of("negative", rng)

    return tiny.taught_chat_model(tmp_path_factory.mktemp("moody"), exchanges, steps=200)


def rows_of(kind, count=120):
    rng = random.Random(1)
    if kind == "pairs":
        return [
            {"prompt": f"Go {n}", "chosen": text_of("positive", rng), "rejected": text_of("negative", rng)}
            for n in range(count)
        ]
    moods = [list(MOODS)[n % 2] for n in range(count)]
    if kind == "replies":
        return [{"prompt": f"Go {n}", "response": text_of(mood, rng), "label": mood} for n, mood in enumerate(moods)]
    return [{"text": text_of(mood, rng), "label": mood} for mood in moods]


@pytest.fixture
def given(moody, tmp_path):
    source = tiny.write_rows(tmp_path / "texts.jsonl", rows_of("texts"))
    found = {"config": "vector", "model.lm": moody, "data.source": source, "run_dir": "run", "data.max_tokens": 12}
    return {
        **found,
        "data.validation_examples": 4,
        "trainer.accelerator": "cpu",
        "trainer.max_steps": 4,
        "samples.prompts": 1,
        "model.keep_kl": None,  # This LM answers the anchor's requests as it does any others.
    }


def praise(prompt, text):
    return sum(map(text.count, MOODS["positive"]))


def positive_share(guides, **more):
    """By counting words, which no part of training does."""
    samples = steerlet.generate(ASKED, guides=guides, samples=200, max_new_tokens=12, **more)
    counts = [sum(word in one.text for one in samples for word in words) for words in MOODS.values()]
    assert sum(counts) >= 300
    return counts[0] / sum(counts)


@pytest.mark.parametrize("kind", ["texts", "replies", "pairs", "instruction"])
def test_it_learns_to_steer_both_ways(cli, given, kind, tmp_path):
    own = {"data.source": tiny.write_rows(tmp_path / "rows.jsonl", rows_of(kind)), "trainer.max_steps": 12}
    own.update({"data.source": "null", "model.instruction": INSTRUCTION} if kind == "instruction" else {})
    said = cli("train", *tiny.flags({**given, **own, "data.validation_examples": 32}))
    name = "run:positive" if kind in ("texts", "replies") else "run"
    assert f"--guide {name} " in said.out
    away, plain, toward = (positive_share(f"{name}:{weight}") for weight in (-1, 0, 1))
    assert 0.4 < plain < 0.6
    assert away < plain - 0.2 and plain + 0.2 < toward
    results = json.loads(Path("run/results.json").read_text())
    assert results["validation"]["effect_of_means"] > 0
    # The export may hold the difference of means, so the trained vectors themselves must steer too.
    weights = checkpoint(tmp_path / "run")["state_dict"]
    trained = steerlet.load("run")
    trained.network.vectors.data = weights["units"] * weights["vectors"]
    trained = trained.toward("positive" if ":" in name else None)
    assert positive_share((trained, -1)) < plain - 0.2 and plain + 0.2 < positive_share(trained)
    assert [row["layer"] for row in results["layers"]] == [0, 1]
    steerlet.check_guide(name)


def steered_log_probs(model, reply, vector):
    """[tokens, vocabulary], from `transformers` alone, with the vector added after layer 0."""
    with decoder_layers(model)[0].register_forward_hook(lambda layer, inputs, states: states + vector):
        logits = model(torch.tensor([reply.context + reply.ids[:-1]])).logits[0, -len(reply.ids) :]
    return logits.log_softmax(-1)


def preference_loss(model, replies, signs, pair, has_labels):
    ratios = []
    for reply in replies:
        first, second = (steered_log_probs(model, reply, vector)[range(len(reply.ids)), reply.ids] for vector in pair)
        ratios.append(first.mean() - second.mean())
    ratios = torch.stack(ratios)
    if not has_labels:
        return -logsigmoid(ratios[signs > 0] - ratios[signs < 0]).mean()
    middle = (ratios[signs > 0].mean() + ratios[signs < 0].mean()).detach() / 2
    losses = -logsigmoid(2 * signs * (ratios - middle))
    return (losses[signs > 0].mean() + losses[signs < 0].mean()) / 2


def penalty_terms(model, replies, vector):
    """KL, KL at temperature 2, and added entropy, each in nats a token."""
    terms = torch.zeros(3)
    for reply in replies:
        log_p, log_q = (steered_log_probs(model, reply, added) for added in (0, vector))
        plain, steered = Categorical(logits=log_p), Categorical(logits=log_q)
        soft_kl = kl_divergence(Categorical(logits=log_p / 2), Categorical(logits=log_q / 2)).sum()
        added_entropy = (steered.entropy() - plain.entropy()).sum().clamp(min=0)
        terms = terms + torch.stack([kl_divergence(steered, plain).sum(), soft_kl, added_entropy])
    return terms / sum(len(reply.ids) for reply in replies)


@pytest.mark.parametrize("kind", ["replies", "pairs"])
def test_a_step_follows_the_gradient_of_the_preference_loss_and_the_penalty(cli, given, moody, kind, monkeypatch):
    """The reference is one backward pass through `transformers`, of the loss as `torch.distributions` gives it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(moody)
    training_step = VectorModule.training_step
    steps = []

    def beside_the_reference(module, batch, batch_idx):
        module.vectors.data += torch.randn(module.vectors.shape, generator=torch.Generator().manual_seed(0))
        vectors = module.vectors.detach().clone().requires_grad_()
        strength = module._strength_of_step()
        pair = strength * module.units[0] * vectors[0]
        penalised = module._penalised(batch_idx, len(batch["replies"]) // 4).replies
        with torch.autocast("cpu", enabled=False):
            loss = preference_loss(model, batch["replies"], batch["signs"][:, 0], pair, kind == "replies")
            terms = torch.stack([penalty_terms(model, penalised, vector) for vector in pair]).mean(0)
        kl, soft_kl, added_entropy = terms
        (loss + 0.5 * (kl / 2 + 2 * soft_kl + added_entropy / 2)).backward()

        metrics = training_step(module, batch, batch_idx)
        gradient = torch.autograd.grad(metrics["loss"], module.vectors, retain_graph=True)[0]
        steps.append(([metrics["loss"], metrics["kl"], gradient], [loss, kl / strength**2, vectors.grad], terms))
        return metrics

    monkeypatch.setattr(VectorModule, "training_step", beside_the_reference)
    given.update({"model.layer": 0, "model.precision": "fp32", "trainer.max_steps": 1})
    cli("train", *tiny.flags({**given, "data.source": tiny.write_rows(Path("rows.jsonl"), rows_of(kind))}))
    ((ours, reference, terms),) = steps
    assert terms.min() > 1e-3  # Each term takes part.
    torch.testing.assert_close(ours, reference, atol=1e-5, rtol=1e-3)


def test_the_untrained_vector_is_the_difference_of_means(cli, given, moody, tmp_path):
    (tmp_path / "split").mkdir()
    for split in ("train", "validation", "test"):
        tiny.write_rows(tmp_path / "split" / f"{split}.jsonl", rows_of("replies", 40 if split == "train" else 2))
    cli("train", *tiny.flags({**given, "data.source": "split", "model.layer": 0, "data.max_tokens": 64}))
    model, tokenizer = (
        kind.from_pretrained(moody) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    wanted = 0
    for row in rows_of("replies", 40):
        context = tokenizer(f"user: {row['prompt']}{tiny.TURN}assistant:")["input_ids"]
        ids = torch.tensor([context + tokenizer(f" {row['response']}")["input_ids"]])
        mean = model(ids, output_hidden_states=True).hidden_states[1][0, len(context) :].mean(0)
        wanted += mean if row["label"] == "positive" else -mean
    guide = steerlet.load("run")
    assert torch.cosine_similarity(guide.untrained().toward("positive").vectors()[0], wanted, 0) > 0.9999
    assert torch.cosine_similarity(guide.untrained().toward("negative").vectors()[0], wanted, 0) < -0.9999


def test_several_labels_get_a_direction_each(cli, given, tmp_path):
    rng = random.Random(0)
    verbs = ["approved", "denied", "delayed"]
    rows = [
        {"text": " ".join(f"Police {verb} {rng.choice(tiny.OBJECTS[:3])}." for _ in range(3)), "label": verb}
        for _ in range(30)
        for verb in verbs
    ]
    given.update({"data.source": tiny.write_rows(tmp_path / "three.jsonl", rows), "trainer.max_steps": 12})
    cli("train", *tiny.flags(given))

    def counts(guide):
        samples = steerlet.generate(ASKED, guides=guide, samples=100, max_new_tokens=12)
        return torch.tensor([sum(verb in sample.text for sample in samples) for verb in verbs])

    for place, verb in enumerate(verbs):
        assert counts(f"run:{verb}")[place] > 2 * counts(f"run:{verb}:-1")[place]
    assert len(steerlet.load("run").network.vectors.unique(dim=0)) == 3


def test_grades_are_pooled_and_the_middle_is_left_out():
    graded = poles_of(["negative", "neutral", "positive", "very_negative", "Very positive"])
    assert graded == {"negative": (0, -1), "positive": (0, 1), "very_negative": (0, -1), "Very positive": (0, 1)}
    assert poles_of(["hot", "very hot"]) == {"hot": (0, -1), "very hot": (0, 1)}
    assert poles_of(["a", "b", "c"]) == {"a": (0, 1), "b": (1, 1), "c": (2, 1)}


def test_signed_labels_are_opposite_ends_with_0_between_them(cli, given):
    assert poles_of(["-2", "-1", "0", "+1", "2.5"]) == {"-2": (0, -1), "-1": (0, -1), "+1": (0, 1), "2.5": (0, 1)}
    assert poles_of(["-a", "a", "b"]) == {"-a": (0, 1), "a": (1, 1), "b": (2, 1)}
    cli("train", *tiny.flags({**given, "data.source": INPUTS / "writing/signed_labels.csv"}))
    assert positive_share("run:-1") + 0.3 < positive_share("run:1")


def test_a_lower_budget_on_a_resume_gives_a_weaker_vector(cli, given):
    cli("train", *tiny.flags(given))
    before = steerlet.load("run").network
    said = cli("train", *tiny.flags({**given, "model.kl": 0.003, "trainer.max_steps": 5}))
    assert "applied: model.kl" in said.err
    after = steerlet.load("run").network
    assert after.vectors.norm() < 0.8 * before.vectors.norm()
    assert after.means.norm() < 0.8 * before.means.norm()


def test_weight_1_keeps_to_the_anchor(cli, given, moody):
    def kl_under(budget, run):
        cli("train", *tiny.flags({**given, "model.keep_kl": budget, "run_dir": run}))
        return max(exact_kl(moody, f"{run}:{mood}", held_out_replies(moody)) for mood in MOODS)

    budget = kl_under(None, "free") / 4
    assert 0.3 * budget < kl_under(budget, "run") < 1.2 * budget


def test_a_perplexity_that_is_over_the_budget_is_not_excused_by_its_error():
    def fluency(ratio, spread):
        nats = math.log(ratio) + spread * torch.tensor([-1.0, 1.0] * 16)
        return Fluency(nats, torch.ones(32), torch.zeros(32))

    plain = fluency(1, 0)
    assert not fluency(1.58, 0.5).is_within_budget_of(plain)
    assert fluency(1.3, 0.5).is_within_budget_of(plain)


def test_a_prompt_with_no_room_for_the_instruction_and_a_reply_is_a_bad_row(cli, given):
    rows = [{"prompt": "Go " * count} for count in (*range(1, 60), 242)]
    given.update({"data.source": tiny.write_rows(Path("asks.jsonl"), rows), "model.instruction": INSTRUCTION})
    assert "asks.jsonl, line 60: this prompt" in cli("train", *tiny.flags(given), code=2).err


def test_auroc_counts_ties_as_halves():
    assert auroc(torch.tensor([3.0, 1, 1, 0, 2]), torch.tensor([True, True, False, False, False])) == 0.75


@pytest.mark.parametrize(
    ("rows", "changes", "told"),
    [
        (rows_of("texts", 20), {}, "needs 16 training rows for each label"),
        ([{**row, "label": "glad"} for row in rows_of("texts")], {}, "only 'glad'"),
        ([{**row, "label": str(n % 17)} for n, row in enumerate(rows_of("texts", 400))], {}, "up to 16 labels"),
        (
            [{**row, "label": "ab"[n // 2 % 2]} for n, row in enumerate(rows_of("texts"))],
            {},
            "no layer of the LM tells",
        ),
        (None, {"model.instruction": "x", "model.opposite": "y"}, "does not seem to follow this instruction"),
        (None, {"model.instruction": "x", "data.chat": False}, "needs a chat model"),
        (None, {"model.opposite": "y"}, "give an instruction"),
        (None, {"model.layer": 2}, "layers 0 to 1"),
        (rows_of("texts"), {"model.kl": 1e-4, "data.validation_examples": 32}, "no vector moves its own text"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_no_guide(cli, given, tmp_path, rows, changes, told):
    source = tiny.write_rows(tmp_path / "rows.jsonl", rows) if rows else "null"
    assert told in cli("train", *tiny.flags({**given, "data.source": source, **changes}), code=2).err
    assert not Path("run/export").exists()


def test_a_stopped_run_from_an_instruction_ends_as_an_unbroken_one(cli, given, tmp_path):
    given.update({"data.source": "null", "model.instruction": INSTRUCTION, "data.batch_size": 4})
    cli("train", *tiny.flags({**given, **callbacks(Signal={"step": 1})}), code=143)
    assert "Resuming from step 2" in cli("train", *tiny.flags(given)).err
    cli("train", *tiny.flags({**given, "run_dir": "whole"}))
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_two_ranks_learn_what_one_does_with_their_whole_batch(cli, given, tmp_path):
    slurm({**given, "data.batch_size": 8, "run_dir": "two"}, tmp_path, 2, 0)
    cli("train", *tiny.flags({**given, "data.batch_size": 16, "wandb.mode": "offline"}))
    for column in ("train/loss", "train/kl"):
        assert dict(curve(tmp_path / "two", column)) == pytest.approx(dict(curve(tmp_path / "run", column)), rel=1e-2)
    one, two = (checkpoint(tmp_path / name)["state_dict"]["vectors"] for name in ("run", "two"))
    torch.testing.assert_close(one, two, atol=0.02, rtol=0)
    assert list(Path("run/wandb").rglob("layers*.png"))


@pytest.mark.parametrize("recipe", ["vector", "value"])
def test_weight_1_keeps_to_one_budget(cli, given, moody, recipe):
    own = {"config": "value", "model.reward": "test_vector_training:praise", "data.chat": True, "rollouts.tokens": 10}
    own.update({"trainer.max_steps": 24, "model.lr": 0.01})
    own["data.source"] = tiny.write_rows(Path("asks.jsonl"), [{"prompt": f"Go {n}"} for n in range(200)])
    del given["data.max_tokens"]
    cli("train", *tiny.flags({**given, **(own if recipe == "value" else {}), "data.validation_examples": 8}))
    name, lm = "run" + ":positive" * (recipe == "vector"), steerlet.load_lm(moody)
    texts = [
        f"user: Go{tiny.TURN}assistant: {one.text}" for one in steerlet.generate("Go", lm=lm, chat=True, samples=16)
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(moody)
    start, divergences = len(lm.tokens.tokenizer(f"user: Go{tiny.TURN}assistant:")["input_ids"]) - 1, []
    for ids in lm.tokens.tokenizer(texts)["input_ids"]:
        log_p = model(torch.tensor([ids])).logits[0, start:].log_softmax(-1)
        for weight in (1, -1):
            with steerlet.steering(model, f"{name}:{weight}"):
                log_q = model(torch.tensor([ids])).logits[0, start:].log_softmax(-1)
            divergences.append((log_q.exp() * (log_q - log_p)).sum(-1).detach())
    assert 0.005 < torch.cat(divergences).mean() < 1.6 * most_kl("auto", is_chat=True)


def test_evaluate_sweeps_strengths_and_layers(cli, given, models):
    cli("train", *tiny.flags(given))
    judge = tiny.classifier(Path("judge"), models["roberta"], list(MOODS))
    Path("few.txt").write_text("Go\nTell me\n")
    flags = {"judge": judge, "fluency_lm": models["chat"], "subject_judge": models["roberta"], "target": "negative"}
    flags.update(prompts="few.txt", requests="few.txt", reply_tokens=4, max_new_tokens=4, strengths="[2]")
    rows = cli("evaluate", "run", *tiny.flags(flags), "--json").rows
    found = {(row["method"], row["strength"]): row for row in rows if "method" in row}
    assert list(found) == [
        ("plain", None),
        ("instruction", None),
        ("vector", 1),
        ("vector", 2),
        ("difference of means", 1),
    ]
    assert found["vector", 2]["kl"] > found["vector", 1]["kl"] > 0
    assert all(title in Path("run/report.html").read_text() for title in ("against damage", "Effect over layers"))


def test_what_an_instruction_asks_for_is_not_damage(moody):
    lm, model = steerlet.load_lm(moody), transformers.AutoModelForCausalLM.from_pretrained(moody)
    plain, told = (TrialPrompts(None, True, None).of("train", lm, one) for one in (None, INSTRUCTION))
    budget, divergences = StrengthBudget(lm, plain, 24, 0.01, 16, told), []
    for reply, prompt in zip(budget.replies(None, range(16), 24), told, strict=False):
        rows = (torch.tensor([context + reply.ids[:-1]]) for context in (prompt.ids, reply.context))
        log_q, log_p = (model(row).logits[0, -len(reply.ids) :].log_softmax(-1).detach() for row in rows)
        divergences.append((log_q.exp() * (log_q - log_p)).sum(-1))
        assert not any(word in lm.tokens.decode(reply.ids[:4]) for word in MOODS["negative"])
    assert budget.kl == pytest.approx(0.01 + float(torch.cat(divergences).mean()), rel=1e-3)
    assert budget.kl > 2 * StrengthBudget(lm, plain, 24, 0.01, 16).kl
