"""Folders of writing as people keep them. The notes are model-written."""

import gzip
import os

import pytest
import tiny
from probes import callbacks
from test_layouts import workbook

from steerlet.data.corpus import Corpus
from steerlet.data.documents import SkipCounter
from steerlet.data.settings import ReadSettings
from steerlet.errors import DataError

# As `inspect` reads a folder, and as a voice does.
EITHER_READER = pytest.mark.parametrize("reading", [{}, {"markdown": True, "text_unit": "file"}], ids=["any", "voice"])
EITHER_KIND = pytest.mark.parametrize("suffix", [".md", ".txt"])


def write(folder, names):
    """Each file holds its own name."""
    for name in names:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name, "utf-8")
    return sorted(names)


def numbered(pattern, count):
    return [pattern.format(number) for number in range(count)]


def read(source, **reading):
    """The sorted texts of each split, and all that the reader tells of the files."""
    corpus = Corpus(str(source), ReadSettings(**reading))
    texts = {}
    for split, shards in corpus.splits.items():
        texts[split] = sorted(document.text for document in corpus.documents(shards, SkipCounter()))
    return texts, "\n".join(corpus.notes)


@EITHER_READER
@EITHER_KIND
@pytest.mark.parametrize(
    "stems",
    [
        numbered("Journal/{}", 4) + numbered("Dev/{}", 20),
        numbered("Journal/{}", 4) + numbered("Dev/{}", 20) + numbered("Training/{}", 20),
        numbered("{}", 4) + numbered("Training/{}", 20),
        [*numbered("{}", 20), "Training"],
        [*numbered("{}", 20), "Val"],
        [*numbered("{}", 20), "Test 1 reflections", "Test-1 reflections"],
        [*numbered("{}", 20), "Train", "Test"],
        [*numbered("Dev diary {}", 20), "Training log"],
    ],
    ids=lambda stems: stems[-1],
)
def test_a_note_or_its_folder_may_have_a_splits_name(tmp_path, stems, suffix, reading):
    names = write(tmp_path, [stem + suffix for stem in stems])
    assert read(tmp_path, **reading)[0] == {"train": names}


@EITHER_KIND
@pytest.mark.parametrize("others", [[], ["about"]])
def test_notes_that_are_laid_out_as_splits_are_splits(tmp_path, suffix, others):
    train = write(tmp_path, numbered("train/{}" + suffix, 12))
    validation = write(tmp_path, numbered("dev/{}" + suffix, 2))
    write(tmp_path, [stem + suffix for stem in others])
    texts, told = read(tmp_path)
    assert texts == {"train": train, "validation": validation}
    assert (f"Named for no split, and not read: about{suffix}" in told) == bool(others)


def test_a_splits_name_that_is_not_taken_for_one_is_told_and_may_be_a_label(cli, tmp_path):
    write(tmp_path, numbered("Sales/{}.txt", 6) + numbered("Dev/{}.txt", 6))
    said = cli("inspect", ".", "--dump")
    assert [row["label"] for row in said.rows] == ["Dev"] * 6 + ["Sales"] * 6
    assert "and not as splits: Dev" in said.err


STRAYS = {
    "budget.xlsx": lambda path: workbook(path, May=[["item", "cost"], ["tea", 2]]),
    "quotes.xlsx": lambda path: workbook(path, May=[["text"], ["A quote"]]),
    "backup.gz": lambda path: path.write_bytes(gzip.compress(b"An old note")),
    "budget.csv": lambda path: path.write_text("item,cost\ntea,2\n"),
    "train.csv": lambda path: path.write_text("leaves,arrives\n9:00,9:40\n"),
    "settings.json": lambda path: path.write_text('{"theme": "dark"}'),
}


@EITHER_READER
@EITHER_KIND
@pytest.mark.parametrize("stray", STRAYS)
def test_a_stray_file_is_named_and_displaces_no_notes(tmp_path, stray, suffix, reading):
    names = write(tmp_path, numbered("{}" + suffix, 20))
    STRAYS[stray](tmp_path / stray)
    texts, told = read(tmp_path, **reading)
    assert texts == {"train": names}
    assert stray in told


def test_a_few_txt_files_displace_no_markdown_notes(tmp_path):
    names = write(tmp_path, [*numbered("{}.md", 20), "todo.txt", "long.markdown"])
    assert read(tmp_path)[0] == {"train": names}


def test_notes_beside_a_table_of_texts_are_read_with_it_or_the_user_is_asked(tmp_path):
    names = write(tmp_path, numbered("{}.md", 20))
    tiny.write_jsonl(tmp_path / "tweets.jsonl", ["A tweet"])
    with pytest.raises(DataError, match=r"20 Markdown files beside tweets\.jsonl.*--data\.markdown true"):
        read(tmp_path)
    assert read(tmp_path, markdown=True)[0] == {"train": [*names, "A tweet"]}


def test_each_kind_that_is_not_read_is_named_with_its_count(tmp_path):
    write(tmp_path, numbered("{}.html", 5) + numbered("{}.RTF", 2) + ["z.eml", "Makefile"])
    counts = ["5 .html files", "2 .rtf files", "1 .eml file", "1 file with no extension"]
    with pytest.raises(DataError, match="no data files") as refusal:
        read(tmp_path)
    assert all(count in str(refusal.value) for count in counts)
    write(tmp_path, ["a.md", "b.md"])
    told = read(tmp_path)[1]
    assert all(count in told for count in counts)


def test_a_subfolder_that_cannot_be_listed_is_an_error(tmp_path, monkeypatch):
    write(tmp_path, ["a.md", "locked/b.md"])
    scandir = os.scandir

    def refusing(path):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    with pytest.raises(DataError, match="locked cannot be read: Permission denied"):
        read(tmp_path)


def test_the_advice_for_one_windows_file_suits_the_others(cli, tmp_path):
    write(tmp_path, numbered("café {}.md", 3))
    (tmp_path / "old.md").write_text("One.\n\nA café.\n", "cp1252")
    told = cli("inspect", ".", code=2).err
    assert "old.md, line 3" in told
    assert "as UTF-8" in told
    assert "--data.encoding" not in told
    assert "--data.encoding cp1252" in cli("inspect", "old.md", code=2).err


@pytest.mark.parametrize(("source", "run_dir"), [(".", "runs/first"), ("**/*.*", "runs/first"), (".", ".")])
def test_a_run_inside_its_source_resumes(train, tmp_path, source, run_dir):
    tiny.write_jsonl(tmp_path / "news.jsonl", tiny.documents(60))
    given = {"data.source": source, "trainer.max_steps": 2}
    train(run_dir, {**given, **callbacks(Signal={"step": 0})}, code=143)
    assert "Resuming from step 1" in train(run_dir, given).err
    assert "is finished" in train(run_dir, given).err


def test_models_and_the_cache_are_no_data(tmp_path, monkeypatch):
    monkeypatch.setenv("STEERLET_CACHE", str(tmp_path / "cache"))
    write(tmp_path, ["steered/model.safetensors", "steered/merges.txt", "cache/rows-1/notes.json"])
    names = write(tmp_path, ["a.md", "runs/marathon.md", "runs/config.yaml"])
    texts, told = read(tmp_path)
    assert texts == {"train": names[:1] + names[2:]}
    assert "not read: cache, steered" in told
