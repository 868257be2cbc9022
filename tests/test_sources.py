"""Folders, globs, Hub datasets and the embedded default."""

import gzip

import datasets
import pytest
import tiny
from jobs import assert_same_run

from steerlet.data.corpus import Corpus
from steerlet.data.default import LanguageReference
from steerlet.data.documents import SkipCounter
from steerlet.data.settings import ReadSettings


def texts_by_split(source):
    corpus = Corpus(str(source) if source else LanguageReference(), ReadSettings())
    return {split: [d.text for d in corpus.documents(shards, SkipCounter())] for split, shards in corpus.splits.items()}


@pytest.mark.parametrize(
    "layout",
    [
        {"train": ["train.txt"], "validation": ["dev.txt"], "test": ["Test.txt"], None: ["all.txt", "README.txt"]},
        {"train": ["train-0-of-2.txt", "train-1-of-2.txt"], "validation": ["validation-0-of-1.txt"]},
        {"train": ["train/a.txt", "train/b/c.txt"], "test": ["test/a.txt"], None: [".hidden/a.txt", "notes.md"]},
        {"train": ["news_train.txt"], "test": ["news_test.txt"]},
        {"train": ["flood.txt", "test-ban-talks.txt", "train-derails.txt"]},
        {"train": ["a.txt"], "validation": ["val.txt"]},
    ],
)
def test_a_folders_files_fall_in_the_splits_that_they_are_named_for(tmp_path, layout):
    for name in (name for names in layout.values() for name in names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    assert texts_by_split(tmp_path) == {split: names for split, names in layout.items() if split}


def test_a_glob_takes_only_what_it_matches(corpus):
    assert texts_by_split(corpus / "[ab].jsonl") == {"train": tiny.documents(120)[:30]}


def test_a_folder_of_articles_has_a_document_in_each_file(cli, tmp_path):
    for number in range(10):
        (tmp_path / f"{number}.txt").write_text(f"Title {number}\n\nBody.\n")
    said = cli("inspect", ".", "--dump")
    assert said.rows == [{"text": f"Title {number}\n\nBody."} for number in range(10)]
    assert "--data.text_unit line" in said.err


def test_the_default_corpus_is_prose_without_repeats():
    paragraphs = [paragraph for text in texts_by_split(None)["train"] for paragraph in text.split("\n\n")]
    assert len(set(paragraphs)) == len(paragraphs) > 300
    assert not any(paragraph.startswith(">>>") for paragraph in paragraphs)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The id `someone/news` leads `datasets` to a folder that is laid out like a Hub repository."""
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    texts = tiny.documents(90)
    for name, part in {
        "train-00000-of-00002": texts[:50],
        "train-00001-of-00002": texts[50:80],
        "validation": texts[80:],
    }.items():
        rows = datasets.Dataset.from_dict({"text": part, "label": [1] * len(part)}, features)
        rows.to_parquet(tmp_path / "hub" / "data" / f"{name if '-' in name else name + '-00000-of-00001'}.parquet")
    real = datasets.load_dataset_builder
    monkeypatch.setenv("STEERLET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda _, subset: real(str(tmp_path / "hub"), subset))
    return lambda: monkeypatch.setattr(datasets, "load_dataset_builder", real)


def test_a_hub_dataset_gives_its_splits_and_its_labels_names(cli, hub):
    texts = tiny.documents(90)
    assert texts_by_split("someone/news") == {"train": texts[:80], "validation": texts[80:]}
    assert cli("inspect", "someone/news", "--dump").rows[0] == {"text": texts[0], "label": "good"}
    assert "'text', 'label'" in cli("inspect", "someone/news", "--data.text_column", "body", code=2).err


def test_the_papers_recipes_read_cc_news_as_the_hub_lays_it_out(cli, models, tmp_path, monkeypatch):
    texts, home, real = tiny.documents(400), tmp_path / "cc_news", datasets.load_dataset_builder
    for shard in range(5):
        others = dict.fromkeys(("title", "domain", "date", "description", "url", "image_url"), ["other"] * 80)
        rows = datasets.Dataset.from_dict({**others, "text": texts[shard::5]})
        rows.to_parquet(home / f"plain_text/train-0000{shard}-of-00005.parquet")
    (home / "README.md").write_text(
        "---\nconfigs:\n- config_name: plain_text\n  data_files:\n  - {split: train, path: plain_text/train-*}\n"
        "dataset_info:\n  config_name: plain_text\n  splits:\n  - {name: train, num_examples: 400}\n---\n"
    )
    monkeypatch.setattr(
        datasets,
        "load_dataset_builder",
        lambda name, subset: real(str(tmp_path / name.removeprefix("vblagoje/")), subset),
    )
    given = ["--config=paper/base_lm", "--config=full", "--model.lm", models["gpt2"], "--data.max_tokens=90"]
    given += [
        "--trainer.accelerator=cpu",
        "--trainer.strategy=auto",
        "--trainer.devices=1",
        "--data.validation_share=0.1",
    ]
    said = cli("train", *given, "--trainer.precision=32-true", "--run_dir=run")
    assert "training streamed" in said.err
    assert "all of the source's 400 training rows" in said.err


def test_after_prepare_a_hub_run_needs_no_hub_and_is_the_same_run(cli, train, settings, hub, tmp_path):
    source = {"data.source": "someone/news", "data.shuffle_documents": 8, "data.num_workers": 1}
    assert "streamed" in train("online", source).err
    cli("prepare", *tiny.flags({**settings, **source}))
    hub()
    caches = sorted((tmp_path / "cache").iterdir())
    train("offline", source)
    assert_same_run(tmp_path / "online", tmp_path / "offline")
    assert sorted((tmp_path / "cache").iterdir()) == caches


@pytest.mark.parametrize(
    ("source", "told"), [("nobody/nothing", "Hub dataset"), ("data/a.csv", "does not exist"), (".", "no data files")]
)
def test_a_source_that_is_not_there(cli, source, told):
    assert told in cli("inspect", source, code=2).err


@pytest.mark.parametrize("name", ["valid", "val"])
def test_a_hub_datasets_validation_split_may_have_a_short_name(hub, tmp_path, name):
    (tmp_path / "hub/data/validation-00000-of-00001.parquet").rename(
        tmp_path / f"hub/data/{name}-00000-of-00001.parquet"
    )
    assert texts_by_split("someone/news")["validation"] == tiny.documents(90)[80:]


def test_a_gzipped_file_with_no_inner_extension_is_text(tmp_path):
    (tmp_path / "corpus.gz").write_bytes(gzip.compress("\n".join(tiny.documents(5)).encode()))
    assert texts_by_split(str(tmp_path / "corpus.gz")) == {"train": tiny.documents(5)}
