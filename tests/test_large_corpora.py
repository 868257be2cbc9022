"""Corpora too large to read whole: samples, each rank's share, what a run covers, and limits."""

import gzip
import json
import resource
import subprocess
import sys
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
import tiny
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from jobs import assert_same_run
from test_datamodule import steps

import steerlet
from steerlet.data import parts, ranges, sample, shards
from steerlet.data.corpus import Corpus
from steerlet.data.documents import SkipCounter
from steerlet.data.settings import ReadSettings
from steerlet.datamodules.labelled import LabelledDataModule
from steerlet.datamodules.texts import TextDataModule
from steerlet.errors import DataError
from steerlet.evaluation.source import Source
from steerlet.exports.export import read_manifest
from steerlet.lm.frozen import FrozenLM
from steerlet.networks.feature_store import FeatureStore
from steerlet.tokenization.tokens import Tokens

COUNT = 6000
CPU = {"accelerator": "cpu"}


class Numbers(TextDataModule):
    """A document is its number, and gives up to three examples."""

    def cut(self, documents, tally):
        for document in documents:
            self.seen.append(number := int(document.text.split()[0]))
            yield from (
                {"id": 3 * number + i, "document": document.identity(), "tokens": [0]} for i in range(number % 4)
            )

    def collate(self, examples):
        return {"visits": [(example["id"], example["epoch"]) for example in examples]}


def numbers(source, rank=0, ranks=1, **options):
    data = Numbers(source=source, **{"streaming": True, "batch_size": 1, "shuffle_documents": 50, **options})
    data.seen, data._ranks = Seen(), lambda: (rank, ranks)
    data.prepare(SimpleNamespace(fingerprint="numbers", start=[]))
    data.seen.clear()
    return data


class Seen:
    """No list, which would be taken for a setting."""

    def __init__(self):
        self.numbers = []
        self.append, self.clear = self.numbers.append, self.numbers.clear


@pytest.fixture(scope="module")
def sorted_sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sorted")
    rows = [{"text": f"{n} {'é' * 100}", "label": f"source {n * 10 // COUNT}"} for n in range(COUNT)]
    plain = tiny.write_rows(folder / "all.jsonl", rows)
    (folder / "all.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes(), 0))
    (folder / "shards").mkdir()
    for number in range(3):
        table = pyarrow.Table.from_pylist(rows[number * COUNT // 3 :][: COUNT // 3])
        pyarrow.parquet.write_table(table, folder / f"shards/{number}.parquet", row_group_size=700)
    return {"jsonl": plain, "gzip": folder / "all.jsonl.gz", "parquet": folder / "shards", "memory": rows}


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(parts, "SMALL_BYTES", 2**20)
    monkeypatch.setattr("steerlet.data.parquet._RUN_BYTES", 2**14)


@pytest.mark.parametrize("kind", ["jsonl", "gzip", "parquet", "memory"])
def test_a_streams_first_documents_and_a_cap_come_from_every_tenth(sorted_sources, kind, monkeypatch):
    data = numbers(sorted_sources[kind])
    list(islice(steps(data), 600))
    monkeypatch.setattr(sample, "_ENOUGH_ROWS", COUNT // 2)
    drawn = [int(one.text.split()[0]) for one in sample.capped(data.corpus, "train", 1000, SkipCounter())]
    assert len(set(drawn)) == 1000
    for found, factor in ((data.seen.numbers, 2), (drawn, 4)):
        shares = Counter(number * 10 // COUNT for number in found)
        assert len(shares) == 10
        assert max(shares.values()) <= factor * min(shares.values())
    held_out = {example["id"] // 3 * 10 // COUNT for example in data.held_out["validation"]}
    assert (len(held_out), data.coverage(100)["of"]) == (10, pytest.approx(COUNT, rel=0.02))


@given(st.lists(st.text("aé雨 \r", max_size=9), max_size=9), st.sampled_from(["\n", "\r\n"]), st.integers(1, 12))
def test_ranges_of_bytes_hold_each_line_once(tmp_path_factory, lines, end, size):
    (path := tmp_path_factory.getbasetemp() / "ranges.txt").write_bytes(end.join(lines).encode())
    shard, settings = shards.FileShard(path), ReadSettings()
    with pytest.MonkeyPatch.context() as patch:
        for module in (ranges, shards):
            patch.setattr(module, "RANGE_BYTES", size)
        found = [row for part in range(-(-shard.size // size)) for row in shard.part_rows(part, settings)]
    assert [row.content for row in found] == [row.content for row in shard.rows(settings)]
    if "\r" not in "".join(lines):
        assert [str(row.place) for row in found] == [row.place for row in shard.rows(settings)]


@pytest.mark.parametrize(("kind", "counts"), [("jsonl", (2, 5, 1)), ("parquet", (1, 9, 3)), ("jsonl", (9, 9, 2))])
def test_no_example_is_lost_or_repeated_as_the_ranks_change(sorted_sources, kind, counts):
    seen, state = Counter(), None
    for ranks, batches in zip(counts, (900, 2000, None), strict=True):
        each = [
            numbers(sorted_sources[kind], rank, ranks, validation_examples=999, test_examples=999)
            for rank in range(ranks)
        ]
        for data in each:
            if state:
                data.load_state_dict(state)
            for batch in islice(steps(data), batches and batches // ranks):
                seen.update(batch["visits"])
                if not batches and data.epoch:
                    break
        each[0]._others = [data.position for data in each[1:]]
        state = json.loads(json.dumps(each[0].state_dict()))
    held_out = {example["id"] for examples in data.held_out.values() for example in examples}
    every = {3 * number + i for number in range(COUNT) for i in range(number % 4)}
    assert sorted(example for example, epoch in seen.elements() if epoch == 0) == sorted(every - held_out)


def test_a_streams_position_is_stored_and_resumed_as_released_versions_do():
    """The state and the examples after it were recorded from an earlier version."""
    block = {"spans": [[0, 2, 0, 1, 5], [1, 2, 0, 1, 4], [2, 2, 0, 1, 4]], "offset": 0}
    lanes = [[1, 4, 0, 1], [2, 4, 0, 1], [0, 5, 0, 1], [3, 0, 0, 1]]
    share = {"rank": 0, "ranks": 1, "epoch": 0, "blocks": [block], "lanes": lanes, "next": 4}
    stored = {"place": share | {"documents": 12, "tally": {}}, "offset": 9, "others": []}
    source = [f"{number} x" for number in range(600)]

    unbroken = numbers(source, shuffle_documents=6)
    list(islice(steps(unbroken), 12))
    assert unbroken.state_dict() == stored

    resumed = numbers(source, shuffle_documents=6)
    resumed.load_state_dict(stored)
    ids = [batch["visits"][0][0] for batch in islice(steps(resumed), 10)]
    assert ids == [1547, 775, 774, 1554, 1551, 1555, 783, 15, 18, 787]


@pytest.mark.parametrize("ranks", [2, 16])
def test_a_rank_cuts_only_its_own_share(sorted_sources, ranks):
    each = [numbers(sorted_sources["jsonl"], rank, ranks) for rank in range(ranks)]
    for data in each:
        list(islice(steps(data), 200))
    assert max(len(data.seen.numbers) for data in each) <= 200
    assert max(Counter(number for data in each for number in data.seen.numbers).values()) == 1


def test_a_broken_row_deep_in_a_stream_is_named_by_its_line(sorted_sources, tmp_path):
    lines = sorted_sources["jsonl"].read_text().splitlines()
    (tmp_path / "train.jsonl").write_text("\n".join([*lines[:4320], "{broken", *lines[4320:]]))
    for name in ("validation", "test"):
        (tmp_path / f"{name}.jsonl").write_text(lines[1])
    with pytest.raises(DataError, match=r"train\.jsonl, line 4321: it is not whole JSON"):
        list(islice(steps(numbers(tmp_path)), 2 * COUNT))


def test_no_lines_are_counted_for_the_sound_rows_of_a_stream_or_a_sample(sorted_sources, monkeypatch):
    """Counting reads the file from its start, so for every row it would take the square of the file's size."""
    counted = []
    monkeypatch.setattr(ranges.LineAfter, "__int__", lambda line: counted.append(line) or 0)
    data = numbers(sorted_sources["jsonl"])
    assert len(list(islice(steps(data), 20))) == 20
    assert len(list(sample.capped(data.corpus, "train", 37, SkipCounter()))) == 37
    assert not counted


def test_a_capped_head_on_a_sorted_file_sees_every_label_in_every_split(models, tmp_path):
    rows = [{"text": f"Row {n}", "label": "abc"[(n > 300) + (n > 597)]} for n in range(600)]
    for split in ("train", "validation", "test"):
        tiny.write_rows(tmp_path / f"{split}.jsonl", rows)
    data = {"max_documents": 20, "max_tokens": 8}
    run = steerlet.train(
        "attribute",
        lm=models["gpt2"],
        source=tmp_path,
        data=data,
        trainer={**CPU, "max_steps": 2},
        run_dir=tmp_path / "run",
    )
    assert [sum(list(row.values())[1:]) > 0 for row in run.results["confusion"]] == [True] * 3
    assert run.results["coverage"] == {"documents": 20, "of": 600, "limited_by": ["--data.max_documents"]}
    trained = [one.text for one in LabelledDataModule(source=tmp_path, **data).selection.some()]
    assert len(trained) == 20
    assert [
        one.text for one in Source(None, None, read_manifest(run.folder / "export")["training"]).documents("train")
    ] == trained


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_run_says_what_it_covers_and_full_covers_all(cli, models, corpus, tmp_path, is_streamed):
    given = ["--config=language_model", "--model.lm", models["gpt2"], "--data.source", corpus, "--data.max_tokens=90"]
    given += ["--trainer.accelerator=cpu", f"--data.streaming={is_streamed}", "--data.shuffle_documents=8"]
    said = cli("train", *given, "--trainer.max_steps=2", "--run_dir=short")
    assert "of the source's 120 training rows (1" in said.err
    assert "because of --trainer.max_steps. --config full" in said.out
    said = cli("train", "--config=smoke", *given, "--config=full", "--run_dir=whole")
    assert "all of the source's 120 training rows" in said.err
    short, whole = (json.loads((tmp_path / name / "results.json").read_text()) for name in ("short", "whole"))
    assert 14 <= short["coverage"]["documents"] <= 24
    split = Source(None, None, read_manifest(tmp_path / "whole/export")["training"]).split
    trained = sum(
        split(one.identity()) == "train"
        for one in Corpus(corpus, ReadSettings()).documents(
            Corpus(corpus, ReadSettings()).splits["train"], SkipCounter()
        )
    )
    assert whole["coverage"] == {"documents": trained, "of": 120, "limited_by": []}


@pytest.fixture
def pooled(monkeypatch, tmp_path):
    """How many texts each call of the LM pools, in a cache of the test's own."""
    monkeypatch.setenv("STEERLET_CACHE", str(tmp_path / "cache"))
    sizes, pool = [], FrozenLM.pool
    monkeypatch.setattr(
        FrozenLM, "pool", lambda lm, contexts, *more: sizes.append(len(contexts)) or pool(lm, contexts, *more)
    )
    return sizes


@pytest.mark.parametrize("recipe", ["attribute", "bridge_encoder", "bridge_decoder"])
def test_features_are_computed_for_what_a_run_reads(cli, models, encoder, tmp_path, pooled, recipe):
    rows = [{"text": f"{text} {n}.", "label": n % 2} for n, text in enumerate(tiny.documents(400))]
    given = ["--config", recipe, "--config=smoke", "--data.source", tiny.write_rows(tmp_path / "a.jsonl", rows)]
    given += ["--model.lm", models["gpt2"], "--data.max_tokens=64", "--trainer.accelerator=cpu"]
    given += ["--model.encoder", encoder] * (recipe == "bridge_decoder")
    cli("train", *given)
    assert 0 < sum(pooled) < 300
    pooled.clear()
    cli("prepare", *given)
    assert sum(pooled) >= 200
    pooled.clear()
    cli("train", *given, "--data.batch_size=16")
    assert not pooled
    streamed = [
        *given,
        "--data.max_documents=null",
        "--data.streaming=true",
        "--model.schedule=constant",
        "--model.warmup_steps=0",
        "--trainer.val_check_interval=2",
    ]
    cli("train", *streamed, "--run_dir=unbroken")
    cli("train", *streamed, "--run_dir=broken", "--trainer.max_steps=2")
    cli("train", *streamed, "--run_dir=broken")
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")


def test_features_that_were_built_survive_a_stop_and_serve_another_dtype(models, pooled):
    lm = steerlet.load_lm(models["gpt2"], device="cpu")

    def store(model, most=99):
        data = LabelledDataModule(source=[{"text": f"Row {n}", "label": n % 2} for n in range(700)], max_tokens=8)
        data.connect(SimpleNamespace(lm=model))
        data.prepare(model.tokens)
        data.store._compute = lambda texts, real=data.store._compute: real(texts) if len(pooled) < most else 1 / 0
        data.build_features()

    with pytest.raises(ZeroDivisionError):
        store(lm, most=3)
    store(lm)
    store(steerlet.load_lm(models["gpt2"], device="cpu", precision="bf16"))
    assert sum(pooled) == 700


def test_ranks_build_different_pieces_first(tmp_path, monkeypatch):
    firsts = []
    for rank in range(3):
        monkeypatch.setenv("STEERLET_CACHE", str(tmp_path / str(rank)))
        store = FeatureStore("own", lambda texts: firsts.append(texts[0]) or tiny.torch.ones(1, 2))
        store.build([store.put([number]) for number in range(6)], rank, 3)
    assert firsts[::6] == [0, 2, 4]


def test_only_the_opening_of_a_long_text_is_tokenised(models, monkeypatch):
    tokens, text = Tokens.load(models["gpt2"]), " ".join(tiny.documents(300))
    wanted, encode, read = tokens.encode([text])[0], tokens.encode, []
    monkeypatch.setattr(tokens, "encode", lambda texts: read.extend(map(len, texts)) or encode(texts))
    assert tokens.openings([text, "", text[:9]], 50) == [wanted[:50], [], encode([text[:9]])[0][:50]]
    assert sum(read) < len(text) / 10


def test_a_prompts_first_samples_come_before_its_last_are_written(models):
    scored = []
    options = {"lm": models["gpt2"], "samples": 40, "candidates": 2, "batch_size": 5, "max_new_tokens": 2}
    samples = steerlet.stream("A", scorer=lambda prompt, text: scored.append(text) or len(text), **options)
    first = next(samples)
    assert len(scored) == 5
    assert [first, *samples] == steerlet.generate(
        "A", scorer=lambda prompt, text: len(text), **{**options, "batch_size": 80}
    )


def test_small_files_that_expand_without_end_are_refused(tmp_path):
    text, indices = pyarrow.array(["a " * 4_000_000]), pyarrow.array([0] * 2000, pyarrow.int32())
    zeros = pyarrow.ListArray.from_arrays([0, 30_000_000], pyarrow.nulls(30_000_000, pyarrow.string()))
    tables = {"repeated": {"text": pyarrow.DictionaryArray.from_arrays(indices, text)}, "listed": {"sentences": zeros}}
    for name, columns in tables.items():
        pyarrow.parquet.write_table(
            pyarrow.table(columns),
            tmp_path / f"{name}.parquet",
            compression="zstd",
            store_schema=False,
            dictionary_pagesize_limit=2**24,
            write_statistics=False,
        )
    for name, count in {"short.json.zst": 40, "long.json.zst": 250}.items():
        with zstandard.open(tmp_path / name, "wb") as file:
            for part in [b"[", *[b"[]," * 327_680] * count, b"[]]"]:
                file.write(part)
    for path in tmp_path.iterdir():
        assert path.stat().st_size < 40_000
        limit = lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))  # noqa: E731
        said = subprocess.run(
            [sys.executable, "-m", "steerlet", "inspect", path],
            capture_output=True,
            text=True,
            preexec_fn=limit,
            timeout=60,
        )
        assert (said.returncode, path.name in said.stderr) == (2, True), said.stderr
        assert any(cause in said.stderr for cause in ("expands to over", "may hold"))
