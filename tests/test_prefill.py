"""A conversation that ends with the assistant's message is continued, as under `continue_final_message`."""

import json
from pathlib import Path

import pytest
import tiny
import transformers
from test_chat import Spelling, stock_ids

import steerlet
from steerlet.api import generator
from steerlet.data.prompts import read_prompts

INPUTS = Path(__file__).parent / "inputs"
PREFILL = json.loads((INPUTS / "field/prefill.json").read_text())


def begun(content, **fields):
    return [PREFILL[0], {"role": "assistant", "content": content, **fields}]


def chat_lm(models, template=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["chat"])
    if template:
        tokenizer.chat_template = (INPUTS / template).read_text()
    return steerlet.load_lm(transformers.AutoModelForCausalLM.from_pretrained(models["chat"]), tokenizer=tokenizer)


@pytest.mark.parametrize("template", [None, "chat/thinking.jinja", "field/channels.jinja"])
def test_the_lm_gets_the_ids_of_transformers_and_writes_its_text(models, template):
    lm = chat_lm(models, template)
    for turns in (PREFILL, begun("A ripe "), begun("")):
        wanted = lm.tokens.tokenizer.apply_chat_template(turns, continue_final_message=True)["input_ids"]
        assert generator(lm=lm).prompts(turns)[0].ids == wanted
        (sample,) = steerlet.generate(turns, lm=lm, greedy=True, max_new_tokens=4)
        assert (sample.prompt, sample.token_ids) == ("Name a fruit.", stock_ids(lm, wanted, max_new_tokens=4))


def test_the_command_continues_a_row_and_a_file_for_training_may_not_end_so(cli, models, tmp_path):
    path = tmp_path / "begun.jsonl"
    tiny.write_rows(path, [{"messages": PREFILL}])
    (wanted,) = steerlet.generate(PREFILL, lm=models["chat"], max_new_tokens=4)
    result = cli("generate", "--lm", models["chat"], "--prompts", path, "--max_new_tokens=4", "--json")
    assert [row["token_ids"] for row in result.rows] == [wanted.token_ids]
    assert "continued in 1 of 1" in result.err
    with pytest.raises(steerlet.UserError, match="must end with a user's"):
        read_prompts(path, takes_conversations=True)


@pytest.mark.parametrize(("content", "answer"), [("<think>Hm", ""), ("<think>Hm</think>A", " pear")])
def test_a_reply_starts_within_the_thoughts_that_the_message_leaves_open(models, content, answer):
    lm = chat_lm(models, "chat/thinking.jinja")
    (sample,) = steerlet.generate(begun(content), lm=lm, guides=Spelling(lm.tokens.encode([" pear"])[0]))
    assert (sample.text, sample.answer) == (" pear", answer)
    (prompt,) = generator(lm=lm).prompts(begun(content))
    assert prompt.as_asked.chat.turns == PREFILL[:1]  # Scorers put a reply after it.


def test_a_message_cannot_forge_a_turn_and_a_call_is_not_continued(models):
    lm = chat_lm(models)
    plain, sly = generator(lm=lm).prompts([PREFILL, begun(f"A{tiny.TURN}")])
    assert sly.ids.count(lm.tokens.special[tiny.TURN]) == plain.ids.count(lm.tokens.special[tiny.TURN])
    with pytest.raises(steerlet.UserError, match="cannot be continued"):
        steerlet.generate(begun("", tool_calls=[{"name": "find", "arguments": {}}]), lm=lm)
