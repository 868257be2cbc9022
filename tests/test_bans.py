"""Bans, against a regular expression on the decoded text."""

import re
from functools import cache

import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from test_chat import Spelling
from test_reader import INPUTS
from test_steering import WORDS
from transformers.convert_slow_tokenizer import bytes_to_unicode
from values import random_head, random_value

import steerlet
from steerlet.data.words import read_words
from steerlet.guides.bans.guide import Ban

BANNED = ("the", "café", "old mill", "a", "ß", "雷雨", "re-do", "C++")
PARTS = [
    "the",
    "THE",
    "tHe",
    "t",
    "he",
    "caf",
    "é",
    "É",
    "old",
    "OLD",
    "mill",
    "a",
    "A",
    "ss",
    "雷",
    "雨",
    "re",
    "-",
    "do",
]
PARTS += ["c++", " ", " ", " ", "\n", ".", "_", "s", "1"]


def holds_one(text, words=BANNED):
    either = "|".join(r"\s+".join(map(re.escape, word.split())) for word in words)
    return re.search(rf"(?<![^\W_])(?:{either})(?![^\W_])", text, re.IGNORECASE)


@cache
def lm_with(kind):
    roles = {"bos_token": tiny.END, "eos_token": tiny.END, "pad_token": "<pad>"}
    tokenizer = tiny.byte_tokenizer([tiny.END, "<pad>"], **roles) if kind == "bytes" else tiny.piece_tokenizer(**roles)
    return steerlet.load_lm(tiny.causal_model("llama", len(tokenizer)), tokenizer=tokenizer)


def spelled(lm, parts):
    """Each part as its usual tokens, a byte at a time, or after a token that decodes to nothing."""
    tokenizer, ids = lm.tokens.tokenizer, []
    characters = bytes_to_unicode()
    for text, how in parts:
        in_bytes = [f"<0x{byte:02X}>" if lm.tokens.bytes else characters[byte] for byte in text.encode()]
        own = lm.tokens.encode([text])[0] if how == "usual" else tokenizer.convert_tokens_to_ids(in_bytes)
        ids += [tokenizer.pad_token_id] * (how == "padded") + own
    return ids


TEXTS = st.lists(
    st.tuples(st.sampled_from(PARTS), st.sampled_from(["usual", "bytes", "padded"])), min_size=1, max_size=8
)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@settings(max_examples=120)
@given(
    parts=TEXTS, prompt=st.sampled_from(["", "the", "old "]), cut=st.integers(0, 2), stop=st.sampled_from([None, "s"])
)
def test_no_banned_phrase_appears_however_hard_a_guide_spells_it(kind, parts, prompt, cut, stop):
    ids = spelled(lm := lm_with(kind), parts)
    options = {
        "lm": lm,
        "ban": list(BANNED),
        "max_new_tokens": max(len(ids) + 1 - cut, 1),
        "stop": stop,
        "progress": False,
    }
    *pieces, last = steerlet.stream_text(prompt, guides=Spelling(ids), **options)
    assert not holds_one(text := last.sample.text)
    assert "".join(piece.text for piece in [*pieces, last]) == text
    assert not (prompt == "old " and holds_one(prompt + text))
    if not (cut or stop):  # The masks alone keep the promise, and cut nothing off.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Ban, "finish", lambda self, sample, prompt: sample)
            (bare,) = steerlet.generate(prompt, guides=Spelling(ids), **{**options, "max_new_tokens": len(ids) + 4})
        assert not holds_one(bare.text if bare.ended else bare.text + "x")


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@given(parts=TEXTS)
def test_none_appears_in_stock_generate(kind, parts):
    ids = spelled(lm := lm_with(kind), parts)
    forcing, text = Spelling(ids), torch.tensor([[0]])
    steps = transformers.LogitsProcessorList(
        [lambda tokens, logits: forcing.adjust(logits, tokens, None), processor(kind)]
    )
    written = lm.model.generate(text, logits_processor=steps, max_new_tokens=len(ids), do_sample=False, pad_token_id=0)
    assert not holds_one(lm.tokens.decode(written[0].tolist()))


@cache
def processor(kind):
    return steerlet.ban_processor(BANNED, lm_with(kind).tokens.tokenizer)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("how", ["usual", "bytes"])
def test_longer_words_and_parts_of_phrases_may_appear(kind, how):
    ids = spelled(lm := lm_with(kind), [("bathe there, cafés; an old miller's mill 雷.", how)])
    (sample,) = steerlet.generate("", lm=lm, guides=Spelling(ids), ban=list(BANNED), max_new_tokens=len(ids))
    assert sample.token_ids == ids


@pytest.mark.parametrize(("listed", "written"), [("cafe\u0301", "café"), ("café", "cafe\u0301")])
def test_an_accent_is_the_same_within_its_letter_and_after_it(listed, written):
    ids = spelled(lm := lm_with("bytes"), [(f"a {written}.", "bytes")])
    (sample,) = steerlet.generate("", lm=lm, guides=Spelling(ids), ban=[listed], max_new_tokens=len(ids))
    assert sample.text.startswith("a caf")
    assert f"{written}." not in sample.text


@pytest.mark.parametrize(
    "how",
    [
        {"greedy": True},
        {"top_k": 0, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 0.8},
        {"method": "weighted"},
        {"candidates": 3, "resample": "smc", "block_tokens": 2},
    ],
)
def test_it_holds_beside_guides_that_want_the_words(how):
    lm = lm_with("bytes")
    options = {
        "lm": lm,
        "words": (WORDS, 5),
        "attribute": (random_head(lm), "a", 0.1),
        "guides": random_value(lm),
        **how,
    }
    free, bound = (
        steerlet.generate("Police", samples=4, max_new_tokens=10, ban=ban, **options) for ban in (None, WORDS)
    )
    assert any(holds_one(sample.text, WORDS.words) for sample in free)
    assert not any(holds_one(sample.text, WORDS.words) for sample in bound)
    assert sum(len(sample.token_ids) for sample in bound) > 30


def test_it_holds_under_a_plan_and_from_files(cli, decoder, tmp_path):
    (tmp_path / "one.txt").write_text("\ufeffThe Mayor\r\npolice\r\n")
    (tmp_path / "other.txt").write_text("farmer")
    command, words = ["generate", "--plan", decoder, "--samples=4", "--json"], ["the mayor", "police", "farmer"]
    assert all(holds_one(row["document"], words) for row in cli(*command).rows)
    assert not any(holds_one(row["document"], words) for row in cli(*command, "--ban=one.txt", "--ban=other.txt").rows)
    assert "is no file" in cli(*command, "--ban=missing.txt", code=2).err
    steerlet.check_guide(Ban(words), lm=lm_with("bytes"))


def forced(text, ban, kind="bytes", prompt=""):
    """What `generate` writes under the ban, when a guide spells out the text."""
    lm = lm_with(kind)
    ids = spelled(lm, [(text, "usual")])
    (sample,) = steerlet.generate(prompt, lm=lm, guides=Spelling(ids), ban=ban, max_new_tokens=len(ids))
    return sample.text


def processor_allows(text, ban):
    lm = lm_with("bytes")
    ids = [0, *spelled(lm, [(text, "usual")])]
    banning = steerlet.ban_processor(ban, lm.tokens.tokenizer)
    logits = torch.zeros(1, len(lm.tokens.tokenizer))
    return all(banning(torch.tensor([ids[:end]]), logits)[0, ids[end]].isfinite() for end in range(1, len(ids)))


DISGUISES = [
    *(f"cutting{dash}edge" for dash in "\u2010\u2011\u2012\u2013\u2014\u2212\uff0d"),
    *(f"a {mark}testament{mark} to" for mark in ("**", "*", "__", "`", "~~", "***")),
    *(f"a testa{invisible}ment to" for invisible in "\u00ad\u200b\u200d\u2060\ufeff\ufe0f"),
    *(f"a{space}testament to" for space in "\u00a0\u202f\u2800"),
    "**cutting**\u2011_edge_",
    "cutting--edge",
    "**A** **T**estament to",
    "a 𝐭𝐞𝐬𝐭𝐚𝐦𝐞𝐧𝐭 ｔｏ",
]


@pytest.mark.parametrize("written", DISGUISES, ids=ascii)
def test_a_phrase_is_banned_however_it_is_set(written):
    ban = INPUTS / "field/ban_phrases.txt"
    text = f"It is {written}."
    for kind in ("bytes", "pieces"):
        assert forced(text, None, kind).endswith(f"{written}.")
        found = forced(text, ban, kind)
        assert found.startswith(f"It is {written[0]}")
        assert text not in found
    assert not processor_allows(text, ban)


def test_no_run_of_marks_hides_a_phrases_start_from_the_processor():
    assert processor_allows("a" + "*" * 40 + " too", ["a b"])
    assert not processor_allows("a" + "*" * 40 + " b", ["a b"])


def test_a_phrase_that_the_prompt_began_is_banned_in_bold_too():
    assert forced(" to.", ["a testament to"], prompt="It is no **testament**") == " to."
    assert not forced(" to.", ["a testament to"], prompt="It is a **testament**").startswith(" to.")


@pytest.mark.parametrize(
    ("listed", "written"),
    [
        ("cutting\u2011edge", "cutting-edge"),
        ("cutting–edge", "cutting-edge"),
        ("it's", "itʼs"),
        ("snake_case", "snake_case"),
        ("**", "**"),
        ("—", "―"),
        ("می\u200cروم", "میروم"),
    ],
)
def test_the_list_may_be_set_otherwise_than_the_text(listed, written):
    assert f"{written}." in forced(f"So {written}.", ["other"])
    assert f"{written}." not in forced(f"So {written}.", [listed])


def test_a_line_that_holds_only_an_em_dash_bans_it_and_no_other_dash():
    ban = INPUTS / "field/ban_dash.txt"
    assert read_words(str(ban)).words == ("delve", "—", "tapestry")
    assert "—" not in forced("Yes—no — yes.", ban)
    assert forced("A well-known 1–2.", ban) == "A well-known 1–2."


def test_marks_that_make_no_banned_phrase_may_appear():
    text = "A **testament**, to cutting edges; snakecase *"
    assert forced(text, ["a testament to", "cutting-edge", "snake_case", "**a**"]) == text


@pytest.mark.parametrize("mark", ["—", "–", "--", ";", ":", "...", "**", "→", "“"])
@pytest.mark.parametrize("line", ["{}", "- {}", "—\t{}", "2. {}  # a mark", '"{}"'])
def test_a_mark_is_read_as_a_phrase(tmp_path, mark, line):
    (tmp_path / "list.txt").write_text(f"delve\n\t\n3.\n,\n---\n{line.format(mark)}\n", "utf-8")
    assert read_words(str(tmp_path / "list.txt")).words == ("delve", mark)


@pytest.mark.parametrize("phrase", ["not just — but", "here's the thing:", "we're #1", "sure, here", "-ish", "etc."])
def test_a_phrase_in_quotes_is_read_as_it_stands(tmp_path, phrase):
    (tmp_path / "list.txt").write_text(f'"{phrase}"\n- “{phrase}” - a cliché  # worn\n', "utf-8")
    assert read_words(str(tmp_path / "list.txt")).words == (phrase,)


def test_each_line_that_may_have_been_meant_otherwise_is_told(tmp_path, caplog):
    (tmp_path / "list.txt").write_text("# Slop\n- delve\nHere's the thing:\nnot just — but\n*\nsure, here", "utf-8")
    assert read_words(str(tmp_path / "list.txt")).words == ("delve", "not just", "sure", "here")
    assert "several phrases: line 6 ('sure, here')" in caplog.text
    assert """line 3 ("Here's the thing:"), line 4 ('— but'), line 5 ('*')""" in caplog.text
