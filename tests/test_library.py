"""The library around the methods: scorers of one's own, loaded models, chat, batches, comparisons and A/B sheets."""

import copy
import csv
import json
import math
import random
import shutil

import pytest
import safetensors.torch
import tiny
import torch
import transformers
from exact import distance, enumerate_lm, tilted
from store_runs import HOME

import steerlet
from steerlet.api import generator
from steerlet.data.words import WordList
from steerlet.evaluation.shading import shaded


def test_a_function_is_an_energy_with_a_weight(models):
    lm = steerlet.load_lm(models["letters"], device="cpu")
    joint, _ = tilted(enumerate_lm(lm, 2), lambda ids: -1.5 * ids.count(2))

    def bees(prompt, text):
        return text.count("b")

    samples = steerlet.generate(
        "a b", lm=lm, scorer=(bees, -1.5), samples=800, candidates=16, top_k=0, max_new_tokens=2, batch_size=4096
    )
    assert distance(samples, joint) < 0.07 < distance(samples, enumerate_lm(lm, 2))
    assert all(sample.scores == {"bees": sample.token_ids.count(2)} for sample in samples)


def test_a_classifier_is_an_energy(cli, models, tmp_path):
    labels = {0: "bad", 1: "good"}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(models["bert"], id2label=labels).eval()
    model.classifier.weight.data.normal_(0, 5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["bert"])
    tiny.save(tmp_path / "judge", model, tokenizer)
    args = ["generate", "--lm", models["gpt2"], "--prompt=The mayor", "--max_new_tokens=6", "--json"]
    (row,) = cli(*args, "--scorer=judge:Good:2", "--pick=best").rows
    expected = model(torch.tensor([tokenizer.encode("The mayor" + row["text"])])).logits.log_softmax(-1)[0, 1]
    assert row["scores"] == pytest.approx({"judge:Good": expected.item()}, abs=1e-4)
    assert "bad, good" in cli(*args, "--scorer=judge", code=2).err


class Scorer:
    def __init__(self, score):
        self.score = score


@pytest.mark.parametrize(
    ("score", "told"),
    [
        (lambda prompt, texts: [random.random() * 1e6 for _ in texts], "asked again"),
        (lambda prompt, texts: range(len(texts)), "another order"),
        (lambda prompt, texts: [len(texts)] * len(texts), "alone"),
        (lambda prompt, texts: [0], "1 scores for 5"),
        (lambda prompt, texts: [math.nan] * len(texts), "NaN"),
        (lambda prompt, texts: None, "a number"),
    ],
)
def test_the_contract_check_names_what_is_broken(score, told):
    steerlet.check_scorer(Scorer(lambda prompt, texts: [len(text) or -math.inf for text in texts]))
    with pytest.raises(steerlet.UserError, match=told):
        steerlet.check_scorer(Scorer(score))


def test_a_loaded_model_is_steered_and_left_as_it_was(models):
    model = transformers.AutoModelForCausalLM.from_pretrained(models["gpt2"]).train()
    tokenizer, before = transformers.AutoTokenizer.from_pretrained(models["gpt2"]), copy.deepcopy(model.state_dict())
    options = {"words": WordList("some", ("the",)), "max_new_tokens": 5, "device": "cpu"}
    own = steerlet.generate("A", lm=steerlet.load_lm(model, tokenizer=tokenizer), **options)
    assert own == steerlet.generate("A", lm=models["gpt2"], **options)
    assert all(module.training for module in model.modules())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_chat_uses_the_template_and_the_users_text_stays_text(models):
    lm = steerlet.load_lm(models["gpt2"])
    with pytest.raises(steerlet.UserError, match="no chat template"):
        steerlet.generate("A", lm=lm, chat=True)
    tokenizer = lm.tokens.tokenizer
    tokenizer.chat_template = "{{ bos_token }}A witness {{ messages[0].content }}.{{ eos_token }} Police"
    plain, sly = generator(lm=lm, chat=True, max_new_tokens=2).prompts(["denied", tiny.END])
    whole = tokenizer.apply_chat_template([{"role": "user", "content": "denied"}], tokenize=False)
    assert plain.ids == tokenizer.encode(whole, add_special_tokens=False)
    assert sly.ids.count(0) == 2


def test_a_batch_goes_on_after_a_kill_and_its_shards_add_up(cli, models, tmp_path):
    (tmp_path / "prompts.txt").write_text("".join(f"Prompt {n}\n" for n in range(7)))
    args = ["generate", "--lm", models["gpt2"], "--prompts=prompts.txt", "--samples=2", "--max_new_tokens=4"]
    cli(*args, "--out=all.jsonl")
    path = tmp_path / "all.jsonl"
    whole = path.read_bytes()
    assert [json.loads(line)["row"] for line in whole.splitlines()] == sorted(list(range(7)) * 2)
    path.write_bytes(whole[: len(b"".join(whole.splitlines(keepends=True)[:5])) + 9])
    assert "2 of 7 prompts" in cli(*args, "--out=all.jsonl", "--batch_size=3").err
    assert "No prompt is left" in cli(*args, "--out=all.jsonl").err
    assert "something else" in cli(*args, "--out=all.jsonl", "--seed=1", code=2).err
    assert "something else" in cli(*args, "--out=prompts.txt", code=2).err
    assert path.read_bytes() == whole
    for shard in (1, 2, 3):
        cli(*args, f"--out={shard}.jsonl", f"--shard={shard}/3")
    assert b"".join((tmp_path / f"{shard}.jsonl").read_bytes() for shard in (1, 2, 3)) == whole
    assert "I/N" in cli(*args, "--shard=0/3", code=2).err


@pytest.mark.parametrize(
    ("flag", "file"),
    [
        ("--energy=energy", "energy/export/weights.safetensors"),
        ("--attribute=attribute:odd", "attribute/export/weights.safetensors"),
        ("--coherence=bridge_encoder", "bridge_encoder/export/weights.safetensors"),
        ("--scorer=judge:LABEL_1", "judge/model.safetensors"),
    ],
)
def test_a_batch_does_not_go_on_under_a_retrained_ranker(cli, models, tmp_path, flag, file):
    shutil.copytree(HOME, tmp_path, dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["roberta"])
    config = transformers.RobertaConfig(vocab_size=len(tokenizer), **tiny.SIZES)
    tiny.save(tmp_path / "judge", transformers.RobertaForSequenceClassification(config), tokenizer)
    (tmp_path / "prompts.txt").write_text("One\nTwo\n")
    args = ["generate", "--lm", models["gpt2"], flag, "--candidates=2", "--max_new_tokens=2", "--prompts=prompts.txt"]
    cli(*args, "--out=out.jsonl")
    path = tmp_path / "out.jsonl"
    whole = path.read_bytes()
    first = whole.splitlines(keepends=True)[0]

    path.write_bytes(first)
    cli(*args, "--out=out.jsonl")
    assert path.read_bytes() == whole

    path.write_bytes(first)
    weights = {name: values * 2 for name, values in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(weights, "doubled")
    shutil.move("doubled", file)
    assert "has changed" in cli(*args, "--out=out.jsonl", code=2).err
    assert path.read_bytes() == first


def test_compare_gives_a_row_for_each_arm_and_strength(cli, models, trained, tmp_path):
    (tmp_path / "prompts.txt").write_text("<b onclick=x>\nThe court\n")
    (tmp_path / "list.txt").write_text("the\na\n")
    arms = ["--arm", "--words list.txt", "--arm", f"--energy {trained} --candidates 2", "--strengths=[1,2]"]
    judges = ["--topic=bridge", "--judge", models["roberta"], "--fluency_lm", models["llama"]]
    shared = f"--lm {models['gpt2']} --samples 2 --max_new_tokens 5"
    rows = cli("compare", "--damage=false", "--prompts=prompts.txt", *arms, "--shared", shared, *judges, "--json").rows
    assert [(row["method"].split()[0], row["strength"], row["samples"]) for row in rows] == [
        ("plain", None, 4),
        ("words", 1, 4),
        ("words", 2, 4),
        ("energy", None, 4),
    ]
    page = (tmp_path / "report.html").read_text()
    assert "<b onclick" not in page
    assert " nats" in page


def test_shading_is_the_log_ratio_of_the_steered_and_plain_probabilities(models):
    """Weighted decoding raises a list's words, and lowers every other token alike."""
    writer = generator(
        lm=models["gpt2"], words=WordList("some", ("the",)), method="weighted", greedy=True, max_new_tokens=3
    )
    (sample,) = writer.generate("A")
    pieces = shaded(writer, sample.prompt, sample)
    assert "".join(text for text, _ in pieces) == sample.text
    assert pieces[0][0] == " the"
    assert pieces[0][1] > 1
    assert pieces[1][1] == pytest.approx(0, abs=1e-4)


@pytest.fixture
def sheet(cli, tmp_path):
    for name in ("ours", "theirs"):
        tiny.write_rows(
            tmp_path / f"{name}.jsonl", [{"prompt": f"={n}+1", "text": f' {name}, "é"\n{n}'} for n in range(14)]
        )
    cli("sheet", "ours.jsonl", "theirs.jsonl")
    with (tmp_path / "sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save(rows, encoding="utf-8", delimiter=","):
    with open("sheet.csv", "w", encoding=encoding, newline="") as file:  # noqa: PTH123
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def test_a_sheet_is_blind_balanced_and_tallied(cli, sheet):
    assert sum("ours" in row["A"] for row in sheet) == 7
    assert all(row["prompt"].startswith("'=") for row in sheet)
    assert [row["prompt"] for row in sheet] != [f"'={n}+1" for n in range(14)]
    for row, wanted in zip(sheet, ["ours"] * 9 + ["theirs"], strict=False):
        row["choice"] = " a" if wanted in row["A"] else "B"
    sheet[10]["choice"] = "Tie"
    for encoding, delimiter in [("utf-8", ","), ("utf-16", "\t"), ("utf-8-sig", ";")]:
        save(sheet[::-1], encoding, delimiter)
        (found,) = cli("tally", "sheet.csv", "--json").rows
        assert (found["wins"], found["ties"], found["unanswered"]) == ([9, 1], 1, 3)
    assert found["p_value"] == pytest.approx(22 / 1024)
    assert found["rate_interval"] == pytest.approx([0.5958, 0.9821], abs=1e-4)
    assert "already exists" in cli("sheet", "ours.jsonl", "theirs.jsonl", code=2).err


def test_a_sheet_that_cannot_be_counted_says_why(cli, sheet, tmp_path):
    assert "does not exist" in cli("tally", "sheet.csv", "--key=lost.json", code=2).err
    assert "is a key" in cli("tally", "sheet.key.json", code=2).err
    (tmp_path / "prompts.txt").write_text("".join(f"={n}+1\n" for n in range(14)))
    assert "no samples" in cli("sheet", "ours.jsonl", "prompts.txt", "--out=2.csv", code=2).err
    assert "14 of 14 pairs" in cli("sheet", "ours.jsonl", "ours.jsonl", "--out=2.csv").err
    assert "no preference yet" in cli("tally", "sheet.csv", code=2).err
    for rows, told in [([{**sheet[0], "choice": "left"}], "'left'"), ([{**sheet[0], "choice": "A"}] * 2, "twice")]:
        save(rows)
        assert told in cli("tally", "sheet.csv", code=2).err
