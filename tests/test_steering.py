"""PPLM and weighted decoding, against the authors' traces and a plain one-at-a-time version."""

import json
import math
import os
from pathlib import Path

import huggingface_hub
import pytest
import tiny
import torch
from plain_pplm import plain_pplm

import steerlet
from steerlet import Pplm
from steerlet.api import generator
from steerlet.data.words import WordList, read_words, topics
from steerlet.generation.diversity import is_varied
from steerlet.guides.pplm.budget import NATS_PER_STRENGTH
from steerlet.guides.pplm.head import Attribute, AttributeSpec
from steerlet.tokenization.tokens import Tokens

TRACES = json.loads((Path(__file__).parent / "pplm_traces.json").read_text())
WORDS, OTHER_WORDS = WordList("words", ("the", "a")), WordList("other", ("in", "on", "at", "The"))
PROMPTS = ["The mayor denied the old mill", "", "Police", "A"]


def sine_head(lm, scale=0.05):
    head = torch.nn.Linear(lm.width, 3)
    weight = scale * torch.sin(torch.arange(1, 4)[:, None] * torch.arange(1, lm.width + 1).float())
    head.load_state_dict({"weight": weight, "bias": torch.zeros(3)})
    return Attribute(head, AttributeSpec(lm.name, lm.fingerprint, ["0", "1", "2"], lm.width, 64), lm)


def started(lm, texts, tokens, **guides):
    """The state of a row for each text's ids."""
    contexts = [ids if ids[:1] == [lm.tokens.bos] else lm.tokens.context(ids) for ids in texts]
    return generator(lm=lm, **guides).resampler.start(steerlet.Batch(lm, contexts, [[()]] * len(contexts), tokens))


def greedy_distributions(lm, prompts, tokens, temperature=1.0, **guides):
    """The distribution that the sampler is given at each position, as [prompts, tokens, vocabulary]."""
    found = []
    with lm.running():
        state = started(lm, lm.tokens.encode(prompts, reads_special=True), tokens, temperature=temperature, **guides)
        for _ in range(tokens):
            found.append((state.logits() / temperature).softmax(-1))
            state.step(found[-1].argmax(-1))
    return torch.stack(found, dim=1)


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def lm(models, request):
    return steerlet.load_lm(models[request.param], device="cpu")


def downloaded(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        try:
            return steerlet.load_lm(name, device="cpu").name
        except steerlet.UserError:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"{name} cannot be downloaded")


@pytest.fixture(scope="module")
def distilgpt2():
    return steerlet.load_lm(downloaded(TRACES[0]["model"]), device="cpu")


@pytest.mark.parametrize("case", TRACES, ids=lambda case: case["name"])
def test_the_authors_traces(distilgpt2, case):
    settings = dict(case["settings"])
    top_k, temperature = settings.pop("top_k"), settings.pop("temperature")
    guides = {
        "words": [WordList("bag", tuple(bag)) for bag in case["bags"]],
        "attribute": [] if case["target_class"] is None else [(sine_head(distilgpt2), str(case["target_class"]))],
        "pplm": Pplm(**settings, window_side="first"),
    }
    prompt = f"<|endoftext|>{case['prompt']}"  # As the authors' program begins it
    top = greedy_distributions(distilgpt2, [prompt], len(case["greedy_ids"]), temperature, **guides)[0].topk(top_k)
    assert top.indices[:, 0].tolist() == case["greedy_ids"]
    assert top.indices[:, :5].tolist() == [step["ids"] for step in case["top5"]]
    expected = torch.tensor([step["probs"] for step in case["top5"]])
    torch.testing.assert_close((top.values / top.values.sum(-1, keepdim=True))[:, :5], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("bags", "heads", "changes"),
    [
        ([(WORDS, 1)], [], {}),
        ([(WORDS, 2), (OTHER_WORDS, -1)], [], {"window_length": 3, "decay": True, "kl_scale": 0.5}),
        ([], [(2, 1)], {"horizon_length": 3, "gamma": 1.0}),
        ([(WORDS, 0.5)], [(0, -2), (1, 1)], {"window_length": 2, "window_side": "first", "grad_length": 3}),
    ],
)
def test_a_batch_of_unequal_prompts_equals_the_plain_version(lm, bags, heads, changes):
    head, prompts, settings = sine_head(lm, 0.5), ["The mayor denied the old mill", "A"], Pplm(stepsize=0.1, **changes)
    guides = {"words": bags, "long_words": "rank", "attribute": [(head, str(label), weight) for label, weight in heads]}
    prompts = [tiny.END + prompt for prompt in prompts]  # The plain version needs two tokens.
    found = greedy_distributions(lm, prompts, 5, 0.8, pplm=settings, **guides)
    assert (found - greedy_distributions(lm, prompts, 5, 0.8, pplm=Pplm(stepsize=0), **guides)).abs().max() > 0.01
    ids = [(bag.ids[:, 0].tolist(), bag.weight) for bag in generator(lm=lm, **guides).guides[0].guide.bags.members]
    for prompt, row in zip(lm.tokens.encode(prompts, reads_special=True), found, strict=True):
        seen = []

        def choose(p, seen=seen):
            seen.append(p)
            return int(p.argmax())

        plain_pplm(lm.model, prompt, 5, settings, choose, ids, [(head.head, *h) for h in heads], 0.8)
        torch.testing.assert_close(row, torch.stack(seen), atol=3e-4, rtol=0)


@pytest.fixture(params=["words", "head", "weighted words", "weighted head"])
def guide(lm, request):
    chosen = {"words": WORDS} if "words" in request.param else {"attribute": (sine_head(lm, 0.5), "2")}
    return {**chosen, **({"method": "weighted"} if "weighted" in request.param else {})}


def test_strength_zero_is_the_plain_lm(lm, guide):
    plain, off, on = (
        [sample.token_ids for sample in steerlet.generate(PROMPTS, lm=lm, samples=2, max_new_tokens=8, **given)]
        for given in ({}, {**guide, "strength": 0}, guide)
    )
    assert plain == off != on


def test_batched_equals_single_with_empty_and_one_token_prompts(lm, guide):
    batched, single = (
        steerlet.generate(PROMPTS, lm=lm, samples=2, max_new_tokens=6, batch_size=size, **guide) for size in (64, 1)
    )
    assert [sample.token_ids for sample in batched] == [sample.token_ids for sample in single]


def test_a_strength_is_a_budget_of_kl_that_is_kept_and_used(lm, guide):
    for strength in (0.07, 1):
        steered = greedy_distributions(lm, PROMPTS[:1], 12, strength=strength, **guide)[0]
        text = torch.tensor([lm.tokens.context(lm.tokens.encode(PROMPTS[:1])[0]) + steered.argmax(-1).tolist()])
        plain = lm.model(text).logits[0, -13:-1].log_softmax(-1)
        spent = (steered * (steered.log() - plain)).nansum(-1).cumsum(0)
        allowed = strength * NATS_PER_STRENGTH * torch.arange(1, 13)
        assert (spent <= allowed + 1e-3).all()
        assert strength == 1 or (spent / allowed)[0 if "method" in guide else -1] > 0.2  # A list rests once it is used.


def test_steering_raises_the_guides_score(lm, guide):
    def score(strength):
        options = {"samples": 512, "max_new_tokens": 6, "batch_size": 512, "top_k": 0, "strength": strength}
        samples = steerlet.generate("The court", lm=lm, **guide, **options)
        return torch.tensor([sum(sample.scores.values()) for sample in samples])

    gains = score(2 / 3) - score(0)  # Half a nat a token. Far past that, a random LM is just scrambled.
    assert gains.mean() > 3 * gains.std() / len(gains) ** 0.5


@pytest.mark.parametrize("method", ["pplm", "weighted"])
def test_a_negative_weight_steers_away(lm, method):
    ids = generator(lm=lm, words=WORDS).guides[-1].guide.members[0].ids
    toward, away = (
        greedy_distributions(lm, PROMPTS[:1], 1, words=(WORDS, w), method=method)[0, 0, ids].sum() for w in (1, -1)
    )
    plain = lm.model(torch.tensor(lm.tokens.encode(PROMPTS[:1]))).logits[0, -1].softmax(-1)[ids].sum()
    assert toward > plain > away


def test_the_pooled_feature_is_the_same_in_training_and_in_generation(lm):
    texts = lm.tokens.encode(PROMPTS)
    stock = torch.cat(
        [lm.model(torch.tensor([[0, *ids]]), output_hidden_states=True).hidden_states[-1].mean(1) for ids in texts]
    )
    torch.testing.assert_close(lm.features(texts, 64), stock, atol=1e-4, rtol=0)

    # With all of the next token's probability on one token, PPLM's look-ahead is the feature of the longer text.
    with lm.running():
        state = started(
            lm, map(lm.tokens.after_bos, texts), 3, attribute=(sine_head(lm), "0"), pplm=Pplm(lookahead="embedding")
        )
        state.rows.advance()
        certain = torch.nn.functional.one_hot(torch.tensor([7] * 4), lm.model.config.vocab_size).float().log()
        ahead = state._pooled(state.rows.last_state, certain)
    torch.testing.assert_close(ahead, lm.features([[*ids, 7] for ids in texts], 64), atol=1e-4, rtol=0)


def test_a_tried_tokens_gain_is_what_the_head_makes_of_the_longer_text(lm):
    head, texts = sine_head(lm, 0.5), lm.tokens.encode(PROMPTS[:1])
    with lm.running():
        state = started(lm, map(lm.tokens.after_bos, texts), 3, attribute=(head, "1"))
        plain = state.rows.advance()
        gains = state.rows.gains(plain, state.targets.loss)[0]
    likeliest, tried = plain[0].topk(10)
    exact = head.log_probs([[*texts[0], token] for token in tried.tolist()])[:, 1] * (len(texts[0]) + 2)
    torch.testing.assert_close(gains[tried], exact - likeliest.softmax(0) @ exact, atol=2e-3, rtol=0)
    assert gains.count_nonzero() == 10


@pytest.mark.parametrize("method", ["pplm", "weighted"])
def test_a_list_rests_after_each_of_its_words(lm, method):
    ids = generator(lm=lm, words=WORDS).guides[-1].guide.members[0].ids
    steered = greedy_distributions(lm, ["A"], 14, words=(WORDS, 0.5), method=method, strength=2)[0]
    text = torch.tensor([lm.tokens.context(lm.tokens.encode(["A"])[0]) + steered.argmax(-1).tolist()])
    plain, first = lm.model(text).logits[0, -15:-1].softmax(-1), int(torch.isin(steered.argmax(-1), ids).nonzero()[0])
    is_plain = ((steered - plain).abs().amax(-1) < 1e-4).tolist()
    assert is_plain[first : first + 7] == [False, True, True, True, True, True, False]


def test_ranking_keeps_the_best_candidate_that_is_not_repetitive(lm):
    head = sine_head(lm, 0.5)

    def best(count, min_dist):
        options = {"strength": 0, "candidates": count, "min_dist": min_dist, "max_new_tokens": 12, "top_k": 3}
        return steerlet.generate(PROMPTS * 3, lm=lm, attribute=(head, "1"), **options)

    scores = [[sample.scores["attribute"] for sample in best(count, 0)] for count in (1, 4, 16)]
    assert all(a <= b + 1e-5 and b <= c + 1e-5 for a, b, c in zip(*scores, strict=True))
    assert sum(scores[0]) < sum(scores[2])
    unfiltered, filtered = (sum(is_varied(sample.token_ids, 0.97) for sample in best(16, least)) for least in (0, 0.97))
    assert unfiltered < filtered
    sample = best(4, 0)[0]
    text = lm.tokens.encode([sample.prompt])[0] + sample.token_ids
    assert sample.scores["attribute"] == pytest.approx(head.log_probs([text])[0, 1].item(), abs=1e-4)


def test_a_list_of_phrases_only_ranks_in_the_authors_way(models):
    options = {"lm": models["gpt2"], "max_new_tokens": 6, "top_k": 0}
    first = steerlet.generate("A", **options)[0].text
    phrases = WordList("phrases", (" ".join(first.lower().split()[:2]),))
    options["long_words"] = "rank"
    with pytest.raises(steerlet.UserError, match="--candidates"):
        steerlet.generate("A", words=phrases, **options)
    (best,) = steerlet.generate("A", words=phrases, candidates=3, min_dist=0, **options)
    assert (best.text, best.scores) == (first, {"words": pytest.approx(math.log(2))})


def test_word_lists_as_people_save_them(cli, models, tmp_path):
    (tmp_path / "list.txt").write_bytes("# Places\r\n the \r\n\r\na, the\r\nzebra  crossing\r\n".encode("utf-16"))
    assert read_words("list.txt").words == ("the", "a", "zebra crossing")
    given = ["--lm", models["gpt2"], "--prompt=A", "--words=list.txt:2", "--long_words=rank", "--max_new_tokens=3"]
    said = cli("generate", *given, "--json")
    assert "1 of the 3 words" in said.err
    assert "zebra crossing" in said.err
    assert list(said.rows[0]["scores"]) == ["words"]
    (tmp_path / "list.json").write_text('["rain",\n "wet snow"]')
    assert read_words("list.json").words == ("rain", "wet snow")
    (tmp_path / "list.csv").write_text("word,weight\nrain,2\n")
    with pytest.raises(steerlet.UserError, match="line 2"):
        read_words("list.csv")
    assert len(topics()) == 7
    assert all(len(read_words(topic).words) >= 35 for topic in topics())


def test_a_skeletons_sentences_stay_in_order_with_text_between(cli, models, tmp_path):
    fixed = ["The mayor slept.", "Police came.", "The end."]
    (tmp_path / "story.txt").write_text("\n".join(fixed))
    (tmp_path / "list.txt").write_text("the\n")
    args = ["--lm", models["gpt2"], "--skeleton", "story.txt", "--words", "list.txt", "--max_new_tokens", 5]
    stories = cli("generate", *args, "--samples", 2, "--json").rows
    for story in stories:
        first, second = story["gaps"]
        assert story["text"] == " ".join([fixed[0], first, fixed[1], second, fixed[2]])
    assert stories[0]["gaps"] != stories[1]["gaps"]


@pytest.mark.parametrize(
    ("args", "told"),
    [
        (["--words", "wether"], "weather"),
        (["--words", "long.txt", "--long_words", "rank"], "no word of the list 'long'"),
        (["--words", "empty.txt"], "holds no words"),
        (["--words", "weather:nan"], "weight"),
        (["--words", "weather", "--strength", "1", "--pplm.stepsize", "0.1"], "not both"),
        (["--words", "weather", "--strength", "-1"], "strength"),
        (["--words", "weather", "--pplm.gm_scale", "2"], "gm_scale"),
        (["--strength", "2"], "nothing to steer"),
    ],
)
def test_mistakes_exit_2(cli, models, tmp_path, args, told):
    (tmp_path / "long.txt").write_text("zebra\n")
    (tmp_path / "empty.txt").write_text("\n")
    assert told in cli("generate", "--lm", models["gpt2"], "--prompt", "A", *args, code=2).err


def test_pplm_runs_the_lm_as_it_is_by_default(models):
    """The LM is large enough that rounding its weights would save time."""
    tokenizer = Tokens.load(models["gpt2"]).tokenizer
    model = tiny.causal_model("gpt2", len(tokenizer), scale=0.02, hidden_size=672)
    lm = steerlet.load_lm(model, tokenizer=tokenizer)
    writers = (generator(lm=lm, words=WORDS, **more) for more in ({}, {"precision": "fp32"}))
    with lm.running():
        found, exact = (x.resampler.start(steerlet.Batch(x.lm, [[1, 2]], [[()]], 1)).logits() for x in writers)
    assert found.equal(exact)
