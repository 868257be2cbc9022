"""Files as people save them."""

import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from steerlet.data.corpus import Corpus
from steerlet.data.documents import SkipCounter
from steerlet.data.settings import MAX_ROW_CHARACTERS, ReadSettings
from steerlet.errors import DataError

INPUTS = Path(__file__).parent / "inputs"
ROWS = [{"text": "Café, open", "label": "good"}, {"text": 'Said "no"', "label": "bad"}]
CSV = 'text,label\n"Café, open",good\n"Said ""no""",bad\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(path, content=None, **settings):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    corpus, tally = Corpus(str(path), ReadSettings(**settings)), SkipCounter()
    corpus.check()
    return [document.as_row() for document in corpus.documents(corpus.splits["train"], tally)], tally


@pytest.mark.parametrize(("name", "expected"), json.loads((INPUTS / "expected.json").read_text()).items())
def test_inspect_gives_the_expected_rows_or_refusal(cli, name, expected):
    if "rows" in expected:
        assert cli("inspect", INPUTS / name, "--dump").rows == expected["rows"]
    else:
        told = cli("inspect", INPUTS / name, "--dump", code=2).err.replace(str(INPUTS), "")
        assert all(part in told for part in expected["refused_naming"]), told


SPELLINGS = [
    ("a.csv", CSV.encode("utf-8-sig")),
    ("a.csv", CSV.encode("utf-16")),
    ("a.csv", CSV.encode("utf-32")),
    ("a.csv", CSV.replace("\n", "\r\n")),
    ("a.csv", CSV.replace("\n", "\r")),
    ("a.csv", CSV.rstrip()),
    ("A.CSV", CSV.replace("text,label", " TEXT ,Label")),
    ("a.csv", "Export of May\n\n,\n" + CSV + ",\n\n"),
    ("a.csv", "Text\n" + CSV),
    ("a.csv", 'sep=;\ntext;label\nCafé, open;good\n"Said ""no""";bad\n'),
    ("a.csv", 'text|label\nCafé, open|good\nSaid "no"|bad\n'),
    ("a.csv", 'text, label\n"Café, open", good\n"Said ""no""", bad\n'),
    ("a.csv", ',label,text,,\n0,good,"Café, open",,\n1,bad,"Said ""no"""\n'),
    ("a.csv", 'text,label\n"Café, open",good\n\ufefftext,label\n"Said ""no""",bad\n'),
    ("a.csv", CSV.encode("utf-16-le")),
    ("a.csv.gz", gzip.compress(CSV.encode("utf-16"))),
    ("a.tsv", 'text\tlabel\nCafé, open\tgood\nSaid "no"\tbad\n'),
    ("a.tsv", '"text"\t"label"\n"Café, open"\t"good"\n"Said ""no"""\t"bad"\n'),
    ("a.jsonl", JSONL.encode("utf-8-sig").replace(b"\n", b"\r\n\r\n")),
    ("a.jsonl", JSONL.replace('"text"', '"Text"')),
    ("a.jsonl.zst", b"".join(zstandard.compress(line.encode()) for line in JSONL.splitlines(True))),
    ("a.json", JSONL),
    ("a.json", json.dumps(ROWS, indent=2)),
    ("a.json", json.dumps({"version": 1, "data": ROWS})),
    ("m[1].jsonl", JSONL),
]


@pytest.mark.parametrize(("name", "content"), SPELLINGS, ids=range(len(SPELLINGS)))
def test_every_spelling_gives_the_clean_rows(tmp_path, name, content):
    assert read(tmp_path / name, content)[0] == ROWS


CELLS = st.text(st.sampled_from('ab é,;"\t\n|\\\u2028'), min_size=1, max_size=12).filter(str.strip)


@given(
    st.lists(CELLS, min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, texts, separator, quoting):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, quoting=quoting).writerows(
        [("id", "text", "label"), *((1, t, "x") for t in texts)]
    )
    rows, _ = read(tmp_path_factory.getbasetemp() / "written.csv", out.getvalue())
    assert [row["text"] for row in rows] == texts


def test_two_stray_quotes_in_a_tsv_merge_no_rows(tmp_path):
    rows, _ = read(tmp_path / "a.tsv", 'text\tlabel\n"Best\tgood\nFine\tgood\nat 5"\tbad\n')
    assert [row["text"] for row in rows] == ['"Best', "Fine", 'at 5"']


def test_values_stay_as_they_were_written(tmp_path):
    rows, _ = read(tmp_path / "a.jsonl", '{"text": 1.50, "label": 0}\n{"text": " a\\nb ", "label": true}\n')
    assert rows == [{"text": "1.50", "label": "0"}, {"text": " a\nb ", "label": "true"}]


def test_labels_that_differ_in_case_or_spaces_are_one_label(tmp_path):
    rows, tally = read(tmp_path / "a.csv", "text,label\na,Very good\nb, very  GOOD \nc,bad\n")
    assert [row["label"] for row in rows] == ["Very good", "Very good", "bad"]
    assert list(tally.values()) == [1]


@pytest.mark.parametrize(
    "row", [{"sentences": ["A.", "B."]}, {"sections": [{"name": "n", "text": "A."}]}, {"prompt": "A", "response": "B"}]
)
def test_other_forms_of_row_are_kept_whole(tmp_path, row):
    assert read(tmp_path / "a.jsonl", json.dumps(row))[0] == [row]


def test_parquet_is_read_by_its_needed_columns(tmp_path):
    table = pyarrow.table({"Body": ["one", None], "label": [3, 4], "image": [b"\xff", b"\0"]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", text_column="body") == (
        [{"text": "one", "label": "3"}],
        {"rows with no text skipped": 1},
    )


@pytest.mark.parametrize(
    ("unit", "texts"), [("auto", ["a", "b", "c"]), ("paragraph", ["a\nb", "c"]), ("file", ["a\nb\n\nc"])]
)
def test_the_unit_of_a_text_file(tmp_path, unit, texts):
    rows, _ = read(tmp_path / "a.txt", "\ufeffa\r\nb\r\n\r\nc\r\n", text_unit=unit)
    assert [row["text"] for row in rows] == texts


BROKEN_ROWS = [
    ("a.jsonl", b'{"text": "ok"}\n{"text": "caf\xe9"}\n{"text": "ok"}\n', "line 2.*cp1252"),
    ("a.jsonl", '{"text": "ok"}\n{"text": "\\ud83d"}\n{"text": "ok"}\n', "line 2"),
    ("a.jsonl", '{"text": "ok"}\n{"text": ["x"]}\n{"text": "ok"}\n', "line 2.*list"),
    ("a.jsonl", '{"text": "ok"}\n[1]\n{"text": "ok"}\n', "line 2.*not an object"),
    ("a.jsonl", '{"text": "ok"}\n{"body": "x"}\n{"text": "ok"}\n', "line 2.*'body'"),
    ("a.jsonl", '{"text": "ok"}\n{"text": "x", "m": ' + "[" * 70 + "]" * 70 + '}\n{"text": "ok"}\n', "line 2.*nested"),
    ("a.jsonl", '{"text": "ok"}\n' + "[" * 10**6 + '\n{"text": "ok"}\n', "line 2.*nested"),
    ("a.csv", 'text,id\nok,1\n"never closed,2\nok,3\n', "line 3.*quote"),
    ("a.csv", "text,id\nok,1\nno id\nok,3\n", "line 3.*1 cell "),
    ("a.csv", "text,id\nok,1\nslow, noisy,2\nok,3\n", "line 3.*3 cells"),
    ("a.txt", b"ok\ncaf\xe9\nok\n", "line 2"),
]


@pytest.mark.parametrize(("name", "content", "told"), BROKEN_ROWS, ids=range(len(BROKEN_ROWS)))
def test_a_broken_row_is_located_or_skipped_and_counted(tmp_path, name, content, told):
    with pytest.raises(DataError, match=f"{name}, {told}"):
        read(tmp_path / name, content)
    assert read(tmp_path / name, on_bad_row="skip") == ([{"text": "ok"}] * 2, {"broken rows skipped": 1})


BROKEN_FILES = [
    ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "cannot be read"),
    ("a.jsonl.zst", zstandard.compress(JSONL.encode())[:-4], "ended before"),
    ("a.jsonl", '{"body": "x"}\n', "no row can be read.*'body'"),
    ("a.json", '[\n{"text": "x"},\n{"te', "line 3"),
    ("a.parquet", "text\nx\n", "Parquet"),
    ("a.jsonl", gzip.compress(JSONL.encode()), "Add .gz"),
    ("a.csv", "text,label\n", "holds no text"),
    ("a.csv", "\n,\n", "holds no text"),
    ("a.csv", "text,text\na,b\n", "2 columns are named"),
    ("a.tsv", "stars\treview\n5\tA fine day out\n1\tNot worth it\n", "'stars', 'review'"),
    ("a.txt.gz", gzip.compress(b"a" * (MAX_ROW_CHARACTERS + 1)), "line 1: a row may hold"),
    ("a.xlsx", "PK", "Save it again"),
]


@pytest.mark.parametrize(("name", "content", "told"), BROKEN_FILES, ids=range(len(BROKEN_FILES)))
def test_a_broken_file_is_refused_even_when_rows_may_be_skipped(tmp_path, name, content, told):
    with pytest.raises(DataError, match=told) as refusal:
        read(tmp_path / name, content, on_bad_row="skip")
    assert name in str(refusal.value)


def test_a_row_at_the_limit_is_read(tmp_path):
    assert len(read(tmp_path / "a.txt", "a" * MAX_ROW_CHARACTERS + "\n")[0][0]["text"]) == MAX_ROW_CHARACTERS


def test_an_encoding_can_be_named(tmp_path):
    assert read(tmp_path / "a.csv", CSV.encode("cp1252"), encoding="cp1252")[0] == ROWS


def test_inspect_tells_counts_labels_lengths_and_skips(cli, tmp_path):
    (tmp_path / "train.csv").write_text("Title\ntext,label\none two three,a\n\none,A\n,b\n")
    (tmp_path / "validation.csv").write_text("text,label\nfour five,b\n")
    (tmp_path / "test.csv").write_text("text,label\nsix,b\n")
    assert cli("inspect", ".").out.splitlines() == [
        ".: 4 documents in 3 files",
        "train: 2 documents, 4 words (shortest 1, median 1, longest 3)",
        "validation: 1 document, 2 words (shortest 2, median 2, longest 2)",
        "test: 1 document, 1 word (shortest 1, median 1, longest 1)",
        "labels: a 2, b 2",
        "The labels 'a' (1) and 'A' (1) are read as one, 'a'.",
        "1 blank row skipped; 1 label changed to the spelling in which they first came; "
        "1 line above the header skipped; 1 row with no text skipped",
    ]


def test_inspect_tells_of_splits_that_the_hash_leaves_empty(cli, tmp_path):
    (tmp_path / "train.txt").write_text("one\n")
    (tmp_path / "validation.txt").write_text("two\n")
    assert "leaves test empty" in cli("inspect", ".").out
    assert "empty" not in cli("inspect", ".", "--split", "validation").out
