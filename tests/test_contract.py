"""The guide contract: guides of one's own at each point, logits processors, `check_guide`, and what −∞ means."""

import math
import shutil

import pytest
import tiny
import torch
import transformers
from exact import distance, enumerate_lm, tilted
from store_runs import HOME
from test_generation import light_energy
from test_steering import PROMPTS, WORDS
from values import e_count

import steerlet
from steerlet.data.words import WordList


@pytest.fixture(scope="module")
def lm(models):
    return steerlet.load_lm(models["gpt2"], device="cpu")


@pytest.fixture(scope="module")
def letters(models):
    return steerlet.load_lm(models["letters"], device="cpu")


def ids_of(*args, **arguments):
    return [sample.token_ids for sample in steerlet.generate(*args, **{"max_new_tokens": 6, **arguments})]


def no_b(prompt, text):
    return -math.inf if "b" in text else 0.0


@pytest.mark.parametrize("weight", [1, -1])
@pytest.mark.parametrize(
    "how", [{}, {"resample": "blocks"}, {"resample": "blocks", "pick": "best"}, {"resample": "smc"}]
)
def test_a_text_that_is_ruled_out_never_wins(letters, how, weight):
    options = {"samples": 40, "candidates": 24, "top_k": 0, "max_new_tokens": 4, "block_tokens": 1}
    samples = steerlet.generate("a", lm=letters, scorer=(no_b, weight), **options, **how)
    assert not [sample.text for sample in samples if "b" in sample.text or sample.ruled_out]


def test_a_varied_text_that_is_ruled_out_loses_to_a_repetitive_one(letters):
    def only_repeats(prompt, text):
        return 0.0 if len(set(text.split())) < len(text.split()) else -math.inf

    options = {"words": WordList("some", ("a",)), "strength": 0, "min_dist": 0.99, "top_k": 0, "max_new_tokens": 3}
    samples = steerlet.generate("a", lm=letters, scorer=only_repeats, candidates=64, samples=8, **options)
    assert [only_repeats("", sample.text) for sample in samples] == [0] * 8


@pytest.mark.parametrize("resample", ["whole", "blocks", "smc"])
def test_a_pool_that_is_all_ruled_out_says_so(cli, models, tmp_path, resample):
    (tmp_path / "own.py").write_text("def never(prompt, text):\n    return float('-inf')\n")
    args = ["--lm", models["gpt2"], "--prompt=A", "--max_new_tokens=4", "--block_tokens=2", "--candidates=3", "--json"]
    said = cli("generate", *args, "--guide=own.py:never", "--resample", resample, "--samples=2")
    assert [row["ruled_out"] for row in said.rows] == [True, True]
    assert said.err.count("was ruled out") == 1


def test_in_a_chat_scorers_get_the_users_prompt(models):
    lm, seen = steerlet.load_lm(models["gpt2"], device="cpu"), set()
    lm.tokens.tokenizer.chat_template = "A witness {{ messages[0].content }}.{{ eos_token }} Police"
    options = {"chat": True, "candidates": 2, "max_new_tokens": 4, "resample": "blocks", "block_tokens": 2}
    steerlet.generate("denied", lm=lm, scorer=lambda prompt, text: seen.add(prompt) or 0, **options)
    assert seen == {"denied"}


def test_a_light_energy_counts_each_token_of_a_short_last_block_once(letters):
    energy, prompt, text = light_energy(letters, 1.0), [1, 2], [3, 1, 2]
    size = energy.spec.continuation_tokens
    assert size < len(text) < 2 * size
    blocks = energy.network([prompt], [[text[:size]]]) + energy.network([prompt + text[:size]], [[text[size:]]])
    assert energy.weigh(letters.tokens, [prompt], [[text]]).item() == pytest.approx(blocks.item(), abs=1e-5)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_logits_processors_do_what_they_do_in_transformers(models, name):
    lm = steerlet.load_lm(models[name], device="cpu")
    processors = [transformers.RepetitionPenaltyLogitsProcessor(3.0), transformers.NoRepeatNGramLogitsProcessor(1)]
    found = ids_of(PROMPTS, lm=lm, greedy=True, max_new_tokens=20, guides=processors)
    assert found != ids_of(PROMPTS, lm=lm, greedy=True, max_new_tokens=20)
    listed = transformers.LogitsProcessorList(processors)
    assert found == ids_of(PROMPTS, lm=lm, greedy=True, max_new_tokens=20, guides=listed)
    for prompt, own in zip(PROMPTS, found, strict=True):
        given = torch.tensor([transformers.AutoTokenizer.from_pretrained(models[name])(prompt).input_ids or [0]])
        whole = lm.model.generate(
            given, attention_mask=torch.ones_like(given), max_new_tokens=20, logits_processor=listed
        )
        assert own == whole[0, given.shape[1] :].tolist()


class Raise:
    def __init__(self, token, nats):
        self.token, self.nats = token, nats

    def adjust(self, logits, tokens, hidden):
        logits[:, self.token] += self.nats
        return logits


@pytest.mark.parametrize(("guides", "nats"), [([(Raise(2, 3), -0.5)], -1.5), ([(Raise(2, -math.inf), -1)], -math.inf)])
def test_a_weight_scales_a_change_to_the_logits_and_never_lifts_a_ban(letters, guides, nats):
    exact, _ = tilted(enumerate_lm(letters, 1), lambda ids: nats if ids == (2,) else 0)
    samples = steerlet.generate("a b", lm=letters, guides=guides, samples=2000, top_k=0, max_new_tokens=1)
    assert distance(samples, exact) < 0.04 < distance(samples, enumerate_lm(letters, 1))


def test_a_row_with_no_token_left_ends_ruled_out_and_nan_is_refused(lm):
    class After:
        def __init__(self, value):
            self.value = value

        def adjust(self, logits, tokens, hidden):
            return logits.fill_(self.value) if tokens.shape[1] == 3 else logits

    short, long = steerlet.generate(["", PROMPTS[0]], lm=lm, guides=After(-math.inf), max_new_tokens=5)
    assert [(len(one.token_ids), one.ruled_out, one.ended) for one in (short, long)] == [
        (2, True, False),
        (5, False, False),
    ]
    with pytest.raises(steerlet.UserError, match="NaN"):
        steerlet.generate("", lm=lm, guides=After(math.nan))


@pytest.mark.parametrize("others", [{}, {"words": WORDS, "pplm": steerlet.Pplm(stepsize=0)}, {"candidates": 3}])
def test_adjust_is_given_each_rows_tokens_and_last_hidden_state(lm, others):
    gaps = []

    class Watch:
        def adjust(self, logits, tokens, hidden):
            gaps.append(float((lm.model.transformer(tokens).last_hidden_state[:, -1] - hidden).abs().max()))
            return logits

    if "candidates" in others:
        others = {**others, "scorer": lambda _, text: len(text), "resample": "blocks", "block_tokens": 2}
    assert ids_of(PROMPTS, lm=lm, guides=[Watch()], **others) == ids_of(PROMPTS, lm=lm, **others)
    assert len(gaps) > 6
    assert max(gaps) < 1e-3


class Remembering(steerlet.Wrapper):
    """A row's first token is banned from then on, and sets its temperature."""

    def __init__(self, inner, follows):
        self.inner, self.follows, self.last = inner, follows, None

    def logits(self):
        logits = self.inner.logits()
        return logits if self.last is None else logits.scatter_(1, self.last[: len(logits), :1], -math.inf) * self.scale

    def step(self, tokens, added=None):
        self.inner.step(tokens, added)
        if self.last is None:
            self.last, self.scale = tokens[:, None], 1 + tokens[:, None] % 7

    def select(self, rows):
        self.inner.select(rows)
        if self.follows:
            self.last, self.scale = self.last[rows], self.scale[rows]


class Stateful:
    def __init__(self, follows=True):
        self.follows = follows

    def steer(self, batch, start):
        return Remembering(start(batch), self.follows)


class Nudge:
    """It adds one vector to every embedding that is written."""

    def feed(self, batch, start):
        class State(steerlet.Wrapper):
            def step(self, tokens, added=None):
                self.inner.step(tokens, torch.arange(32.0).sin().expand(len(tokens), -1))

        return State(start(batch))


class Mixing:
    def adjust(self, logits, tokens, hidden):
        return logits + logits.mean(0)


class Drifting:
    def adjust(self, logits, tokens, hidden):
        return logits + torch.randn_like(logits)


class Forgetful(steerlet.Guide):
    kind, nats = "forgetful", 0

    @classmethod
    def build(cls, spec):
        return torch.nn.Linear(1, 1)

    def adjust(self, logits, tokens, hidden):
        return Raise(7, self.nats).adjust(logits, tokens, hidden)


def test_check_guide_names_what_is_broken(lm):
    forgetful = Forgetful(Forgetful.build(None), steerlet.Spec(lm.name, lm.fingerprint))
    for good in (Stateful(), Nudge(), forgetful, transformers.RepetitionPenaltyLogitsProcessor(2.0), no_b):
        steerlet.check_guide(good, lm)
    forgetful.nats = 50
    for guide, told in [
        (Stateful(follows=False), "leave and repeat"),
        (Mixing(), "a row alone"),
        (Drifting(), "asked again"),
        (Raise(3, math.nan), "NaN"),
        (forgetful, "saved and loaded"),
        (object(), "is no guide"),
        (type("Short", (), {"adjust": lambda self, logits, *_: logits[:, :3]})(), "of the shape"),
        (type("Counts", (), {"score": lambda self, _, texts: range(len(texts))})(), "another order"),
    ]:
        with pytest.raises(steerlet.UserError, match=told):
            steerlet.check_guide(guide, lm)


def test_guides_of_ones_own_combine_and_none_is_dropped(lm):
    each = [Stateful(), Nudge(), Raise(7, 2.0), WORDS]
    together = ids_of(PROMPTS, lm=lm, guides=each)
    assert together == ids_of(PROMPTS, lm=lm, guides=each, batch_size=1)
    for left_out in each:
        assert together != ids_of(PROMPTS, lm=lm, guides=[one for one in each if one is not left_out])
    alone = type("Alone", (), {"steer": lambda self, batch, start: batch.prefill().branch(1, 6)})()
    with pytest.raises(steerlet.UserError, match="must come before"):
        ids_of("A", lm=lm, guides=[alone, WORDS])


@pytest.mark.parametrize(
    ("spelled", "flag"),
    [
        ("energy:2", "--energy"),
        ("attribute:odd:-1", "--attribute"),
        ("bridge_encoder", "--coherence"),
        ("bridge_decoder", "--plan"),
        ("residual_lm", "--residual"),
        ("words.txt:2", "--words"),
        ("judge:odd:3", "--scorer"),
    ],
)
def test_every_built_in_guide_is_found_from_its_kind_and_passes_the_check(cli, models, tmp_path, spelled, flag):
    shutil.copytree(HOME, tmp_path, dirs_exist_ok=True)
    (tmp_path / "words.txt").write_text("mayor\n")
    tiny.classifier(tmp_path / "judge", models["roberta"], ["even", "odd"])
    lm = None if flag == "--plan" else "lm"
    args = ["generate", "--prompt=Police", "--max_new_tokens=5", "--json", *(["--lm", lm] if lm else [])]
    assert cli(*args, "--guide", spelled).rows == cli(*args, flag, spelled).rows
    steerlet.check_guide(spelled, lm, device="cpu")


@pytest.mark.parametrize(
    ("spelled", "told"),
    [
        ("runs/gone", "does not exist"),
        ("gone", "does not exist"),
        ("no.such:thing", "cannot be imported"),
        ("math:nothing", "has no 'nothing'"),
        ("math:pi", "is no guide"),
        ("language_model", "Give it with --lm"),
        ("residual_lm:2", "takes no weight"),
        ("attribute", "name a label"),
    ],
)
def test_a_wrong_guide_exits_2(cli, tmp_path, spelled, told):
    shutil.copytree(HOME, tmp_path, dirs_exist_ok=True)
    assert told in cli("generate", "--prompt=Police", "--lm=lm", "--guide", spelled, code=2).err


def test_a_class_is_a_guide_and_a_python_file_is_no_word_list(lm, tmp_path):
    class Sevens:
        def adjust(self, logits, tokens, hidden):
            return logits.index_fill(1, torch.tensor([7]), 1e4)

    assert ids_of("A", lm=lm, guides=[Sevens]) == [[7] * 6]
    (tmp_path / "own.py").write_text("the\n")
    with pytest.raises(steerlet.UserError, match=r"own\.py:NAME"):
        ids_of("A", lm=lm, guides=[tmp_path / "own.py"])


def test_scorer_takes_a_function_by_its_import_path(cli, models):
    command = ["generate", "--lm", models["gpt2"], "--prompt=A", "--max_new_tokens=4", "--candidates=4", "--json"]
    (row,) = cli(*command, "--scorer=values:e_count").rows
    assert list(row["scores"].values()) == [pytest.approx(e_count("A", row["text"]))]


def test_a_guides_hook_reaches_its_own_call_and_no_other(models):
    class Hooking:
        def steer(self, batch, start):
            batch.lm.model.transformer.h[0].mlp.register_forward_hook(lambda _, __, output: -output)
            return start(batch)

    class Leaking:
        def attach(self, lm, options):
            lm.model.transformer.h[0].mlp.register_forward_hook(lambda _, __, output: -output)

        def adjust(self, logits, tokens, hidden):
            return logits

    lm, hooked = (steerlet.load_lm(models["gpt2"], device="cpu") for _ in range(2))
    hooked.model.transformer.h[0].mlp.register_forward_hook(lambda _, __, output: -output)
    plain = ids_of(PROMPTS, lm=lm)
    assert ids_of(PROMPTS, lm=lm, guides=Hooking(), batch_size=1) == ids_of(PROMPTS, lm=hooked) != plain
    steerlet.check_guide(Hooking(), lm=lm)
    with pytest.raises(steerlet.UserError, match="Do so in steer"):
        steerlet.check_guide(Leaking(), lm=lm)
    assert ids_of(PROMPTS, lm=lm) == plain
