"""Plans on a frozen LM: an encoder chooses among its sentences."""

import itertools
import math
from collections import Counter

import pytest
import tiny
import torch

import steerlet
from steerlet.guides.time_control.bridge import Dynamics
from steerlet.guides.time_control.overlap import consensus
from steerlet.lm.frozen import FrozenLM
from steerlet.tokenization.tokens import Tokens

FIRST, LAST = "The mayor praised the bridge.", "A farmer denied two schools."
WORDS = [tiny.END, "Police", "Farmers", "Stop."]


@pytest.fixture(scope="module")
def plan(encoder):
    return steerlet.load(encoder, device="cpu")


@pytest.fixture(scope="module")
def writer():
    """Its sentences can be enumerated. Any other word in a prompt is read as BOS."""
    tokenizer = tiny.word_tokenizer(WORDS, bos_token=tiny.END, eos_token=tiny.END, chat_template=tiny.CHAT)
    return FrozenLM(tiny.causal_model("gpt2", len(WORDS), seed=2, scale=0.1), Tokens(tokenizer), "words")


def sentences(sample):
    return sample.sections[0]["sentences"]


def test_the_law_of_a_latent_is_that_of_drawn_plans():
    torch.manual_seed(0)
    dynamics = Dynamics.of([torch.randn(1, 2) * 3 + torch.randn(6, 2).cumsum(0) + 1 for _ in range(40)])
    normals = torch.randn(6000, 7, 2, dtype=torch.float64)
    drawn = torch.stack([dynamics.bridge(*dynamics.ends(x[:2].flatten(), None, None), x[2:]) for x in normals])
    for place, known in [(0, ()), (0, (5,)), (2, (0, 1)), (5, (0, 4)), (2, (0, 1, 3, 5))]:
        given = torch.cat([torch.ones(len(drawn), 1), drawn[:, list(known)].flatten(1)], dim=1)
        fitted = given @ torch.linalg.lstsq(given, drawn[:, place]).solution
        law = dynamics.law(place, 6, {at: drawn[0, at] for at in known})
        torch.testing.assert_close(law.mean, fitted[0], atol=0.15, rtol=0)
        torch.testing.assert_close(law.covariance_matrix, (drawn[:, place] - fitted).T.cov(), atol=0.2, rtol=0.08)


def test_the_choice_among_sentences_against_exact_enumeration(plan, writer):
    """Between two given sentences, the densest latent is the nearest to their midpoint under Σ."""
    context, chances = writer.tokens.context(writer.tokens.encode([FIRST])[0]), {}
    for ids in ([*start, 3] for size in range(3) for start in itertools.product((1, 2), repeat=size)):
        logits = writer.model(torch.tensor([context + ids])).logits[0, -len(ids) - 1 : -1, 1:].double()
        chances[" ".join(WORDS[i] for i in ids)] = float(
            logits.softmax(-1)[range(len(ids)), [i - 1 for i in ids]].prod()
        )
    gaps = (plan.encode(list(chances)) - plan.encode([FIRST, LAST]).mean(0)).double()
    distances = dict(zip(chances, (gaps @ plan.dynamics.sigma.inverse() * gaps).sum(1).tolist(), strict=True))
    left, exact = 1.0, Counter()
    for sentence in sorted(chances, key=distances.get):
        exact[sentence], left = left**3 - (left - chances[sentence]) ** 3, left - chances[sentence]
    exact["…"] = left**3
    options = {"sentences": 3, "last": LAST, "candidates": 3, "max_new_tokens": 3, "top_k": 0}
    samples = steerlet.generate(FIRST, plan=plan, lm=writer, samples=600, **options)
    seen = Counter(sentences(sample)[1] if sample.ended else "…" for sample in samples)
    assert sum(abs(seen[key] / 600 - exact[key]) for key in seen.keys() | exact.keys()) / 2 < 0.06
    assert sum(abs(chances[key] - exact[key]) for key in chances) / 2 > 0.2


@pytest.mark.parametrize("chat", [False, True])
def test_a_document_has_its_sentences_and_its_ending_whatever_the_batch(plan, writer, chat):
    options = {
        "plan": plan,
        "lm": writer,
        "sentences": 5,
        "last": LAST,
        "chat": chat,
        "max_new_tokens": 9,
        "samples": 2,
    }
    samples = steerlet.generate([FIRST, "Police Farmers"], **options)
    assert [x.text for x in samples] == [
        x.text for x in steerlet.generate([FIRST, "Police Farmers"], **options, batch_size=5)
    ]
    assert len({sample.text for sample in samples}) > 2
    for sample in samples:
        assert (len(sentences(sample)), sentences(sample)[-1]) == (5, LAST)
        assert sample.document == sample.prompt * (not chat) + sample.text == " ".join(sentences(sample))
    assert len(set(sentences(samples[0]))) == 5


def test_a_blank_a_ban_a_stop_and_more_text_than_the_context_holds(plan, writer):
    given = {"plan": plan, "lm": writer, "max_new_tokens": 8, "candidates": 4}
    (filled,) = steerlet.infill(f"{FIRST} ___ {LAST}", **given)
    assert sentences(filled) == [FIRST, filled.text, LAST]
    (long,) = steerlet.generate(FIRST, sentences=100, ban=["police"], **given)
    assert (len(sentences(long)), len(long.token_ids) > writer.limit, "Police" in long.text) == (100, True, False)
    (whole,), (stopped,) = (steerlet.generate(FIRST, sentences=6, **given, **x) for x in ({}, {"stop": "Police"}))
    assert whole.text.startswith(stopped.text + "Police")
    pieces = steerlet.stream_text(FIRST, sentences=6, **given)
    assert [piece.text for piece in pieces] == [whole.text]


def test_consensus_against_a_sum_by_hand():
    found = consensus(["The cat sat.", "the cat", "A dog sat."], torch.tensor([0.0, 0.0, 5.0]))
    heavy = math.exp(3 / math.sqrt(2))  # The last one is that many deviations above the others.
    assert found.tolist() == pytest.approx([(4 / 5 + heavy / 3) / (1 + heavy), 4 / 5 / (1 + heavy), 1 / 6])


def test_the_command_and_its_mistakes(cli, encoder):
    given = ["generate", "--plan", encoder, "--max_new_tokens=4", "--candidates=2"]
    (row,) = cli(*given, "--sentences=2", "--json").rows
    assert len(row["sections"][0]["sentences"]) == 2
    assert "add --infill" in cli(*given, "--sentences=4", f"--prompt={FIRST} ___ {LAST}").err
    for flags, told in [
        (["--force_length"], "need a decoder"),
        (["--resample=smc"], "whole sentences"),
        (["--infill", "--prompt=No blank."], "___"),
        (["--infill", "--prompt=A. ___", "--batch_size=1"], "Raise --batch_size"),
        (["--sentences=1", "--prompt", FIRST, "--last", LAST], "Raise --sentences"),
    ]:
        assert told in cli(*given, *flags, code=2).err


@pytest.mark.parametrize(
    ("prompt", "unwanted", "wanted"),
    [
        ("He was eating.", ["He was eating, too.", "HE was—eating!", "“He was eating.”"], "He was full."),
        ("Stop.", ["Stop!"], "Go."),
        ("He didn't eat.", ["He didn’t eat much."], "He didn't sleep."),
        ("वह किताब पढ़ता.", ["वह किताब पढ़ता!"], "वह किताब लिखता."),
        ("It rained.", ['He said "Go.', "He said “Go."], 'He said "Go."'),
        ('He said "Go. Run.', ["Run!"], 'Now."'),
    ],
)
def test_an_echo_or_an_open_quotation_comes_last(plan, prompt, unwanted, wanted):
    words = [tiny.END, *unwanted, wanted]
    tokenizer = tiny.word_tokenizer(words, bos_token=tiny.END, eos_token=tiny.END)
    lm = FrozenLM(tiny.causal_model("gpt2", len(words), seed=2, scale=0.01), Tokens(tokenizer), "sentences")
    count = len(plan.splitter.pieces(prompt)) + 1
    given = {"plan": (plan, 0), "pick": "draw", "lm": lm, "sentences": count, "max_new_tokens": 1, "samples": 16}
    for candidates, expected in ((1, {*unwanted, wanted}), (48, {wanted})):
        assert {x.text.strip() for x in steerlet.generate(prompt, candidates=candidates, **given)} == expected
