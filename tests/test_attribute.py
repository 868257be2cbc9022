"""Training, scoring, importing and evaluating heads, and the fine-tuned baseline."""

import json
import os
from html.parser import HTMLParser

import pytest
import tiny
import torch
import transformers
from jobs import assert_same_run, checkpoint, curve, slurm
from probes import callbacks
from scipy.stats import binomtest

import steerlet
from steerlet.cli.main import run
from steerlet.data.documents import Document
from steerlet.evaluation.judges import surprise
from steerlet.evaluation.measures import Judged, measure
from steerlet.guides.pplm.classification import classification_metrics, confusion_rows
from steerlet.guides.pplm.experiments import _best_of_each_pool
from steerlet.lm.frozen import FrozenLM

LABELS = {"Police": "very_negative", "A": "very_positive", "The": "neutral"}


def results(run_dir):
    return json.loads((run_dir / "results.json").read_text())


def write_labelled(path, count, seed):
    sentences = [text.split(". ")[0] for text in tiny.documents(count, seed)]
    rows = [f"{text},{LABELS[text.split()[0]]}\n" for text in sentences if text.split()[0] in LABELS]
    path.write_text("text,label\n" + "".join(rows))


@pytest.fixture(scope="module")
def head_flags(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    for seed, (split, count) in enumerate({"train": 300, "validation": 40, "test": 60}.items()):
        write_labelled(folder / f"{split}.csv", count, seed)
    given = {"config": "attribute", "model.lm": models["gpt2"], "data.source": folder, "data.max_tokens": 32}
    return {
        **given,
        "model.lr": 0.05,
        "model.weight_decay": 0.1,
        "trainer.max_steps": 60,
        "trainer.val_check_interval": 20,
        "trainer.accelerator": "cpu",
    }


@pytest.fixture(scope="module")
def head(head_flags, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("head")
    assert run(["train", *tiny.flags({**head_flags, "run_dir": run_dir, "trainer.log_every_n_steps": 1})]) == 0
    return run_dir


def test_the_export_scores_the_test_rows_as_the_run_reported(cli, head, head_flags):
    source = head_flags["data.source"] / "test.csv"
    scores = [row["score"] for row in cli("score", head, source, "--json").rows]
    truth = [row["label"] for row in cli("inspect", source, "--dump").rows]
    predicted = [max(score, key=score.get) for score in scores]
    assert all(sum(score.values()) == pytest.approx(1) for score in scores)
    reported = results(head)
    assert reported["test"]["accuracy"] == pytest.approx(sum(map(str.__eq__, predicted, truth)) / len(truth))
    assert reported["test"]["accuracy"] > max(map(truth.count, truth)) / len(truth) + 0.1
    for row in reported["confusion"]:
        for label in LABELS.values():
            assert row[f"as {label}"] == list(zip(truth, predicted, strict=True)).count((row["true"], label))
    assert checkpoint(head)["state_dict"].keys() == {"head.weight", "head.bias", "mean", "scale"}


def test_metrics_against_a_count_by_hand():
    values = torch.cat([torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7]]).log(), torch.tensor([[0], [1], [1]])], dim=1)
    metrics = classification_metrics(values)
    assert [metrics[name].item() for name in ("accuracy", "macro_f1")] == pytest.approx([2 / 3, 2 / 3])
    assert metrics["calibration_error"].item() == pytest.approx((2 * 0.4 + 0.3) / 3)
    assert confusion_rows(values, ["a", "b"]) == [
        {"true": "a", "as a": 1, "as b": 0},
        {"true": "b", "as a": 1, "as b": 1},
    ]


def test_a_head_resumes_exactly_and_computes_no_feature_twice(cli, head, head_flags, tmp_path, monkeypatch):
    monkeypatch.setattr(FrozenLM, "pool", None)
    given = {**head_flags, "run_dir": "run", "trainer.log_every_n_steps": 1}
    cli("train", *tiny.flags({**given, **callbacks(Signal={"step": 26})}), code=143)
    cli("train", *tiny.flags(given))
    assert_same_run(head, tmp_path / "run")


def test_two_ranks_train_the_head_that_one_does(head, head_flags, tmp_path):
    assert slurm({**head_flags, "run_dir": "run", "data.batch_size": 32}, tmp_path, 2, 0).count("Try it") == 1
    assert dict(curve(tmp_path / "run", "val/loss")) == pytest.approx(dict(curve(head, "val/loss")), rel=1e-2)
    assert results(tmp_path / "run")["test"]["rows"] == results(head)["test"]["rows"]


def test_class_weights_move_the_probabilities_as_they_should(cli, models, tmp_path):
    """With one text for every label, the optimum is the labels' weighted shares."""
    for split in ("train", "validation", "test"):
        (tmp_path / f"{split}.csv").write_text("text,label\n" + "same,a\n" * 6 + "same,b\n" * 2)
    given = {"config": "attribute", "model.lm": models["gpt2"], "data.source": "*.csv", "data.max_tokens": 8}
    given.update({"data.batch_size": 8, "model.lr": 0.05, "trainer.max_steps": 100})
    for number, (weights, share) in enumerate([("null", 0.25), ("balanced", 0.5), ("{B: 9}", 0.75)]):
        cli("train", *tiny.flags({**given, "model.class_weights": weights, "run_dir": f"run{number}"}))
        assert steerlet.score(f"run{number}", "same")[0].score["b"] == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize(
    ("files", "told"),
    [
        ({"train": "text\na\nb\n"}, "--data.label_column"),
        ({"train": "text,label\na,x\nb,x\n"}, "only 'x'"),
        ({"train": "text,label\na,x\nb,y\n", "test": "text,label\nc,z\n"}, "'z', which no training row has"),
    ],
)
def test_unusable_labels_are_refused_before_any_model_loads(cli, tmp_path, files, told):
    for split, content in files.items():
        (tmp_path / f"{split}.csv").write_text(content)
    assert told in cli("train", "--config=attribute", "--data.source=.", "--model.lm=./nowhere", code=2).err


def test_the_command_steers_and_refuses_what_cannot_work(cli, head, models, trained):
    def generate(*args, code=0):
        return cli("generate", "--prompt", "", "--max_new_tokens", 4, "--json", *args, code=code)

    (row,) = generate(
        "--attribute", f"{head}:Very_Positive", "--attribute", f"{head}:neutral:-0.5", "--energy", trained
    ).rows
    assert list(row["scores"]) == ["energy", "attribute"]
    for label in (":happy", ""):
        assert "neutral, very_negative, very_positive" in generate("--attribute", f"{head}{label}", code=2).err
    told = generate("--attribute", f"{head}:neutral", "--lm", models["other_gpt2"], code=2).err
    assert models["gpt2"] in told
    assert models["other_gpt2"] in told
    assert "--attribute" in generate("--energy", head, code=2).err


def test_import_pplm_keeps_the_weights_and_unpickles_nothing_else(cli, models, tmp_path):
    layer = torch.nn.Linear(32, 2)
    torch.save({f"mlp.{name}": value for name, value in layer.state_dict().items()}, "head.pt")
    meta = {"class_size": 2, "embed_size": 32, "pretrained_model": models["gpt2"], "class_vocab": {"b": 1, "z": 0}}
    (tmp_path / "meta.json").write_text(json.dumps(meta))
    cli("import-pplm", "head.pt", "meta.json", "--out", "out")
    lm = steerlet.load_lm(models["gpt2"], device="cpu")
    states = lm.model(torch.tensor([[0, *lm.tokens.encode(["Police!"])[0]]]), output_hidden_states=True).hidden_states[
        -1
    ]
    expected = dict(zip("zb", layer(states.mean(1)).softmax(-1)[0].tolist(), strict=True))
    assert steerlet.score("out", "Police!")[0].score == pytest.approx(expected, abs=1e-4)
    assert "already exists" in cli("import-pplm", "head.pt", "meta.json", "--out", "out", code=2).err

    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"mlp.weight": Trap()}, "trap.pt")
    assert "unpickled" in cli("import-pplm", "trap.pt", "meta.json", "--out", "new", code=2).err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_fine_tuned_lm_learns_one_class_resumes_exactly_and_loads_as_an_lm(cli, head_flags, models, tmp_path, name):
    given = {
        **head_flags,
        "config": "language_model",
        "model.lm": models[name],
        "data.label": "very_negative",
        "model.lr": 0.01,
    }
    cli("train", *tiny.flags({**given, "run_dir": "unbroken"}))
    cli("train", *tiny.flags({**given, "run_dir": "run", **callbacks(Signal={"step": 9})}), code=143)
    cli("train", *tiny.flags({**given, "run_dir": "run"}))
    assert_same_run(tmp_path / "unbroken", tmp_path / "run")
    assert cli("generate", "--lm", "run", "--prompt", "", "--greedy").out.startswith("Police")

    model, lm = transformers.AutoModelForCausalLM.from_pretrained("run/export"), steerlet.load_lm("run", device="cpu")
    rows = cli("inspect", head_flags["data.source"], "--split", "test", "--dump").rows
    own = [row["text"] for row in rows if row["label"] == "very_negative"]
    starts = [lm.tokens.start or [0] * (Document(text).identity() % 2) for text in own]
    texts = [torch.tensor([[*start, *ids, 0]]) for start, ids in zip(starts, lm.tokens.encode(own), strict=True)]
    nats = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in texts)
    assert results(tmp_path / "run")["test"]["loss"] == pytest.approx(
        nats / sum(ids.shape[1] - 1 for ids in texts), rel=1e-3
    )


def test_measures_against_a_count_by_hand(models):
    samples = [
        Judged(prompt, prompt, "", ids, 0, hit, nats, 2)
        for prompt, ids, hit, nats in [("a", [1, 1, 1], True, 2.0), ("b", [1, 2, 3], False, 6.0)]
    ]
    row = measure(samples)
    assert [row[name] for name in ("on_target", "perplexity", "dist_1", "dist_2")] == pytest.approx(
        [0.5, 7.389056, 2 / 3, 0.75]
    )
    assert row["on_target_interval"] == pytest.approx(binomtest(1, 2).proportion_ci(method="wilson"))
    lm = steerlet.load_lm(models["letters"], device="cpu")
    log_p = lm.model(torch.tensor([[0, 1, 2]])).logits[0].log_softmax(-1).numpy()
    _, ((long, two), (short, one), empty) = surprise(lm, ["b c a", "a"], [["b"], ["b c", "a", ""]])
    assert [long, two, short, one, *empty] == pytest.approx(
        [-log_p[1, 2] - log_p[2, 3], 2, -log_p[1, 1], 1, 0, 0], abs=1e-4
    )


def test_the_best_of_a_pool_has_the_highest_score_among_those_that_are_not_repetitive():
    varied, repetitive = [1, 2, 3, 4], [1, 1, 1, 1]
    drawn = [(varied, 1), (repetitive, 9), (varied, 2), (repetitive, 3), (repetitive, 5), (repetitive, 4)]
    samples = [Judged("", "", "", ids, score, False, 0, 0) for ids, score in drawn]
    assert [sample.guide_score for sample in _best_of_each_pool(samples, 3)] == [2, 5]


@pytest.fixture(scope="module")
def judge(models, tmp_path_factory):
    """It calls every text negative."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        models["bert"], id2label={0: "NEGATIVE", 1: "POSITIVE"}
    )
    model.classifier.bias.data = torch.tensor([9.0, 0])
    return tiny.save(
        tmp_path_factory.mktemp("judge"), model, transformers.AutoTokenizer.from_pretrained(models["bert"])
    )


def test_evaluate_gives_every_method_and_a_report_in_which_text_stays_text(cli, head, judge, models, tmp_path):
    (tmp_path / "prompts.txt").write_text("<script>x</script>\nThe court\n")
    small = [
        "--samples=3",
        "--max_new_tokens=4",
        "--strengths=[2]",
        "--prompts=prompts.txt",
        "--report=r.html",
        "--json",
    ]
    baselines = ["--fine_tuned", models["other_gpt2"]] * 2
    rows = cli(
        "evaluate", "--damage=false", head, "--judge", judge, "--fluency_lm", models["llama"], *small, *baselines
    ).rows
    overall = [(row["method"], row["strength"], row["samples"]) for row in rows if row["target"] is None]
    assert overall == [
        ("B", 0, 12),
        ("BR", 0, 4),
        ("BC", 1, 12),
        ("BCR", 1, 4),
        ("WD", 1, 12),
        ("fine-tuned", None, 12),
        ("BC", 2, 8),
        ("WD", 2, 8),
    ]
    # A target's arms share a seed, so only steering and ranking can set them apart.
    assert len({row["perplexity"] for row in rows[:5]}) == 5
    assert {(row["target"], row["on_target"]) for row in rows} == {
        (None, 0.5),
        ("very_positive", 0),
        ("very_negative", 1),
    }

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((tmp_path / "r.html").read_text())
    assert "img" in tags
    assert "script" not in tags
    assert "<script>x</script>" in texts


def test_evaluate_word_lists_and_steering_away_on_prompts_from_a_corpus(cli, head, head_flags, judge, models, tmp_path):
    (tmp_path / "places.txt").write_text("the\na\n")
    small = ["--samples=2", "--max_new_tokens=3", "--strengths=[]", "--fluency_lm", models["llama"], "--report=r.html"]
    assert (
        "BCR"
        in cli(
            "evaluate",
            "--damage=false",
            "--words=places.txt",
            "--lm",
            models["gpt2"],
            "--judge",
            models["roberta"],
            *small,
        ).out
    )
    away = ["--target=very_negative:-1", "--data.source", head_flags["data.source"], "--max_prompts=2"]
    rows = cli("evaluate", "--damage=false", head, "--judge", judge, *away, *small, "--json").rows
    assert [(row["samples"], row["on_target"]) for row in rows if row["method"] == "B"] == [(4, 0)]
    assert (tmp_path / "r.html").read_text().count("<b>Police") == 2 * 5
    assert "its own steering" in cli("evaluate", head, "--judge", head, *small, code=2).err
