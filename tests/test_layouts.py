"""Labels and layouts as people really bring them. The inputs are model-written."""

import datetime
import json
import shutil

import datasets
import openpyxl
import pytest
import tiny
from test_reader import INPUTS, ROWS, read

import steerlet
from steerlet.data.words import read_words
from steerlet.errors import DataError

MORE = INPUTS / "more"


@pytest.fixture
def head(cli, models, tmp_path):
    def call(source, *flags, code=0):
        given = [
            "--config=attribute",
            "--model.lm",
            models["gpt2"],
            "--data.max_tokens=16",
            "--trainer.accelerator=cpu",
        ]
        said = cli(
            "train", *given, "--data.source", source, "--run_dir=run", "--trainer.max_steps=3", *flags, code=code
        )
        said.results = json.loads((tmp_path / "run/results.json").read_text()) if not code else None
        return said

    return call


@pytest.mark.parametrize(
    ("name", "flags", "labels", "unlabelled"),
    [
        ("float_labels", [], ["0", "1"], 1),
        ("hidden_test", [], ["0", "1"], 6),
        ("unlabelled_test", ["--data.label_column=sentiment"], ["negative", "positive"], 20),
        ("classlabel.parquet", [], ["negative", "positive"], 0),
        ("saved_to_disk", [], ["negative", "positive"], 0),
        ("folder_per_class", [], ["negative", "positive"], 0),
    ],
)
def test_a_head_finds_the_two_labels(head, name, flags, labels, unlabelled):
    said = head(MORE / name, *flags)
    assert steerlet.load("run").labels == labels
    assert said.results["skipped"].get("rows with no label skipped", 0) == unlabelled


def test_a_cap_on_a_sorted_test_file_leaves_both_classes(head):
    confusion = head(MORE / "sorted_test", "--data.max_documents=20").results["confusion"]
    assert min(row["as negative"] + row["as positive"] for row in confusion) >= 5


def test_scores_are_refused_with_what_takes_them_and_grades_are_not(head, tmp_path):
    told = head(MORE / "continuous_labels.csv", code=2).err
    assert "look like scores" in told
    assert "--model.reward" in told
    head(tiny.write_rows(tmp_path / "a.jsonl", [{"text": f"Row {n}", "label": n % 10 / 2} for n in range(80)]))
    assert steerlet.load("run").labels[:3] == ["0", "0.5", "1"]


def test_minus_one_is_a_label_where_training_rows_have_it(head, tmp_path):
    head(tiny.write_rows(tmp_path / "a.jsonl", [{"text": f"Row {n}", "label": [1, -1.0][n > 30]} for n in range(40)]))
    assert steerlet.load("run").labels == ["-1", "1"]


def test_spellings_of_one_label_are_shown_with_their_counts(cli, head, tmp_path):
    labels = ["positive"] * 9 + ["negative"] * 8 + ["positive."] * 2 + ["Negative "]
    source = tiny.write_rows(tmp_path / "a.jsonl", [{"text": f"Row {n}", "label": x} for n, x in enumerate(labels)])
    for told in (head(source).err, cli("inspect", source).out):
        assert "'positive' (9) and 'positive.' (2)" in told
        assert "'negative' (8) and 'Negative ' (1)" in told
    assert steerlet.load("run").labels == ["negative", "positive"]


@pytest.mark.parametrize("name", ["classlabel.parquet", "float_labels/train.csv"])
def test_a_number_names_its_class(head, name):
    head(MORE / name)
    assert steerlet.load("run").index("1") == steerlet.load("run").index("1.0") == 1


def test_a_saved_dataset_gives_its_documents_and_its_splits(cli):
    rows = cli("inspect", MORE / "saved_to_disk", "--dump").rows
    assert (len(rows), {row["label"] for row in rows}) == (20, {"negative", "positive"})
    parts = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test", "unsupervised")}
    datasets.DatasetDict(parts).save_to_disk("saved")
    said = cli("inspect", "saved", "--dump", "--split=test")
    assert (said.rows, "not read: unsupervised" in said.err) == ([{"text": "test"}], True)


def test_folders_are_labels_under_splits_too(cli):
    for split in ("train", "test"):
        shutil.copytree(MORE / "folder_per_class", f"data/{split}")
    wanted = [
        {"text": x.read_text().strip(), "label": x.parent.name} for x in sorted(MORE.glob("folder_per_class/*/*"))
    ]
    assert cli("inspect", "data", "--dump", "--split=test").rows == wanted


@pytest.mark.parametrize("name", ["messages.jsonl", "completion.jsonl"])
def test_exchanges_are_prompts_and_responses(name):
    assert [(x["prompt"][:4], x["response"][:6]) for x in read(MORE / name)[0]] == [
        ("How ", "Cover "),
        ("Why ", "A thin"),
        ("What", "A deep"),
    ]


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_may_be_saved_as_jsonl(tmp_path, indent):
    assert read(tmp_path / "a.jsonl", json.dumps(ROWS, indent=indent) + "\n")[0] == ROWS
    lines = "\n".join(map(json.dumps, [["no row"], *ROWS]))
    assert read(tmp_path / "a.jsonl", lines, on_bad_row="skip")[0] == ROWS


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_dotted_name_reaches_a_nested_field(tmp_path, suffix):
    rows = datasets.Dataset.from_list([{"review": {"Body": x["text"], "tags": [x["label"]]}} for x in ROWS])
    (rows.to_json if suffix == "jsonl" else rows.to_parquet)(path := tmp_path / f"a.{suffix}")
    assert read(path, text_column="review.body", label_column="review.tags.0")[0] == ROWS
    for columns in ({"text_column": "review.title"}, {"text_column": "review.body", "label_column": "review.stars"}):
        with pytest.raises(DataError, match=r"no field .* it has 'Body', 'tags'"):
            read(path, **columns)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


HEADER, FIRST, SECOND = ["text", "label"], *([row["text"], row["label"]] for row in ROWS)


@pytest.mark.parametrize(
    "sheets",
    [
        {"a": [HEADER, FIRST, SECOND]},
        {
            "a": [
                ["Reviews of May"],
                [],
                ["Text"],
                [None, " LABEL", "Text "],
                [1, *FIRST[::-1]],
                [],
                [" "],
                [2, *SECOND[::-1]],
            ]
        },
        {"Notes": [["Read me"]], "May": [HEADER, FIRST, HEADER], "Empty": [], "June": [HEADER[::-1], SECOND[::-1]]},
    ],
)
def test_every_spelling_of_a_workbook_gives_the_clean_rows(tmp_path, sheets):
    assert read(workbook(tmp_path / "a.XLSX", **sheets))[0] == ROWS


def test_a_workbooks_cells_sheets_and_faults(cli, tmp_path):
    cells = [HEADER, [42, 1.0], [datetime.date(2020, 1, 2), True]]
    workbook(tmp_path / "a.xlsx", Train=cells, test=[HEADER, FIRST], Notes=[["Read me"]])
    said = cli("inspect", tmp_path, "--dump", "--split=train")
    assert said.rows == [{"text": "42", "label": "1"}, {"text": "2020-01-02", "label": "true"}]
    assert "not read: Notes" in said.err
    workbook(tmp_path / "b.xlsx", May=[["Export"], ["body", "stars"], FIRST])
    assert (
        "sheet 'May': there is no column 'text'; the columns are 'body', 'stars'"
        in cli("inspect", "b.xlsx", code=2).err
    )
    (tmp_path / "c.xlsx").write_text("text,label")
    assert "cannot be read as a workbook" in cli("inspect", "c.xlsx", code=2).err


def test_a_missing_label_column_is_named(cli):
    told = cli("inspect", MORE / "unlabelled_test", "--data.label_column=mood", code=2).err
    assert "no column 'mood'; the columns are 'text', 'sentiment'. Name one with --data.label_column" in told


@pytest.mark.parametrize("text", ["雨，雪，风，云", "雨、雪；风,云。", "\ufeff“雨”　\r\n\r\n「雪」\r\n风\r\n云"])
def test_every_spelling_of_a_chinese_list(tmp_path, text):
    (tmp_path / "a.txt").write_text(text, "utf-8")
    assert (
        read_words(str(tmp_path / "a.txt")).words
        == read_words(str(MORE / "words_zh_commas.txt")).words
        == tuple("雨雪风云")
    )


def test_inspect_tells_what_training_will_do(cli, models, tmp_path):
    (tmp_path / "data").mkdir()
    texts = ["a b c a b c a b c", "a b c", "a b", "a a a b b c"]
    for split, own in {"train": texts, "validation": ["c c c c", "a  b c"], "test": ["b b b b b"]}.items():
        tiny.write_rows(
            tmp_path / f"data/{split}.jsonl", [{"text": x, "label": "xy"[n > 0]} for n, x in enumerate(own)]
        )
    flags = ["--model.lm", models["letters"], "--model.network=light", "--data.prefix_tokens", "3"]
    told = cli("inspect", "data", "--config", "energy", *flags, "--data.continuation_tokens=2").out.splitlines()
    assert told[:2] == ["train: 4 windows from 4 documents", "  labels: y 3 (75%), x 1 (25%)"]
    assert "1 document too short" in told[2]
    assert "validation: 2 windows from 2 documents, of which it uses 2" in told
    assert told[-1] == "1 text in both train and validation, such as 'a b c'"
    told = cli("inspect", "--config=attribute", "--model.lm", models["letters"], "--data.max_tokens=4", "data").out
    assert "train: 4 labelled texts from 4 documents\n  labels: y 3 (75%), x 1 (25%)\n  2 texts cut" in told


def test_an_accent_may_be_saved_apart_from_its_letter(head, models, tmp_path):
    apart = "cafe\u0301"
    labels = ["café"] * 9 + ["tea"] * 9 + [apart] * 2
    head(tiny.write_rows(tmp_path / "a.jsonl", [{"text": f"Row {n}", "label": x} for n, x in enumerate(labels)]))
    assert steerlet.load("run").labels == ["café", "tea"]
    steered = {"lm": models["gpt2"], "method": "weighted", "strength": 8, "max_new_tokens": 12}
    found, clean = (steerlet.generate("The", words=[word], **steered)[0] for word in (apart, "café"))
    assert (found.text, found.scores) == (clean.text, clean.scores)
