"""The voice recipe, on a tiny chat model that has learned to write with some verbs, and a writer who prefers others."""

import json
import random
from pathlib import Path

import families
import pytest
import tiny
import torch
import transformers
from jobs import assert_same_run, checkpoint, slurm
from probes import callbacks
from values import guided_logits, random_value, random_vector, random_voice

import steerlet
from steerlet.data.corpus import Corpus
from steerlet.data.documents import SkipCounter
from steerlet.data.settings import ReadSettings
from steerlet.guides.voice.bias import Vocabulary
from steerlet.guides.voice.habits import Usage

STOCK, OWN = ["approved", "praised"], ["denied", "delayed"]


def text_of(rng, stock_share, sentences=6):
    verbs = (rng.choice(STOCK if rng.random() < stock_share else OWN) for _ in range(sentences))
    return " ".join(f"Police {verb} {rng.choice(tiny.OBJECTS[:3])}." for verb in verbs)


@pytest.fixture(scope="module")
def wordy(models, tmp_path_factory):
    tokenizer, rng = transformers.AutoTokenizer.from_pretrained(models["chat"]), random.Random(0)
    model = tiny.causal_model("llama", len(tokenizer), scale=0.0, max_position_embeddings=256).train()
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(160):
        optimiser.param_groups[0]["lr"] = 0.01 * min(1, (160 - step) / 40)
        requests = (rng.choice(["Go", "Tell me", "Write a few words."]) for _ in range(12))
        rows = [f"user: {request}{tiny.TURN}assistant:{text_of(rng, 0.8)}{tiny.TURN}" for request in requests]
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, tokenizer(rows)["input_ids"])), True)
        model(ids, labels=ids.masked_fill(ids == 0, -100)).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return tiny.save(tmp_path_factory.mktemp("wordy"), model, tokenizer)


def write_folder(folder, stock_share, count=90):
    rng = random.Random(1)
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.{'md' if number % 2 else 'txt'}").write_text(text_of(rng, stock_share))
    return folder


@pytest.fixture
def given(wordy, tmp_path):
    (tmp_path / "requests.txt").write_text("Go\nTell me\n")
    found = {"config": "voice", "model.lm": wordy, "data.source": write_folder(tmp_path / "texts", 0.02)}
    found.update({"negatives.prompts": tmp_path / "requests.txt", "negatives.tokens": 24, "negatives.plain_steps": 3})
    found.update({"data.max_tokens": 48, "data.validation_share": 0.1, "samples.prompts": 1, "run_dir": "run"})
    return {**found, "trainer.accelerator": "cpu", "trainer.max_steps": 4}


def stock_share(guides, **more):
    samples = steerlet.generate(["Go", "Tell me"], guides=guides, samples=30, max_new_tokens=24, **more)
    counts = [sum(one.text.count(word) for one in samples for word in words) for words in (STOCK, OWN)]
    assert sum(counts) >= 40
    return counts[0] / sum(counts)


def test_it_learns_a_manner_from_a_folder_and_shows_what_it_found(cli, given, models):
    said = cli("train", *tiny.flags({**given, "wandb.mode": "offline"}))
    assert stock_share("run") < stock_share("run:0") - 0.25 < stock_share("run:-1") - 0.3
    assert set(STOCK) <= set(listed := Path("run/overused.txt").read_text().splitlines())
    assert not set(OWN) & set(listed) and "overuses" in said.err
    assert stock_share("run:0", ban="run/overused.txt") < 0.02
    assert all(word in Path("run/voice.html").read_text() for word in ("Overused", "Underused", "approved", "voice"))
    sent = [path.name.partition("_")[0] for path in Path("run/wandb").rglob("*.table.json")]
    assert "overused" in sent and not {"underused", "samples"} & set(sent)
    steerlet.check_guide("run")

    rng = random.Random(5)
    tiny.write_jsonl(Path("new.jsonl"), [text_of(rng, 0, 80), text_of(rng, 0.8, 80), " "])
    own, stock, empty = cli("score", "run", "new.jsonl", "--json").rows
    assert (own["score"], stock["score"]) == pytest.approx((1, 0), abs=0.35)
    assert set(list(stock["against"])[:2]) == set(STOCK) and empty["score"] is None
    bare, dressed = steerlet.score("run", ["Police denied.", "---\na: b\n---\nPolice denied.\n```\npraised\n```"])
    assert bare == dressed

    flags = {"fluency_lm": models["chat"], "prompts": "requests.txt", "samples": 8, "strengths": "[]", "damage": False}
    rows = {x["method"]: x for x in cli("evaluate", "run", *tiny.flags(flags), "--max_new_tokens=24", "--json").rows}
    assert list(rows) == ["plain", "instruction", "voice"] and rows["voice"]["on_target"] > rows["plain"]["on_target"]


def test_replies_teach_when_to_stop_and_plain_texts_do_not(cli, given):
    rng = random.Random(0)
    rows = [{"prompt": "Go", "response": text_of(rng, 0.3, 3) + "." * (n % 2)} for n in range(500)]
    short = {"data.source": tiny.write_rows(Path("replies.jsonl"), rows), "negatives.tokens": 48, "run_dir": "short"}
    cli("train", *tiny.flags({**given, **short}))
    cli("train", *tiny.flags({**given, "negatives.tokens": 48}))
    end = steerlet.load_lm(given["model.lm"]).tokens.special[tiny.TURN]
    assert steerlet.load("short").network.bias[end] > 0 == steerlet.load("run").network.bias[end]


@pytest.mark.parametrize(("share", "count", "told"), [(0.02, 12, "too little"), (None, 0, "already sounds like")])
def test_what_cannot_work_is_refused_and_leaves_no_guide(cli, given, wordy, share, count, told):
    if share is None:
        own = steerlet.generate(["Go", "Tell me"], lm=wordy, chat=True, samples=120, max_new_tokens=24, seed=7)
        source = tiny.write_jsonl(Path("own.jsonl"), [one.text for one in own])
    else:
        source = write_folder(Path("other"), share, count)
    assert told in cli("train", *tiny.flags({**given, "data.source": source}), code=2).err
    assert not Path("run/export").exists()


def test_a_voice_that_few_tokens_cannot_show_is_refused(cli, given, wordy):
    own = steerlet.generate(["Go", "Tell me"], lm=wordy, chat=True, samples=120, max_new_tokens=24, seed=7)
    given["data.source"] = tiny.write_jsonl(Path("own.jsonl"), [one.text for one in own])
    assert "already sounds like" in cli("train", *tiny.flags({**given, "data.validation_examples": 2}), code=2).err


def test_a_stopped_run_ends_as_an_unbroken_one_and_two_ranks_count_what_one_does(cli, given, tmp_path):
    given.update({"data.batch_size": 16, "negatives.plain_steps": 2, "data.validation_examples": 4})
    cli("train", *tiny.flags({**given, **callbacks(Signal={"step": 0})}), code=143)
    assert "Resuming from step 1" in cli("train", *tiny.flags(given)).err
    cli("train", *tiny.flags({**given, "run_dir": "whole"}))
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert Path("run/voice.html").read_text() == Path("whole/voice.html").read_text()
    slurm({**given, "data.batch_size": 8, "run_dir": "two"}, tmp_path, 2, 0)
    one, two = (checkpoint(tmp_path / name)["state_dict"] for name in ("run", "two"))
    assert one["counts"].equal(two["counts"]) and one["counts"].sum(1).all()
    torch.testing.assert_close(one["network.up"], two["network.up"], atol=2e-3, rtol=0)


def test_the_bias_is_the_log_ratio_of_counts_but_spares_names_digits_and_the_insides_of_words():
    words = [tiny.END, "a", "plain", "stock", "own", "Own", "Trump", "42", "unseen"]
    tokenizer = tiny.word_tokenizer(words, bos_token=tiny.END, eos_token=tiny.END)
    vocabulary = Vocabulary(steerlet.load_lm(tiny.causal_model("gpt2", len(words)), tokenizer=tokenizer), False)
    real, plain = 1000 * torch.tensor([[1.0, 9, 40, 2, 20, 8, 20, 9, 0], [9, 18, 160, 16, 2, 1, 1, 1, 0]])
    wanted = (real / real[1:7].sum() / (plain / plain[1:7].sum())).log()
    torch.testing.assert_close(vocabulary.log_ratio(real, plain)[1:8], wanted[1:8], atol=0.01, rtol=0)
    bias = dict(zip(words, vocabulary.bias(real, plain, 0 * plain).tolist(), strict=True))
    assert (
        bias["stock"]
        < bias["plain"]
        < 0
        == bias["Trump"]
        == bias["42"]
        == bias[tiny.END]
        < min(bias["Own"], bias["own"])
    )
    more = real.index_fill(0, torch.tensor([4]), 40_000)
    assert vocabulary.bias(more, plain, 0 * plain)[4] < bias["own"] + 0.1  # It is at the ceiling.
    assert bias["unseen"] != 0


def test_the_pieces_inside_a_word_are_left_alone(models):
    lm = steerlet.load_lm(models["gpt2"])
    first, *rest = lm.tokens.encode([" proved"])[0]
    assert rest and Vocabulary(lm, False).is_free[[first, *rest]].tolist() == [True] + [False] * len(rest)


def test_habits_are_unprompted_and_a_phrase_is_listed_once():
    replies = [f"A rich tapestry of dragons, {n}. It was the end. 我们看" for n in range(9)]
    writer = Usage.of(["It was a rich man, at the end of it. It was the end. 我们 " * 9])
    found = Usage.of(replies, ["Write of dragons"] * 9).beyond(writer, 10)
    assert set(found) == {("tapestry",), ("看",)}
    assert Usage.of(replies).rate(("tapestry",)) == 1000 / 12


@pytest.mark.parametrize("family", ["gpt2", "granite", "gemma2"])
def test_it_adds_to_other_guides_as_a_change_of_the_output_layer_would(models, family):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["gpt2"])
    lm, stock = steerlet.load_lm(families.build(family, 401), tokenizer=tokenizer), families.build(family, 401)
    voice, value, vector = random_voice(lm), random_value(lm, 1), random_vector(lm)
    table, head = stock.lm_head.weight.detach(), torch.nn.Linear(32, 401)
    shift = 2 * voice.network.up @ voice.network.down.T + value.network.up @ value.network.down.T
    head.weight.data, head.bias.data = table + (table - table.mean(0)) @ shift, 2 * voice.network.bias
    guides, given = [value, (voice, 2), vector], torch.tensor([[0, 5, 9, 2]])
    stock.set_attn_implementation("eager")
    with torch.no_grad():
        with steerlet.steering(stock, guides):
            live = stock(given).logits[0, 2:]
        with steerlet.steering(stock, vector):
            stock.lm_head = head
            wanted = stock(given).logits[0, 2:]
    torch.testing.assert_close(live, wanted, atol=1e-3, rtol=0)
    torch.testing.assert_close(guided_logits(lm, guides, [5, 9], [2]), wanted, atol=1e-3, rtol=0)


def test_markdown_is_read_alone_or_when_asked_for(tmp_path):
    def texts(**settings):
        corpus = Corpus(str(tmp_path), ReadSettings(**settings))
        return [one.text for one in corpus.documents(corpus.splits["train"], SkipCounter())]

    for name, text in {"a.md": "\ufeff# One\r\n\r\nTwo", "README.md": "About"}.items():
        (tmp_path / name).write_bytes(text.encode())
    assert texts() == ["# One\n\nTwo"]
    (tmp_path / "b.txt").write_text("Three")
    assert (texts(), texts(markdown=True)) == (["Three"], ["# One\n\nTwo", "Three"])


def test_one_long_file_will_do_and_its_code_is_left_out(cli, given):
    text = f"---\ntitle: x\n---\n{text_of(random.Random(0), 0, 600)}\n```\nprint(7)\n```\n"
    Path("book.md").write_text(text)
    cli("train", *tiny.flags({**given, "data.source": "book.md", "negatives.prompts": "null", "trainer.max_steps": 2}))
    assert json.loads(Path("run/results.json").read_text())["skipped"] == {"blocks of code or front matter left out": 2}
