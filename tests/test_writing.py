"""Energies for writing: blind to formatting, and used with the sampler of their negatives."""

import math
from dataclasses import asdict

import pytest
import tiny
import torch
from jobs import assert_same_run
from probes import callbacks

import steerlet
from steerlet.guides.energy.formatting import marks, normalised, unformatted
from steerlet.guides.energy.nce import ranking_loss
from steerlet.lightning_modules.energy import ResidualEnergy
from steerlet.models.settings import Sampling

OTHER_SAMPLER = "faults of another sampler"


def build(models, network="lexical", for_writing=True):
    torch.manual_seed(0)
    module = ResidualEnergy(models["gpt2"], network, models["roberta"], for_writing=for_writing)
    module.set_task(prefix_tokens=30, continuation_tokens=40, negatives=asdict(Sampling(0.8, 3)))
    module.network.projection.weight.data.normal_()
    return module.eval()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("“It’s late,” he said.\n\nNo — wait…", " It s late, he said. No wait..."),
        ('"It\'s late," he said.\nNo -- wait...\n', " It s late, he said. No wait..."),
        ("a\u200f \ufffd well-read (5%) - café", "a well-read (5%) café"),
        ("天气很好。\n走吧！", "天气很好。 走吧!"),
    ],
)
def test_normalised_text(text, expected):
    assert normalised(text) == expected == normalised(expected)


@pytest.mark.parametrize("network", ["lexical", "light", "causal", "bidirectional"])
def test_formatting_changes_no_score_in_training_or_in_use(models, network):
    module = build(models, network)
    encode = module.tokens.encode
    prefixes = encode(["The mayor said:\n\n", "The mayor said:"])
    texts = encode(["“Police came.”\n\nA farmer", ' "Police came." A farmer', " Police left. A farmer", "\n\n"])
    groups = [[texts[0], texts[2], texts[3]], [[*texts[1], module.tokens.eos], texts[2], [module.tokens.eos]]]
    used = module.guide().weigh(module.tokens, prefixes, groups)
    torch.testing.assert_close(used[0], used[1], atol=1e-4, rtol=0)
    assert abs(used[0, 0] - used[0, 1]) > 1e-3
    batch = {"prefixes": prefixes, "real": [x[0] for x in groups], "negatives": [x[1:] for x in groups]}
    torch.testing.assert_close(module(batch).detach().double(), used)


def test_a_loop_of_line_breaks_counts_as_repetition_and_a_blank_line_does_not(models):
    tokens = build(models).tokens
    text, (line_break,) = tokens.encode([" Police left.", "\n"])
    _, (found,) = unformatted(tokens, [text], [[text + [line_break] * count for count in (0, 3, 9)]])
    assert found == [text, text, text + [0] * 6]


def test_the_lexical_experts_against_counts_by_hand(models):
    network = build(models).network
    network.window, network.from_counts.weight.data = 8, 10.0 ** torch.arange(11)[None].double()
    network.from_counts.register_forward_pre_hook(lambda _, given: given[0].double())
    far = [1, 2, 3, *range(10, 40), 4]
    words, counts = network.experts([far], [[[1, 2, 3, 4, 5], [5], [4, 4]]])[:, 0]
    # From the last digit: repeated n-grams for n = 1 to 4, the near ones, and what is lacking of 2, 4 and 6 tokens.
    assert (counts / 2).tolist() == [100_0001_0124, 531_0000_0000, 420_0012_0012]
    assert words[0].item() == pytest.approx(words[1].item(), abs=1e-5)
    assert words[2] == 0 != words[1]


def test_the_optimum_of_the_ranking_loss_is_the_log_ratio():
    real, sampled = torch.tensor([0] * 6 + [1] * 3 + [2]), torch.tensor([0, 1, 2, 2])
    s = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.SGD([s], lr=3)
    for _ in range(200):
        optimizer.zero_grad()
        ranking_loss(s[torch.cartesian_prod(real, sampled, sampled)]).backward()
        optimizer.step()
    assert (s[:2] - s[2]).tolist() == pytest.approx([math.log(2.4 / 0.2), math.log(1.2 / 0.2)], abs=1e-3)


def test_generate_samples_as_the_negatives_were_unless_told(cli, models):
    build(models).export("writing")
    build(models, for_writing=False).export("paper")
    given = ["generate", "--prompt=The", "--candidates=1", "--max_new_tokens=9"]
    own, usual = (cli(*given, "--lm", models["gpt2"], *x).out for x in (["--top_k=3", "--temperature=0.8"], []))
    assert own != usual
    said = cli(*given, "--energy=writing")
    assert (said.out, OTHER_SAMPLER in said.err) == (own, False)
    for flags in (["--energy=paper"], ["--energy=writing", "--top_k=10", "--temperature=1"]):
        said = cli(*given, *flags)
        assert (said.out, "Give --temperature 0.8 --top_k 3" in said.err) == (usual, True)
    cli(*given, "--energy=writing", "--out=a.jsonl")
    with open("a.jsonl", "w") as file:  # noqa: PTH123
        file.write("{")
    assert "something else" in cli(*given, "--energy=writing", "--out=a.jsonl", "--top_k=10", code=2).err


def test_the_recipe_learns_resumes_and_shows_the_control(cli, settings, tmp_path):
    given = {**settings, "data.continuation_tokens": 10, "data.reuse_span": 8, "model.lr": 0.01}
    flags = ["train", "--config=energy_writing", *tiny.flags(given)]
    cli(*flags, "--run_dir=run")
    cli(*flags, "--run_dir=broken", *tiny.flags(callbacks(Signal={"step": 3})), code=143)
    cli(*flags, "--run_dir=broken")
    assert_same_run(tmp_path / "run", tmp_path / "broken")
    rows = steerlet.evaluate("run", damage=False, prefixes=8, candidates=4)
    accuracy = {row["judge"]: row["pair_accuracy"] for row in rows if row["table"] == "Accuracy"}
    assert accuracy["The energy"] > 0.7
    assert "Formatting alone" in accuracy
    assert "every_prefix" in cli(*flags, "--model.every_prefix=true", code=2).err


def test_the_control_knows_a_corpus_by_its_blank_lines_which_normalising_hides(models, tmp_path):
    energy = build(models, for_writing=False).guide()
    source = tiny.write_jsonl(tmp_path / "a.jsonl", [text.replace(" ", "\n\n") * 3 for text in tiny.documents(200)])
    rows = steerlet.evaluate(energy, damage=False, source=source, prefixes=16, candidates=4, analysed_prefixes=0)
    assert next(row["pair_accuracy"] for row in rows if row.get("judge") == "Formatting alone") > 0.95
    (ids,) = energy.tokens.encode(["“It's late.”\n\nPolice\ncame"])
    assert marks(energy.tokens, [*ids, 0], 99) == {
        "blank line",
        "single line break",
        "non-ASCII",
        "straight quote",
        "EOS",
        "short",
    }
    assert not marks(energy.tokens, unformatted(energy.tokens, [[]], [[[*ids, 0]]])[1][0][0], 4)
