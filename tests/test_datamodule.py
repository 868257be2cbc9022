"""Windows, splits, order and position."""

import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from steerlet.data.documents import Document, SkipCounter
from steerlet.datamodules.order import visited
from steerlet.datamodules.windows import WindowDataModule
from steerlet.storage import build_once
from steerlet.tokenization.tokens import Tokens

MODES = pytest.mark.parametrize("is_streamed", [False, True], ids=["indexed", "streamed"])


@pytest.fixture(scope="module")
def make(models):
    tokens = Tokens.load(models["gpt2"])

    def call(source, is_streamed=False, **changes):
        options = {"batch_size": 1, "shuffle_documents": 7, "validation_examples": 999, "test_examples": 999, **changes}
        data = WindowDataModule(8, 6, source=str(source), streaming=is_streamed, **options)
        data.prepare(tokens)
        return data

    return call


def steps(data):
    data.is_endless = True
    for batch in data.train_dataloader():
        batch = data.transfer_batch_to_device(batch, "cpu", 0)
        data.commit()
        yield batch


def epochs(data, count):
    seen = [[] for _ in range(count)]
    for batch in steps(data):
        seen[batch["epochs"][0]] += batch["ids"]
        if data.epoch == count:
            return seen


def test_windows_tile_a_document_and_meet_its_end(models, corpus):
    data = WindowDataModule(3, 2, source=str(corpus))
    data.tokens, tally = Tokens.load(models["letters"]), SkipCounter()
    texts = ["a b c a b c a b c", "a b c", "a b", "a a a b b c"]
    windows = [example["tokens"].tolist() for example in data.cut(map(Document, texts), tally)]
    assert windows == [[1, 2, 3, 1, 2], [3, 1, 2, 3, 0], [1, 2, 3, 0], [1, 1, 1, 2, 2]]
    assert list(tally.values()) == [1, 1]


def test_duplicates_have_ids_of_their_own(make, corpus):
    ids = [example["id"] for example in make(corpus).cut(map(Document, tiny.documents(1) * 3), SkipCounter())]
    assert len(set(ids)) == len(ids) >= 3


@MODES
def test_each_epoch_has_every_training_window_once_in_a_new_order(make, corpus, is_streamed):
    data = make(corpus, is_streamed)
    first, second = epochs(data, 2)
    every = {example["id"] for example in data.cut(map(Document, tiny.documents(120)), SkipCounter())}
    held_out = {example["id"] for examples in data.held_out.values() for example in examples}
    assert sorted(first) == sorted(second) == sorted(every - held_out)
    assert first != second
    assert first != epochs(make(corpus, is_streamed, seed=1), 1)[0]


@MODES
def test_no_document_and_no_duplicate_straddles_the_splits(make, tmp_path, is_streamed):
    texts = tiny.documents(60)
    tiny.write_jsonl(tmp_path / "a.jsonl", texts)
    tiny.write_jsonl(tmp_path / "b.jsonl", [text.replace(". ", ".\n") for text in texts] + texts)
    data = make(tmp_path, is_streamed, validation_share=0.2, test_share=0.2)
    owner = {
        e["id"]: n
        for n, text in enumerate(texts)
        for t in (text, text.replace(". ", ".\n"))
        for e in data.cut([Document(t)] * 3, SkipCounter())
    }
    sides = [epochs(data, 1)[0], *([example["id"] for example in examples] for examples in data.held_out.values())]
    documents = [{owner[window] for window in side} for side in sides]
    assert all(documents)
    assert sum(map(len, documents)) == len(set().union(*documents)) == 60


@pytest.mark.parametrize(("count", "tested"), [(2, 0), (3, 1), (4, 1)])
def test_a_corpus_of_a_few_documents_still_gets_its_splits(make, tmp_path, count, tested):
    data = make(tiny.write_jsonl(tmp_path / "a.jsonl", tiny.documents(count)))
    assert [len({example["document"] for example in examples}) for examples in data.held_out.values()] == [1, tested]
    assert data.epoch_examples > 0


@MODES
def test_a_saved_position_goes_on_where_it_was(make, corpus, is_streamed):
    options = {"batch_size": 7, "reuse": 2, "reuse_span": 5}
    unbroken, states, batches = make(corpus, is_streamed, **options), [], []
    for batch in islice(steps(unbroken), 130):
        states.append(unbroken.state_dict())
        batches.append(batch)
    assert unbroken.epoch >= 1
    for stop in range(0, 120, 9):
        resumed = make(corpus, is_streamed, **options)
        resumed.load_state_dict(states[stop])
        assert list(islice(steps(resumed), 9)) == batches[stop + 1 : stop + 10]
        assert resumed.state_dict() == states[stop + 9]


@MODES
def test_workers_do_not_change_the_order(make, corpus, is_streamed):
    plain, with_workers = (make(corpus, is_streamed, batch_size=3, num_workers=count) for count in (0, 2))
    collate = with_workers.collate
    with_workers.collate = lambda examples: {**collate(examples), "process": os.getpid()}
    batches = list(islice(steps(with_workers), 20))
    processes = {batch.pop("process") for batch in batches}
    assert len(processes - {os.getpid()}) == (1 if is_streamed else 2)
    assert batches == list(islice(steps(plain), 20))
    with_workers.teardown("fit")


@given(st.integers(1, 30), st.integers(1, 4), st.integers(1, 9))
def test_reuse_goes_through_each_span_several_times(count, reuse, span):
    plain = [i for start in range(0, count, span) for _ in range(reuse) for i in range(start, min(start + span, count))]
    assert [visited(offset, count, reuse, span) for offset in range(count * reuse)] == plain


@MODES
def test_what_is_skipped_is_counted_once(make, tmp_path, is_streamed):
    source = tiny.write_jsonl(tmp_path / "train.jsonl", ["Short", *tiny.documents(30), "", "Brief"])
    for name in ("validation", "test"):
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", tiny.documents(2, seed=5))
    source.write_text(source.read_text() + "{broken\n" + source.read_text().splitlines()[1])
    data = make(tmp_path, is_streamed, on_bad_row="skip")
    epochs(data, 2)
    counts = Counter({what.split()[0]: count for what, count in data.tally.items()})
    assert (counts["documents"], counts["rows"], counts["broken"]) == (2, 1, 1)


def test_an_edit_changes_the_fingerprint_and_the_windows_but_a_touch_does_not(make, tmp_path):
    source = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.documents(30))
    before = make(source)
    os.utime(source, (0, 0))
    assert make(source).fingerprint == before.fingerprint
    source.write_text(source.read_text().replace("mayor", "major"))
    after = make(source)
    assert after.fingerprint != before.fingerprint
    assert set(epochs(after, 1)[0]) != set(epochs(before, 1)[0])


def test_a_cache_is_built_once_and_never_seen_half_built():
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.2)
        (folder / "file").write_text("whole")

    with pytest.raises(ZeroDivisionError):
        build_once("shared", lambda folder: (folder / "file").write_text("half") / 0)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: (build_once("shared", build) / "file").read_text(), range(4)))
    assert found == ["whole"] * 4
    assert len(builds) == 1
