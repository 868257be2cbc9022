"""The LM gets the ids that transformers gives it, and is sampled as its generation config says."""

import json
from functools import cache
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from test_chat import TALK, Spelling
from test_steering import downloaded

import steerlet

INPUTS = Path(__file__).parent / "inputs/chat"
MARKS = [tiny.END, "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
THINKING = (INPUTS / "thinking.jinja").read_text()
WITH_TOOLS = (
    "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}call {{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
CALLING = json.loads((INPUTS / "tool_calls.jsonl").read_text().splitlines()[0])["messages"][:-1]
THOUGHT = [TALK[0], {"role": "assistant", "content": "<think>Hm</think> Again?"}, TALK[2]]


@cache
def chat_lm(template, pieces=False, adds_bos=False):
    roles = {"bos_token": tiny.END, "eos_token": tiny.END, "chat_template": template}
    tokenizer = tiny.piece_tokenizer(**roles) if pieces else tiny.byte_tokenizer(MARKS, **roles)
    tokenizer.add_special_tokens({"extra_special_tokens": MARKS[1:]})
    model = tiny.causal_model("llama", len(tokenizer), max_position_embeddings=1024)
    return model, tiny.adding_bos(tokenizer) if adds_bos else tokenizer


def loaded(*kind):
    model, tokenizer = chat_lm(*kind)
    return steerlet.load_lm(model, tokenizer=tokenizer)


def given_ids(lm, prompt, **options):
    seen = []

    class Watching:
        def adjust(self, logits, tokens, hidden):
            seen.append(tokens[0].tolist())
            return logits

    steerlet.generate(prompt, lm=lm, guides=Watching(), max_new_tokens=1, **options)
    return seen[0]


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("pieces", [False, True])
@pytest.mark.parametrize(
    ("template", "turns", "variables"),
    [
        (WITH_TOOLS, TALK, {}),
        ("{{ bos_token }}" + WITH_TOOLS, TALK, {}),
        (WITH_TOOLS, CALLING, {"tools": TOOLS}),
        (THINKING, THOUGHT, {}),
        (THINKING, THOUGHT, {"enable_thinking": True}),
        (THINKING, THOUGHT, {"enable_thinking": False}),
    ],
    ids=["chat", "bos in the template", "tools", "thinking", "thinking on", "thinking off"],
)
def test_prompts_have_the_ids_of_transformers(template, turns, variables, pieces, adds_bos):
    lm, tokenizer = loaded(template, pieces, adds_bos), chat_lm(template, pieces, adds_bos)[1]
    options = {"add_generation_prompt": True, **variables}
    wanted = tokenizer.apply_chat_template(turns, **options)["input_ids"]
    assert given_ids(lm, turns, **({"chat_template_kwargs": variables} if variables else {})) == wanted
    for text in ("The mayor", " a space first", tokenizer.apply_chat_template(turns, tokenize=False, **options)):
        assert given_ids(lm, text) == tokenizer(text)["input_ids"]
    assert (given_ids(lm, "A")[0] == tokenizer.bos_token_id) == adds_bos


def test_the_templates_variables_come_from_the_command_line_too(cli, tmp_path):
    folder = tiny.save(tmp_path / "lm", *chat_lm(THINKING))
    command = ["generate", "--lm", folder, "--prompt=Police", "--max_new_tokens=6", "--json"]
    off = steerlet.generate("Police", lm=folder, max_new_tokens=6, chat_template_kwargs={"enable_thinking": False})
    assert cli(*command, '--chat_template_kwargs={"enable_thinking": false}').rows == [off[0].as_row()]
    assert cli(*command, "--chat").rows != [off[0].as_row()]
    assert "no use of thinks" in cli(*command, '--chat_template_kwargs={"thinks": false}').err
    assert "'tokenize' is none" in cli(*command, '--chat_template_kwargs={"tokenize": true}', code=2).err


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_greedy_text_is_that_of_generate_on_real_models(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(downloaded(name), dtype="float32")
    tokenizer, asked = transformers.AutoTokenizer.from_pretrained(name), [{"role": "user", "content": "Name a lake."}]
    prompts = [("The lake", tokenizer("The lake", return_tensors="pt"))]
    if tokenizer.chat_template:
        prompts.append((asked, tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")))
    lm = steerlet.load_lm(model, tokenizer=tokenizer)
    for prompt, given in prompts:
        wanted = model.generate(**given, do_sample=False, max_new_tokens=12)[0, given["input_ids"].shape[1] :]
        (sample,) = steerlet.generate(prompt, lm=lm, greedy=True, max_new_tokens=12)
        assert sample.text == tokenizer.decode(wanted, skip_special_tokens=True)


def test_a_stop_string_may_be_a_special_token():
    lm = loaded(WITH_TOOLS)
    ids = chat_lm(WITH_TOOLS)[1]("Police<|im_start|> again")["input_ids"]
    (sample,) = steerlet.generate("A", lm=lm, guides=Spelling(ids), stop="<|im_start|>")
    assert (sample.text, sample.ended) == ("Police", True)


def test_a_scorer_reads_the_answer_and_not_the_thoughts():
    lm, seen = loaded(THINKING), []
    ids = chat_lm(THINKING)[1]("The mayor</think>\n\nPolice")["input_ids"]
    scorer = lambda prompt, text: seen.append((prompt, text)) or 0  # noqa: E731
    (sample,) = steerlet.generate(TALK, lm=lm, guides=Spelling(ids), scorer=scorer, candidates=1)
    assert set(seen) == {("On Monday", "Police")}
    assert (sample.text, sample.answer) == ("The mayor</think>\n\nPolice", "Police")


@pytest.mark.parametrize(
    ("config", "given", "wanted"),
    [
        ({"temperature": 0.6, "top_p": 0.9, "top_k": 20}, {}, {"temperature": 0.6, "top_p": 0.9, "top_k": 20}),
        ({"temperature": 0.6, "min_p": 0.1}, {"temperature": 2}, {"temperature": 2, "min_p": 0.1, "top_k": 50}),
        ({"repetition_penalty": 3.0}, {}, {"repetition_penalty": 3, "top_k": 50}),
        ({}, {}, {"top_k": 50}),
    ],
)
def test_the_generation_config_sets_what_the_caller_has_not(tmp_path, config, given, wanted):
    folder = tiny.save(tmp_path, *chat_lm(WITH_TOOLS), transformers.GenerationConfig(do_sample=True, **config))
    options = {"samples": 8, "max_new_tokens": 8}
    found = steerlet.generate("A", lm=folder, **options, **given)
    assert found == steerlet.generate("A", lm=loaded(WITH_TOOLS), **options, **wanted)
    assert found != steerlet.generate("A", lm=loaded(WITH_TOOLS), **options, top_k=10)


@pytest.mark.parametrize("config", [{"no_repeat_ngram_size": 1}, {"suppress_tokens": list(range(5, 300))}])
def test_greedy_text_obeys_the_rest_of_the_generation_config(tmp_path, config):
    folder = tiny.save(tmp_path, *chat_lm(WITH_TOOLS), transformers.GenerationConfig(**config))
    ids = torch.tensor([chat_lm(WITH_TOOLS)[1]("Police")["input_ids"]])
    wanted = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(ids, max_new_tokens=40)
    (sample,) = steerlet.generate("Police", lm=folder, greedy=True)
    assert sample.token_ids == wanted[0, ids.shape[1] :].tolist()
    assert [sample] != steerlet.generate("Police", lm=loaded(WITH_TOOLS), greedy=True)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 3.0, 9.0, 27.0]}


@pytest.mark.parametrize("words", [3, 30])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"rope_parameters": YARN, "max_position_embeddings": 16}),
        ("phi3", {"rope_parameters": LONG, "max_position_embeddings": 64, "original_max_position_embeddings": 16}),
    ],
)
def test_scaled_rotary_positions_reach_past_the_original_length(family, changes, words):
    tokenizer = tiny.word_tokenizer([tiny.END, *map(str, range(60))], eos_token=tiny.END)
    changes = {**changes, "rope_parameters": {"rope_theta": 100.0, **changes["rope_parameters"]}}
    model, ids = tiny.causal_model(family, 61, scale=0.5, **changes), list(range(1, words + 1))
    lm, prompt = steerlet.load_lm(model, tokenizer=tokenizer), tokenizer.decode(ids)
    (sample,) = steerlet.generate(prompt, lm=lm, greedy=True, max_new_tokens=20)
    for token in sample.token_ids:
        assert token == model(torch.tensor([ids])).logits[0, -1].argmax()
        ids.append(token)
    assert len(ids) > 20
    with pytest.raises(steerlet.UserError, match="holds 64"):
        steerlet.generate(prompt, lm=lm, max_new_tokens=62)


@pytest.mark.parametrize("chat", [False, True])
def test_a_huge_prompt_is_refused_before_it_is_encoded(monkeypatch, chat):
    lm, sizes, call = loaded(WITH_TOOLS), [], transformers.PreTrainedTokenizerFast.__call__

    def noting(tokenizer, texts, **options):
        sizes.append(sum(map(len, texts)))
        return call(tokenizer, texts, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "__call__", noting)
    with pytest.raises(steerlet.UserError, match="holds 1,024"):
        steerlet.generate("The mayor. " * 100_000, lm=lm, chat=chat)
    assert max(sizes) < 100_000
