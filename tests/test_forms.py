"""Rows as the field's tools write them, and the flags that name any other columns. The inputs are model-written."""

import csv
import json
import shutil
from pathlib import Path

import datasets
import pytest
import tiny
import torch
import transformers
from test_layouts import workbook
from test_reader import INPUTS, read

import steerlet
from steerlet.data.corpus import Corpus
from steerlet.data.hub import _copy_name
from steerlet.data.prompts import read_prompts
from steerlet.data.settings import ReadSettings
from steerlet.errors import DataError, UserError
from steerlet.keys import digest

FIELD = INPUTS / "field"
ASKED = "Can you mend the kettle in the attic?"
GLAD = "Gladly! I will mend the kettle in the attic!"
CURT = "No. Leave the kettle in the attic alone."


def conversation(*contents, system=None):
    """Turns of the user and the assistant by turns."""
    turns = [{"role": "system", "content": system}] if system else []
    for number, content in enumerate(contents):
        turns.append({"role": "assistant" if number % 2 else "user", "content": content})
    return turns


def pair_in(messages):
    prompt = "\n".join(turn["content"] for turn in messages[:-1])
    return {"prompt": prompt, "response": GLAD, "rejected": CURT, "messages": messages}


FIRST_ROWS = {
    "transcript_pairs.jsonl": pair_in(conversation("Good morning.", "Good morning to you.", ASKED, GLAD)),
    "question_pairs.jsonl": pair_in(conversation(ASKED, GLAD, system="You mend things.")),
    "two_choices.json": {"prompt": f"{ASKED}\n (A) {GLAD}\n (B) {CURT}", "response": "(A)", "rejected": "(B)"},
    "positive_negative.jsonl": {"response": GLAD, "rejected": CURT},
    "two_files": {"text": CURT, "label": "negative"},
    "input_output.jsonl": {"prompt": ASKED, "response": GLAD},
}


@pytest.mark.parametrize("name", FIRST_ROWS)
def test_each_form_of_the_field_is_read_whole(cli, name):
    rows = cli("inspect", FIELD / name, "--dump").rows
    assert rows[0] == FIRST_ROWS[name]
    assert len(rows) == (48 if "rejected" in rows[0] else 96)


def test_two_choices_are_pairs_whose_chosen_reply_is_the_matching_answer(cli):
    assert "read as preference pairs" in cli("inspect", FIELD / "two_choices.json").out
    for row in read(FIELD / "two_choices.json")[0]:
        assert f"{row['response']} Gladly!" in row["prompt"]
        assert f"{row['rejected']} No." in row["prompt"]


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    """A chat model with a token for each byte, which can tell all of these texts apart."""
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    tokenizer = tiny.byte_tokenizer(["<|end|>"], eos_token="<|end|>", chat_template=template)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    torch.manual_seed(0)
    return tiny.save(tmp_path_factory.mktemp("speller"), transformers.LlamaForCausalLM(config), tokenizer)


NO_PROMPT = conversation("Write a few words.")


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("transcript_pairs.jsonl", lambda asked: conversation("Good morning.", "Good morning to you.", asked)),
        ("question_pairs.jsonl", lambda asked: conversation(asked, system="You mend things.")),
        ("positive_negative.jsonl", lambda asked: NO_PROMPT),
        ("two_files", lambda asked: NO_PROMPT),
        ("input_output.jsonl", conversation),
    ],
)
def test_a_vector_starts_from_the_difference_of_the_replies_in_their_context(cli, speller, name, before):
    # With splits of its own, every row of the input is a training row.
    for split in ("train", "validation", "test"):
        if name == "two_files":
            shutil.copytree(FIELD / name, f"data/{split}")
        else:
            Path("data").mkdir(exist_ok=True)
            shutil.copy(FIELD / name, f"data/{split}.jsonl")
    given = {"config": "vector", "model.lm": speller, "data.source": "data", "run_dir": "run", "model.layer": 0}
    given |= {"data.max_tokens": 8, "data.validation_examples": 2, "data.test_examples": 0, "model.keep_kl": None}
    given |= {"trainer.accelerator": "cpu", "trainer.max_steps": 1, "samples.prompts": 1}
    if name == "input_output.jsonl":
        given["data.label_column"] = "category"
    cli("train", *tiny.flags(given))

    model = transformers.AutoModelForCausalLM.from_pretrained(speller)
    tokenizer = transformers.AutoTokenizer.from_pretrained(speller)

    def mean_state(turns, reply):
        context = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        ids = torch.tensor([context + tokenizer(reply, add_special_tokens=False)["input_ids"][:8]])
        return model(ids, output_hidden_states=True).hidden_states[1][0, len(context) :].mean(0)

    wanted = 0
    for line in (FIELD / "question_pairs.jsonl").read_text().splitlines():
        row = json.loads(line)
        turns = before(row["question"])
        wanted += mean_state(turns, row["chosen"]) - mean_state(turns, row["rejected"])
    start = steerlet.load("run").untrained()
    if name in ("two_files", "input_output.jsonl"):
        start = start.toward("positive")
    assert torch.cosine_similarity(start.vectors()[0], wanted, 0) > 0.99999


EXCHANGE = {"prompt": "Hi", "response": "Yes"}
PAIR = {"prompt": "Hi", "response": "Yes", "rejected": "No"}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", "xlsx"])
@pytest.mark.parametrize(
    ("row", "columns", "wanted"),
    [
        ({"text": "Other", "q": "Hi", "a": "Yes"}, {"prompt": "q", "response": "a"}, EXCHANGE),
        ({"question": "Hi", "Answer": "Yes"}, {"response": "answer"}, EXCHANGE),
        ({"query": "Hi", "chosen": "Yes", "rejected": "No"}, {"prompt": "query"}, PAIR),
        ({"history": "Hi", "a": "Yes", "b": "No"}, {"prompt": "history", "chosen": "a", "rejected": "b"}, PAIR),
        ({"prompt": "Hi", "chosen": "No", "rejected": "Yes"}, {"chosen": "rejected", "rejected": "chosen"}, PAIR),
        ({"good": "Yes", "bad": "No"}, {"chosen": "good", "rejected": "bad"}, {"response": "Yes", "rejected": "No"}),
        ({"question": "Hi", "positive": "Yes", "negative": "No"}, {}, PAIR),
        ({"input": "Hi", "output": "Yes"}, {}, EXCHANGE),
    ],
)
def test_columns_are_found_in_every_kind_of_table(tmp_path, suffix, row, columns, wanted):
    path = tmp_path / f"a.{suffix}"
    if suffix == "jsonl":
        tiny.write_rows(path, [row])
    elif suffix == "parquet":
        datasets.Dataset.from_list([row]).to_parquet(path)
    elif suffix == "xlsx":
        workbook(path, sheet=[["A title"], list(row), list(row.values())])
    else:
        with path.open("w") as file:
            csv.writer(file).writerows([["A title"], row, row.values()])
    assert read(path, **{f"{role}_column": name for role, name in columns.items()})[0] == [wanted]


def test_both_sides_may_be_fields_of_one_column():
    rows = datasets.Dataset.from_list([{"prompt": "Hi", "replies": ["No", "Yes"]}])
    corpus = Corpus(rows, ReadSettings(chosen_column="replies.1", rejected_column="replies.0"))
    corpus.check()
    assert corpus.first.as_row() == PAIR


@pytest.mark.parametrize(
    ("row", "columns", "told"),
    [
        ({"q": "Hi", "a": "Yes"}, {}, "no column 'text'.* give --data.prompt_column with --data.response_column"),
        ({"q": "Hi", "a": "Yes"}, {"prompt": "p", "response": "a"}, "no column 'p'.*--data.prompt_column"),
        ({"q": "Hi", "a": "Yes"}, {"prompt": "q"}, "no column for the reply.*--data.response_column"),
        ({"q": "Hi", "a": "Yes"}, {"response": "a"}, "no column for the prompt"),
        ({"q": "Hi", "a": "Yes"}, {"chosen": "a"}, "--data.rejected_column"),
        ({"q": "Hi", "a": "Yes"}, {"prompt": "q", "response": "a", "label": "mood"}, "no column 'mood'"),
        ({"q": "Hi", "chosen": "Yes", "rejected": "No"}, {}, "a reply to nothing.*--data.prompt_column"),
        ({"review": "Fine", "positive": 0.9, "negative": 0.1}, {}, "hold scores.*--data.text_column"),
        ({"chosen": "Human: A\n\nAssistant: B", "rejected": "Human: C\n\nAssistant: D"}, {}, "last message alone"),
        ({"chosen": "Human: A", "rejected": "Human: A"}, {}, "must end with an assistant's"),
    ],
)
def test_a_row_that_does_not_fit_is_refused_with_the_flag_that_helps(tmp_path, row, columns, told):
    settings = {f"{role}_column": name for role, name in columns.items()}
    with pytest.raises(DataError, match=f"line 1: .*{told}"):
        read(tiny.write_rows(tmp_path / "a.jsonl", [row]), **settings)


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"text_column": "a", "prompt_column": "b"}, "makes each row one text"),
        ({"response_column": "a", "chosen_column": "b"}, "cannot go together"),
        ({"chosen_column": "a", "rejected_column": "a"}, "different columns"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(settings, told):
    with pytest.raises(UserError, match=told):
        ReadSettings(**settings)


def test_pairs_that_are_read_with_no_prompt_say_so(cli):
    assert "--data.prompt_column" in cli("inspect", FIELD / "positive_negative.jsonl").err
    assert "--data.prompt_column" not in cli("inspect", FIELD / "transcript_pairs.jsonl").err


@pytest.mark.parametrize("name", ["input_output.jsonl", "two_choices.json"])
def test_where_prompts_are_needed_the_prompts_column_is_read(name):
    assert read_prompts(FIELD / name)[0] == FIRST_ROWS[name]["prompt"]


def test_a_json_list_of_messages_is_one_conversation_unless_a_flag_names_their_content(tmp_path):
    messages = conversation("Hi", "Yes")
    assert read(tmp_path / "a.json", json.dumps(messages))[0] == [EXCHANGE | {"messages": messages}]
    assert read(tmp_path / "a.json", text_column="content")[0] == [{"text": "Hi"}, {"text": "Yes"}]


TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Yes"


@pytest.mark.parametrize(
    ("name", "content", "wanted"),
    [
        ("a.csv", "text,gold,guess\nFine,positive,negative\n", {"text": "Fine"}),
        ("a.csv", "text\ninput,output\n", {"text": "input,output"}),
        ("a.json", json.dumps({"input": "a.txt", "output": [{"text": "Fine"}]}), {"text": "Fine"}),
        ("a.jsonl", json.dumps({"text": "Fine", "positive": "A", "negative": "B"}), {"text": "Fine"}),
        ("a.jsonl", json.dumps({"prompt": "Hi", "completion": "Yes", "input": "A", "output": "B"}), EXCHANGE),
        (
            "a.jsonl",
            json.dumps({"prompt": "Hi", "question": "Why", "chosen": TRANSCRIPT, "rejected": "No"}),
            PAIR | {"response": TRANSCRIPT},
        ),
    ],
)
def test_a_form_of_last_resort_displaces_no_other(tmp_path, name, content, wanted):
    assert read(tmp_path / name, content)[0] == [wanted]


def test_values_that_look_like_a_header_are_none(tmp_path):
    with pytest.raises(DataError, match="the columns are 'review', 'gold', 'guess'"):
        read(tmp_path / "a.csv", "review,gold,guess\nFine,positive,negative\nPoor,bad,bad\n")


def test_a_stray_table_or_sheet_of_last_resort_stays_unread(tmp_path):
    stray = [["input", "output"], ["a.txt", "b.txt"]]
    assert read(workbook(tmp_path / "a.xlsx", Log=stray, Texts=[["text"], ["Fine"]]))[0] == [{"text": "Fine"}]
    notes = tmp_path / "notes"
    notes.mkdir()
    for number in range(10):
        (notes / f"{number}.txt").write_text(f"Note {number}")
    (notes / "log.csv").write_text("input,output\na.txt,b.txt\n")
    assert read(notes)[0] == [{"text": f"Note {number}"} for number in range(10)]


@pytest.mark.parametrize("names", [("one", "two"), ("positive", "negative", "prompts")])
def test_other_files_names_are_no_labels(tmp_path, names):
    for name in names:
        (tmp_path / f"{name}.txt").write_text("Fine")
    assert read(tmp_path)[0] == [{"text": "Fine"}] * len(names)


def test_columns_that_no_flag_names_change_nothing_that_is_stored():
    released = {"text_column": "text", "label_column": "label", "encoding": "utf-8", "text_unit": "auto"}
    released |= {"on_bad_row": "refuse", "subset": None, "markdown": False}
    assert ReadSettings().as_stored() == released
    assert _copy_name("a/b", ReadSettings()) == f"hub-{digest([2, 'a/b', None, 'text', 'label'])}"

    named = ReadSettings(prompt_column="q")
    assert ReadSettings(**named.as_stored()) == named
    assert _copy_name("a/b", named) != _copy_name("a/b", ReadSettings())
