"""Text that is written without spaces, and words of several tokens. The Chinese is model-written."""

import csv
import random
import re

import pytest
import tiny
import torch
import transformers
from test_chat import Spelling
from test_layouts import MORE
from tokenizers import Tokenizer, decoders, pre_tokenizers, trainers
from tokenizers.models import BPE

import steerlet
from steerlet import spacing
from steerlet.data.words import WordList, read_words
from steerlet.guides.pplm.damping import Damping
from steerlet.guides.pplm.goals import Bag, Bags

TIMES, DEEDS = (
    ["早上", "中午", "晚上"],
    {"good": ["天很晴", "我们出门了", "大家喝茶"], "bad": ["下雨了", "风很大", "下雪了"]},
)
PIECES = [*TIMES, *(deed for deeds in DEEDS.values() for deed in deeds), *"雨雪风云天。！"]


@pytest.fixture(scope="module")
def lms(tmp_path_factory):
    """One as Qwen's, with no BOS and no space before a word, and one as GPT2-Chinese, with BERT's tokenizer."""
    root, core = tmp_path_factory.mktemp("chinese"), Tokenizer(BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, characters = pre_tokenizers.ByteLevel.alphabet(), dict.fromkeys("".join(PIECES))
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=[tiny.END], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([*characters, *TIMES], trainer)
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, "ok", "go"]
    tokenizers = {
        "bpe": transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=tiny.END),
        "bert": transformers.BertTokenizer(vocab={name: number for number, name in enumerate(names)}),
    }
    blank = {"bos_token_id": None, "eos_token_id": None, "scale": 0.02}
    return {
        name: tiny.save(root / name, tiny.causal_model("gpt2", len(x), **blank), x) for name, x in tokenizers.items()
    }


def spelling(lm, text):
    return Spelling(lm.tokens.encode([text])[0] + lm.tokens.ending)


@pytest.mark.parametrize(
    ("sentences", "text"),
    [
        (["It rained.", "", "We left."], "It rained. We left."),
        (
            ["下雨了。", "他说：“走吧！”", "OK？", "雨が降った。", "好…", "走"],
            "下雨了。他说：“走吧！”OK？雨が降った。好…走",
        ),
        (["비가 왔다.", "ฝนตก", "Да."], "비가 왔다. ฝนตก Да."),
    ],
)
def test_sentences_are_joined_as_their_language_joins_them(sentences, text):
    assert spacing.joined(sentences) == text


def test_a_list_finds_its_words_with_no_spaces_around_them():
    assert read_words(str(MORE / "words_zh.txt")).pattern.findall("今天下雨了，风很大。") == ["天", "雨", "风"]
    assert WordList("", ("go", "雨")).pattern.findall("用Go写, good, a雨b") == ["Go", "雨"]


def test_inspect_counts_characters(cli):
    first = cli("inspect", MORE / "zh_documents.jsonl", "--dump").rows[0]["text"]
    assert f"shortest {len(re.sub('[。！？]', '', first))}," in cli("inspect", MORE / "zh_documents.jsonl").out


@pytest.mark.parametrize("name", ["bpe", "bert"])
def test_a_list_steers_and_a_ban_holds(lms, name, caplog):
    options = {"lm": steerlet.load_lm(lms[name]), "samples": 8, "max_new_tokens": 16, "top_k": 0}
    listed = read_words(str(MORE / "words_zh.txt"))
    plain, steered = (steerlet.generate("早上", words=listed, strength=x, method="weighted", **options) for x in (0, 2))
    assert sum(len(listed.pattern.findall(x.text)) for x in steered) > 1.3 * sum(
        len(listed.pattern.findall(x.text)) for x in plain
    )
    assert "ranking alone" not in caplog.text
    lm = options["lm"]
    (sample,) = steerlet.generate("早上", lm=lm, guides=spelling(lm, "天下雨了"), ban=["下雨"], max_new_tokens=4)
    assert (sample.text[:2], "下雨" in sample.text, len(sample.token_ids), sample.ruled_out) == (
        "天下",
        False,
        4,
        False,
    )


def test_berts_tokenizer_gives_no_stray_spaces_and_ends_at_sep(lms):
    lm = steerlet.load_lm(lms["bert"])
    for prompt in ("早上", ""):
        (sample,) = steerlet.generate(prompt, lm=lm, guides=spelling(lm, "下雨了。ok go 天晴"))
        assert (sample.text, sample.ended) == ("下雨了。ok go天晴", True)


@pytest.mark.parametrize("name", ["bpe", "bert"])
def test_a_skeletons_gaps_end_at_chinese_marks(lms, name):
    lm, given = steerlet.load_lm(lms[name]), (MORE / "skeleton_zh.txt").read_text("utf-8").split()
    (story,) = steerlet.fill(given, lm=lm, guides=spelling(lm, "风很大！天很晴。我们"), max_new_tokens=20)
    assert story.text == "早上下雨了。风很大！天很晴。我们出门了。"


@pytest.mark.parametrize("name", ["bpe", "bert"])
def test_a_chinese_csv_goes_through_every_method(cli, lms, tmp_path, name):
    rng = random.Random(0)
    with (tmp_path / "days.csv").open("w", encoding="utf-8-sig", newline="") as file:
        days = (["".join(f"{x}{rng.choice(DEEDS[label])}。" for x in TIMES), label] for label in ["good", "bad"] * 60)
        csv.writer(file).writerows([["text", "label"], *days])

    def train(recipe, lm, steps, *flags):
        given = [
            "--data.source=days.csv",
            "--trainer.accelerator=cpu",
            f"--trainer.max_steps={steps}",
            f"--run_dir={recipe}",
        ]
        cli("train", "--config", recipe, "--model.lm", lm, *given, *flags)

    quick = ["--model.lr=0.01", "--data.max_tokens=40", "--data.batch_size=8", "--trainer.accumulate_grad_batches=1"]
    train("language_model", lms[name], 80, *quick)
    train("attribute", "language_model", 30, "--data.max_tokens=40")
    train(
        "energy", "language_model", 2, "--model.network=light", "--data.prefix_tokens=4", "--data.continuation_tokens=6"
    )
    train("bridge_encoder", "language_model", 10, "--data.batch_size=16")
    train("bridge_decoder", "language_model", 60, "--model.encoder=bridge_encoder", *quick)
    guides = ["--attribute=attribute:bad", "--words", MORE / "words_zh.txt", "--energy=energy", "--candidates=2"]
    steered = cli(
        "generate", "--prompt=早上", *guides, "--strength=0.3", "--samples=4", "--max_new_tokens=12", "--json"
    ).rows
    planned = cli("generate", "--plan=bridge_decoder", "--sentences=3", "--samples=4", "--top_k=2", "--json").rows
    assert max(row["document"].count("。") for row in planned) >= 3
    for text in [*(row["text"] for row in steered), *(row["document"] for row in planned)]:
        assert re.fullmatch("[\u4e00-\u9fff。]+", text), text


def counted_after(written, weight):
    ids, lengths = torch.tensor([[1, 1, 1], [2, 3, 3], [2, 4, 5]]), torch.tensor([1, 2, 3])
    damping = Damping(Bags([Bag(WordList("", ()), weight, ids, lengths)]), 1, 1, "cpu")
    for token in written:
        damping.step(torch.tensor([token]))
    raised, uniform = damping.raised(torch.zeros(1, 8))[0], torch.full((1, 8), 1 / 8).log()
    found = raised.nonzero()[:, 0].tolist()
    if weight < 0:
        assert float(damping.loss(uniform)) == pytest.approx(-torch.tensor(1 - len(found) / 8).log())
    return found


def test_a_long_word_is_its_first_token_until_it_is_begun_and_then_its_next():
    toward = {(): [1, 2], (2,): [3, 4], (2, 4): [5], (2, 7): [1, 2], (2, 3): [], (2, 3, *[0] * 8, 2): [4]}
    assert {written: counted_after(written, 1) for written in toward} == toward
    away = {(): [1], (2,): [1, 3], (2, 4): [1, 5], (2, 3, 2): [1, 3]}
    assert {written: counted_after(written, -1) for written in away} == away


@pytest.mark.parametrize("method", ["pplm", "weighted"])
def test_a_list_of_long_words_steers_unless_the_authors_way_is_asked_for(lms, method):
    listed, lm = WordList("long", ("下雨", "喝茶", "出门", "风很大")), steerlet.load_lm(lms["bert"])
    options = {"lm": lm, "words": listed, "samples": 12, "max_new_tokens": 24, "top_k": 0, "method": method}
    plain, steered = (steerlet.generate("早上", strength=strength, **options) for strength in (0, 1))
    assert sum(len(listed.pattern.findall(x.text)) for x in steered) > 3 * max(
        sum(len(listed.pattern.findall(x.text)) for x in plain), 1
    )
    for authors in ({"long_words": "rank"}, {"method": "pplm", "pplm": steerlet.Pplm(stepsize=0.02)}):
        with pytest.raises(steerlet.UserError, match="is a single token"):
            steerlet.generate("早上", **{**options, **authors})
