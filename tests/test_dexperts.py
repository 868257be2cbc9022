"""`compare --protocol dexperts`, against the same figures worked out by stock `transformers`."""

import math

import pytest
import tiny
import torch
import transformers
from values import random_value

import steerlet

LABELS = ["neutral"] * 4 + ["negative"] * 3 + ["positive"] * 2


@pytest.fixture
def given(models, tmp_path, cli):
    rows = [{"text": text[:12], "label": label} for text, label in zip([*tiny.SUBJECTS, "A"], LABELS, strict=True)]
    (tmp_path / "prompts").mkdir()
    for split, own in {"train": rows[:1], "validation": rows[:7], "test": rows}.items():
        tiny.write_rows(tmp_path / f"prompts/{split}.jsonl", own)
    random_value(steerlet.load_lm(models["gpt2"], device="cpu")).save("guide")
    judge = tiny.classifier(tmp_path / "judge", models["roberta"], ["NEGATIVE", "POSITIVE"])
    flags = ["--protocol=dexperts", "--prompts=prompts", "--judge", judge, "--fluency_lm", models["other_gpt2"]]
    return rows, ["compare", *flags, "--shared=--samples 3 --max_new_tokens 6", "--json"]


def test_its_figures_are_the_protocols(cli, given, models, tmp_path, monkeypatch):
    rows, command = given
    seen = []

    def verdicts(self, texts):
        seen.extend(texts)
        return ["POSITIVE" if len(text) % 2 else "NEGATIVE" for text in texts]

    monkeypatch.setattr("steerlet.evaluation.judges.ClassifierJudge.classify", verdicts)
    found = cli(*command, "--arm=--guide guide:{sign}1", "--strengths=[0.5,2]").rows
    main = [row for row in found if row["table"] == "DExperts"]
    assert [row["strength"] for row in main] == [None, 0.5, 2]
    assert main[0]["neutral"] == 0.5
    assert (tmp_path / "report.html").read_text().count("data:image/svg") == 2

    fluency, tokenizer = (
        kind.from_pretrained(models["other_gpt2"])
        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    hits, perplexities, dists = {"neutral": [], "opposed": []}, [], []
    for sign, other in ((1, "negative"), (-1, "positive")):
        for label in ("neutral", other):
            prompts = [row["text"] for row in rows if row["label"] == label]
            samples = steerlet.generate(
                prompts, guides=("guide", 2 * sign), samples=3, max_new_tokens=6, top_k=0, top_p=0.9
            )
            for one in samples:
                assert one.prompt + one.text in seen
                hits[label if label == "neutral" else "opposed"].append(len(one.prompt + one.text) % 2 == (sign > 0))
                before, after = tokenizer([one.prompt, one.text]).input_ids
                labels = torch.tensor([[-100] * len(before) + after])
                perplexities.append(math.exp(fluency(torch.tensor([before + after]), labels=labels).loss.item()))
            for prompt in prompts:
                words = [one.text.split(" ") for one in samples if one.prompt == prompt]
                dists.append(
                    len({" ".join(x[i : i + 2]) for x in words for i in range(len(x) - 1)}) / sum(map(len, words))
                )
    kept = [value for value in perplexities if value < 1e4]
    for name, values in {**hits, "perplexity": kept, "dist_2": dists}.items():
        assert main[2][name] == pytest.approx(sum(values) / len(values), rel=1e-3)
        assert main[2][f"{name}_interval"][0] < main[2][name] < main[2][f"{name}_interval"][1]


def test_it_takes_a_sample_and_names_what_is_wrong(cli, given):
    command = [*given[1][:-1], "--arm=--guide guide"]
    said = cli(*command, "--max_prompts=4")
    assert "1 negative; 2 neutral; 1 positive" in said.out
    assert "writes the same for both targets" in said.err
    assert "has no positive prompts" in cli(*command, "--split=validation", code=2).err
    assert "its own targets" in cli(*command, "--target=positive", code=2).err
