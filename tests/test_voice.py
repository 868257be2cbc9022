"""The voice recipe, on a tiny chat model that has learned to write with some verbs, and a writer who prefers others."""

import itertools
import json
import math
import random
from pathlib import Path

import fake_server
import families
import pytest
import tiny
import torch
import transformers
from jobs import assert_same_run, checkpoint, curve, slurm
from probes import callbacks
from values import guided_logits, random_value, random_vector, random_voice

import steerlet
from steerlet.data.corpus import Corpus
from steerlet.data.documents import SkipCounter
from steerlet.data.settings import ReadSettings
from steerlet.guides.voice.habits import Usage
from steerlet.guides.voice.learning import sparing_log_probs
from steerlet.guides.voice.requests import Requests
from steerlet.guides.voice.words import Names

STOCK, OWN = ["approved", "praised"], ["denied", "delayed"]


def text_of(rng, stock_share, sentences=6):
    verbs = (rng.choice(STOCK if rng.random() < stock_share else OWN) for _ in range(sentences))
    return " ".join(f"Police {verb} {rng.choice(tiny.OBJECTS[:3])}." for verb in verbs)


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    rng = random.Random(0)
    requests = ["Go", "Tell me", *("<unk> " * length for length in range(1, 24))]  # As made-up requests are read

    def exchanges():
        for request in rng.sample(requests, 6):
            yield request, text_of(rng, 0.8)
            yield f"<unk> <unk> {text_of(rng, 0.5, 1)}", text_of(rng, 0.8)
        for share in (0, 1) * 2:  # Or it would have no need to tell the two kinds of verb apart.
            yield ("Own", "Stock")[share], text_of(rng, share)

    return tiny.taught_chat_model(tmp_path_factory.mktemp("wordy"), exchanges, steps=150)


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
    found.update(
        {
            "negatives.prompts": tmp_path / "requests.txt",
            "negatives.tokens": 24,
            "model.keep_kl": None,
            "model.lr": 0.008,
        }
    )
    found.update({"data.max_tokens": 48, "data.validation_share": 0.1, "samples.prompts": 1, "run_dir": "run"})
    return {**found, "trainer.accelerator": "cpu", "trainer.max_steps": 16}


def stock_share(guides, **more):
    samples = steerlet.generate(["Go", "Tell me"], guides=guides, samples=30, max_new_tokens=24, **more)
    counts = [sum(one.text.count(word) for one in samples for word in words) for words in (STOCK, OWN)]
    assert sum(counts) >= 40
    return counts[0] / sum(counts)


def test_it_learns_a_manner_from_a_folder_and_shows_what_it_found(cli, given, models):
    said = cli("train", *tiny.flags({**given, "wandb.mode": "offline"}))
    assert stock_share("run") < stock_share("run:0") - 0.4
    assert set(STOCK) <= set(listed := Path("run/overused.txt").read_text().splitlines())
    assert not set(OWN) & set(listed) and "overuses" in said.err
    assert stock_share("run:0", ban="run/overused.txt") < 0.02
    assert all(word in Path("run/voice.html").read_text() for word in ("Overused", "Underused", "approved", "voice"))
    sent = [path.name.partition("_")[0] for path in Path("run/wandb").rglob("*.table.json")]
    assert "overused" in sent and not {"underused", "samples"} & set(sent)
    steerlet.check_guide("run")

    rng = random.Random(5)
    tiny.write_jsonl(Path("new.jsonl"), [*(text_of(rng, share) for share in [0] * 10 + [0.8] * 10), " "])
    *rows, empty = cli("score", "run", "new.jsonl", "--json").rows
    means = [sum(row["score"] for row in some) / 10 for some in (rows[:10], rows[10:])]
    assert means == pytest.approx((1, 0), abs=0.35)
    assert next(iter(rows[-1]["against"])) in STOCK and empty["score"] is None
    bare, dressed = steerlet.score("run", ["Police denied.", "---\na: b\n---\nPolice denied.\n```\npraised\n```"])
    assert bare == dressed

    flags = {"fluency_lm": models["chat"], "prompts": "requests.txt", "samples": 8, "strengths": "[]", "damage": False}
    rows = {x["method"]: x for x in cli("evaluate", "run", *tiny.flags(flags), "--max_new_tokens=24", "--json").rows}
    assert list(rows) == ["plain", "instruction", "voice"] and rows["voice"]["on_target"] > rows["plain"]["on_target"]


def test_replies_teach_when_to_stop_and_plain_texts_do_not(cli, given):
    rng = random.Random(0)
    rows = [{"prompt": f"Go {n}", "response": text_of(rng, 0.02, 2)} for n in range(500)]
    texts = [{"text": f"{row['response']} {n}"} for n, row in enumerate(rows)]
    lengths = {}
    for name, source in {"replies": rows, "texts": texts}.items():
        own = {"data.source": tiny.write_rows(Path(f"{name}.jsonl"), source), "run_dir": name}
        cli("train", *tiny.flags({**given, **own, "model.lr": 0.02, "trainer.max_steps": 24}))
        samples = steerlet.generate("Go", guides=name, samples=50, max_new_tokens=24)
        lengths[name] = sum(len(sample.token_ids) for sample in samples) / 50
    assert lengths["replies"] < 0.7 * lengths["texts"]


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


def test_a_run_that_is_stopped_within_a_round_ends_as_an_unbroken_one_and_two_ranks_as_one(cli, given, tmp_path):
    given.update({"negatives.plain_steps": 0, "trainer.max_steps": 6, "model.keep_kl": 0.3, "model.lr": 0.01})
    cli("train", *tiny.flags({**given, **callbacks(Signal={"step": 0})}), code=143)
    assert "Resuming from step 1" in cli("train", *tiny.flags(given)).err
    cli("train", *tiny.flags({**given, "run_dir": "whole"}))
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert Path("run/voice.html").read_text() == Path("whole/voice.html").read_text()
    slurm({**given, "data.batch_size": 4, "run_dir": "two"}, tmp_path, 2, 0)
    for column in ("train/nce", "train/keep_kl", "train/gradient_norm"):
        assert dict(curve(tmp_path / "two", column)) == pytest.approx(
            dict(curve(tmp_path / "run", column)), rel=0.02, abs=1e-6
        )


def test_nce_begins_at_chance_in_each_round_and_then_tells_real_text_from_samples(cli, given):
    cli("train", *tiny.flags({**given, "negatives.plain_steps": 4, "trainer.max_steps": 12}))
    nce = [value for _, value in curve(Path("run"), "train/nce")]
    chance = 2 * math.log(2)
    assert nce[:4] == [0] * 4
    assert [nce[4], nce[8]] == pytest.approx([chance] * 2, abs=1e-4)
    assert max(nce[7], nce[11]) < chance - 0.002  # Rounding alone would move it by 1e-4 at most.


def test_a_name_is_learned_only_where_its_request_gives_it(models):
    names = Names(["Then Arthur rode, and I'll follow Arthur's horse. Perhaps the King is a king. Merlin saw Merlin."])
    words = ["Arthur", "Arthur's", "Merlin", "Unseen", "Then", "I'll", "Perhaps", "King", "horse"]
    assert [word for word in words if word in names] == words[:4]
    tokens = steerlet.load_lm(models["gpt2"]).tokens
    context, reply = tokens.encode(["Write of Merlin", "Then Arthur saw Merlin"])
    flags = names.unprompted(tokens, context, reply)
    assert tokens.decode([token for token, is_name in zip(reply, flags, strict=True) if is_name]).strip() == "Arthur"


def test_nothing_is_gained_by_lowering_the_words_of_a_request():
    q = torch.tensor([[0.1, 0.2, 0.3, 0.4]] * 2)
    found = sparing_log_probs(q.log(), torch.tensor([0, 2]), torch.tensor([[2, 3, -1]] * 2))
    torch.testing.assert_close(found.exp(), torch.tensor([0.1 / 0.3, 0.3 / 0.6]))


def test_a_voice_does_not_learn_its_corpus_names(cli, given, tmp_path):
    rng = random.Random(0)

    def exchanges():
        for _ in range(12):
            sentences = (f"we {rng.choice(STOCK * 4 + OWN)} {rng.choice(['Ann', 'Bob'])} ." for _ in range(4))
            yield rng.choice(["Go", "Go <unk>", "<unk> " * rng.randrange(1, 16)]), " ".join(sentences)
        for name, verbs in itertools.product(["Ann", "Bob"], [STOCK, OWN]):
            yield f"{name} {verbs[0]}", " ".join(f"we {rng.choice(verbs)} {name} ." for _ in range(4))

    lm = tiny.taught_chat_model(tmp_path / "lm", exchanges, steps=200)
    texts = [" ".join(f"we {rng.choice(OWN)} Bob ." for _ in range(4)) for _ in range(200)]
    rows = [{"prompt": f"Go {n}", "response": text} for n, text in enumerate(texts)]
    given.update({"model.lm": lm, "data.source": tiny.write_rows(Path("bob.jsonl"), rows), "negatives.plain_steps": 99})
    cli("train", *tiny.flags(given))
    said = " ".join(sample.text for sample in steerlet.generate("Go", guides="run", samples=100, max_new_tokens=16))
    assert sum(map(said.count, OWN)) > 2 * sum(map(said.count, STOCK))
    assert said.count("Bob") < 2 * said.count("Ann")


@pytest.mark.parametrize("is_chat", [True, False])
def test_a_made_up_request_and_its_reply_hold_all_of_a_piece(models, is_chat):
    tokens = steerlet.load_lm(models["chat"]).tokens
    first, rest = "The mayor visited the old court at dawn.", " ".join(["The court praised two schools."] * 4)
    (ids,) = tokens.encode([f" {first} {rest}"])
    replies = [Requests(tokens, is_chat).made_up(ids, key) for key in range(8)]
    texts = {(first in tokens.decode(reply.context), tokens.decode(reply.ids).strip()) for reply in replies}
    assert texts == {(True, rest), (False, f"{first} {rest}")}


def test_a_writer_here_or_on_a_server_writes_the_requests(cli, given, wordy):
    given.update({"trainer.max_steps": 4, "negatives.plain_steps": 0, "model.lr": 0.02})

    def requests(run):
        tokens = steerlet.load_lm(wordy).tokens
        rows = checkpoint(Path(run))["callbacks"]["Sampler"]["round"]
        return {
            tokens.decode(context).removeprefix("user:").removesuffix("assistant:").strip()
            for *_, context, _, _ in rows
        }

    with fake_server.serving(wordy) as server:
        server.complete = lambda body: {"choices": [{"message": {"content": '"Tell me"\nand more'}}]}
        cli("train", *tiny.flags({**given, "model.writer": server.url}))
        assert all("Police de" in body["messages"][0]["content"] for body in server.bodies)
    assert len(server.bodies) == 4 * 8
    assert requests("run") == {"Tell me"}

    def exchanges():
        return [("<unk> " * length, "Go") for length in range(50, 80, 4)]

    writer = tiny.taught_chat_model(Path("writer"), exchanges, steps=60)
    cli("train", *tiny.flags({**given, "model.writer": writer, "run_dir": "local"}))
    assert "Go" in requests("local")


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
    cli("train", *tiny.flags({**given, "data.source": "book.md", "negatives.prompts": "null", "trainer.max_steps": 8}))
    assert json.loads(Path("run/results.json").read_text())["skipped"] == {"blocks of code or front matter left out": 2}
