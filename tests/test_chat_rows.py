"""Conversations as people bring them: what the LM is given of each, and which of its tokens are learned."""

import json

import pytest
import tiny
import transformers
from test_tokens import INPUTS, THINKING, THOUGHT, WITH_TOOLS, chat_lm

import steerlet
from steerlet.data.words import read_words
from steerlet.datamodules.texts import TextDataModule
from steerlet.tokenization.tokens import Tokens

BAKERY = {"role": "system", "content": "You answer for a bakery."}
ASKED, ANSWER = {"role": "user", "content": "When do you open?"}, "At seven, every day.<|im_end|>"
CALL = 'call look_up{"question": "When do you open?"}<|im_end|>'


def rows_of(name):
    return [json.loads(line) for line in (INPUTS / name).read_text().splitlines()]


def learned(source, tokenizer):
    """For each reply of the first row: the ids before it, and its own."""
    data = TextDataModule(source=source if isinstance(source, list) else str(source), max_tokens=400)
    data.tokens = Tokens(tokenizer)
    pieces = [(one["tokens"].tolist(), one["unlearned"] + 1) for one in data.cut([data.corpus.first], data.tally)]
    return [(ids[:start], ids[start:]) for ids, start in pieces]


def messages(name, count):
    return rows_of(name)[0]["messages"][:count]


HISTORY = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Good morning."}]


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("sharegpt.jsonl", [([BAKERY, ASKED], ANSWER)]),
        ("role_case.jsonl", [([ASKED], ANSWER)]),
        (
            "alpaca_history.jsonl",
            [([BAKERY, HISTORY[0]], "Good morning.<|im_end|>"), ([BAKERY, *HISTORY, ASKED], ANSWER)],
        ),
        ("weight_zero.jsonl", [(messages("weight_zero.jsonl", 3), ANSWER)]),
        ("tool_calls.jsonl", [([ASKED], CALL), (messages("tool_calls.jsonl", 3), ANSWER)]),
        ("tool_call_last.jsonl", [([ASKED], f"One moment.{CALL}")]),
    ],
)
def test_the_assistants_tokens_are_learned_after_all_that_came_before(cli, name, wanted):
    tokenizer = chat_lm(WITH_TOOLS)[1]
    assert [(before, tokenizer.decode(reply)) for before, reply in learned(INPUTS / name, tokenizer)] == [
        (tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"], reply)
        for turns, reply in wanted
    ]
    assert len(cli("inspect", INPUTS / name, "--dump").rows) == 3


@pytest.mark.parametrize("reply", ["At dawn", "<think>Hm</think> At dawn"])
def test_a_template_that_rewrites_history_masks_the_right_tokens(reply):
    tokenizer, turns = chat_lm(THINKING)[1], [*THOUGHT, {"role": "assistant", "content": reply}]
    for (before, own), end in zip(learned([{"messages": turns}], tokenizer), (2, 4), strict=True):
        assert before + own == tokenizer.apply_chat_template(turns[:end])["input_ids"][:-1]
        assert tokenizer.decode(own).endswith(f"{turns[end - 1]['content'].removeprefix('<think>')}<|im_end|>")
        assert tokenizer.decode(before).rpartition("assistant\n")[2].strip() == "<think>"


@pytest.mark.parametrize("reply", ["Police again", " Police again"])
def test_a_reply_has_the_space_that_it_has_in_transformers(reply):
    tokenizer, turns = chat_lm(WITH_TOOLS, True)[1], [ASKED, {"role": "assistant", "content": reply}]
    ((before, own),) = learned([{"messages": turns}], tokenizer)
    whole = tokenizer.apply_chat_template(turns)["input_ids"]
    assert before + own == whole[: len(before + own)]
    assert tokenizer.decode(before + own).endswith(f"assistant\n{reply}<|im_end|>")


def test_an_exported_chat_model_stops_at_the_end_of_a_turn(tmp_path):
    model, tokenizer = chat_lm(WITH_TOOLS)
    source = [{"messages": [{**ASKED, "content": text[:20]}, HISTORY[1]]} for text in tiny.documents(30)]
    given = {"model": {"lr": 0.02}, "trainer": {"accelerator": "cpu", "max_steps": 40}, "run_dir": tmp_path / "run"}
    steerlet.train("language_model", lm=tiny.save(tmp_path / "lm", model, tokenizer), source=source, **given)
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/export")
    ids = tokenizer.apply_chat_template([ASKED], add_generation_prompt=True, return_tensors="pt")["input_ids"]
    assert tokenizer.decode(trained.generate(ids, max_new_tokens=30)[0, ids.shape[1] :]) == "Good morning.<|im_end|>"


def test_pairs_that_are_the_same_once_cut_are_not_trained_on(cli, models, tmp_path):
    texts = tiny.documents(40)
    rows = [{"prompt": text[:20], "chosen": f"Police {text}", "rejected": f"A farmer {text}"} for text in texts[:30]]
    rows += [{"prompt": text[:20], "chosen": f"{text} Yes", "rejected": f"{text} No"} for text in texts[30:]]
    source = tiny.write_rows(tmp_path / "pairs.jsonl", rows)
    given = ["--config=attribute", "--config=smoke", "--model.lm", models["chat"], "--data.max_tokens=8"]
    said = cli("train", *given, "--data.source", source, "--run_dir=run", "--trainer.accelerator=cpu")
    assert "10 pairs whose replies agree in their first 8 tokens skipped" in said.err


@pytest.mark.parametrize("ban", sorted(INPUTS.glob("bans/*")), ids=lambda path: path.name)
def test_a_ban_list_is_read_as_people_save_it(cli, models, ban):
    said = cli("generate", "--lm", models["gpt2"], "--prompt=A", "--max_new_tokens=1", "--ban", ban).err
    assert f"Read 3 phrases to ban from {ban}: 'delve', 'rich tapestry', 'testament'." in said
    assert ("another tool's weights" in said) == (ban.suffix == ".json")


def test_a_huge_line_in_a_ban_list_is_refused(cli, models, tmp_path):
    (tmp_path / "ban.txt").write_text("delve\n" + "word " * 400)
    assert "one may have 200" in cli("generate", "--lm", models["gpt2"], "--prompt=A", "--ban=ban.txt", code=2).err


@pytest.mark.parametrize("separator", [",", ";"])
def test_a_file_of_prompts_with_one_column_keeps_its_separators(cli, models, tmp_path, separator):
    text = (INPUTS / "prompts_with_commas.csv").read_text().replace(",", separator)
    (tmp_path / "prompts.csv").write_text(text)
    rows = cli("generate", "--lm", models["gpt2"], "--prompts=prompts.csv", "--max_new_tokens=1", "--json").rows
    assert [row["prompt"] for row in rows] == text.splitlines()[1:]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "a. delve\nb) rich tapestry\n(iii) #blessed"),
        ("a.txt", "1. delve - overused, and dull\n2. **rich tapestry**: a cliché\n# Tags\n#blessed"),
        ("a.yaml", "banned:\n  - delve\n  - rich tapestry# and its kin\n  - '#blessed'"),
        ("a.csv", 'word,reason\ndelve,overused\n"rich tapestry","dull, too"\n"#blessed",tag'),
    ],
)
def test_what_a_list_says_about_its_phrases_is_no_part_of_them(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_words(str(tmp_path / name)).words == ("delve", "rich tapestry", "#blessed")
