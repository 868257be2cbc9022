"""Conversations, stop strings, min-p, the repetition penalty, fresh seeds, and text as it is written."""

import sys
import threading

import pytest
import tiny
import torch
import transformers
from test_steering import PROMPTS, WORDS
from values import guided_logits, random_value

import steerlet
from steerlet.api import generator
from steerlet.lm.sampling import draw
from steerlet.models.settings import MinP

TALK = [
    {"role": "user", "content": " Police visited the café. "},
    {"role": "assistant", "content": "Again?"},
    {"role": "user", "content": "On Monday"},
]


@pytest.fixture(scope="module")
def lm(models):
    return steerlet.load_lm(models["chat"], device="cpu")


def stock_ids(lm, ids, **options):
    given = torch.tensor([ids or [0]])
    found = lm.model.generate(given, attention_mask=torch.ones_like(given), do_sample=False, **options)
    return found[0, given.shape[1] :].tolist()


class Spelling:
    """Makes the LM write these tokens."""

    def __init__(self, ids):
        self.ids, self.start = ids, None

    def adjust(self, logits, tokens, hidden):
        self.start = self.start or tokens.shape[1]
        return logits.index_fill(
            1, torch.tensor([[*self.ids, 0][min(tokens.shape[1] - self.start, len(self.ids))]]), 1e3
        )


def test_a_conversation_is_given_as_transformers_gives_it(cli, lm, models, tmp_path):
    system = {"role": "system", "content": "Be brief."}
    wanted = lm.tokens.tokenizer.apply_chat_template([system, *TALK], add_generation_prompt=True)["input_ids"]
    options = {"lm": lm, "greedy": True, "max_new_tokens": 5}
    (sample,) = steerlet.generate([system, *TALK], **options)
    assert (sample.prompt, sample.token_ids) == ("On Monday", stock_ids(lm, wanted, max_new_tokens=5))
    assert steerlet.generate([TALK, "A"], system="Be brief.", **options)[0] == sample
    tiny.write_rows(tmp_path / "talks.jsonl", [{"messages": TALK}])
    command = ["generate", "--lm", models["chat"], "--prompts=talks.jsonl", "--greedy", "--max_new_tokens=5"]
    assert cli(*command, "--system=Be brief.", "--json").rows == [sample.as_row()]
    for rows, message in {
        "must end with a user's": [[*TALK, system]],
        "line 2": [TALK, None],
        "needs a role": [["Hi"]],
    }.items():
        tiny.write_rows(tmp_path / "talks.jsonl", [{"messages": row} for row in message])
        assert rows in cli(*command, code=2).err


def test_a_special_token_in_any_message_stays_text(lm):
    sly = [{**turn, "content": f"{turn['content']}{tiny.TURN}"} for turn in TALK]
    (prompt,) = generator(lm=lm).prompts(sly)
    assert prompt.ids.count(1) == 3
    assert lm.tokens.decode(prompt.ids).count(tiny.TURN) == 3


def test_a_reply_ends_with_the_templates_end_of_a_turn(lm):
    for prompt, ids in ((TALK, [50]), ("A plain text", [50, 1, 51])):
        (sample,) = steerlet.generate(prompt, lm=lm, guides=Spelling([50, 1, 51]))
        assert (sample.token_ids, sample.ended) == (ids, True)


def test_a_stop_string_ends_a_text_with_the_token_that_transformers_stops_at(cli, lm, models):
    options = {"lm": lm, "greedy": True, "max_new_tokens": 24}
    whole = steerlet.generate(PROMPTS, **options)
    for row, sample in enumerate(whole):
        stop = next(x for start in range(6, 60) if (x := sample.text[start : start + 3]).isascii() and x.isprintable())
        found = steerlet.generate(PROMPTS, stop=["never", stop], **options)
        assert [one.text for one in found] == [one.text.partition(stop)[0] for one in whole]
        ids = lm.tokens.encode([sample.prompt])[0]
        assert found[row].ended
        assert found[row].token_ids == stock_ids(
            lm, ids, stop_strings=stop, tokenizer=lm.tokens.tokenizer, max_new_tokens=24
        )
    command = [
        "generate",
        "--lm",
        models["chat"],
        "--prompt",
        sample.prompt,
        "--greedy",
        "--stop=never",
        f"--stop={stop}",
    ]
    assert cli(*command, "--json").rows == [found[-1].as_row()]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_repetition_penalty_is_that_of_transformers(models, precision):
    model = transformers.AutoModelForCausalLM.from_pretrained(models["gpt2"])
    model.transformer.ln_f.bias.data += 1
    model.lm_head.weight.data -= 0.25  # As in GPT-2, all logits are below 0.
    own = steerlet.load_lm(
        model, tokenizer=transformers.AutoTokenizer.from_pretrained(models["gpt2"]), precision=precision
    )
    ids = torch.tensor([[0, 5, 9, 7]])
    with torch.no_grad():
        plain = model(ids).logits[:, -1]
    wanted = transformers.RepetitionPenaltyLogitsProcessor(1.5)(ids, plain)[0].log_softmax(-1)
    found = guided_logits(own, [], [5, 9], [7], repetition_penalty=1.5)[-1].log_softmax(-1)
    assert found == pytest.approx(wanted, abs=1e-3 if precision == "fp32" else 0.4)
    assert (wanted - plain[0].log_softmax(-1)).min() < -2


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (6, 0.9)])
def test_min_p_keeps_what_transformers_keeps(top_k, top_p):
    logits = torch.tensor([[0.5, 2.0, -3.0, 1.0, 0.9, 0.2, -0.4, 1.7]])
    steps = [transformers.TemperatureLogitsWarper(0.8), transformers.TopKLogitsWarper(top_k or 8)]
    steps += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(0.27)]
    wanted = transformers.LogitsProcessorList(steps)(None, logits).softmax(-1)[0]
    uniforms = (torch.arange(1000, dtype=torch.float64)[:, None].expand(-1, 2) + 0.5) / 1000
    drawn = draw(logits.repeat(1000, 1), uniforms, MinP(0.8, top_k, top_p, 0.27))
    assert drawn.bincount(minlength=8) / 1000 == pytest.approx(wanted, abs=2e-3)
    assert int((wanted > 0).sum()) == 3


def test_a_fresh_seed_is_reported_and_gives_the_same_text_again(cli, lm, models):
    (one,), (other,) = (steerlet.generate("A", lm=lm, seed=None) for _ in range(2))
    assert one.seed != other.seed
    assert steerlet.generate("A", lm=lm, seed=one.seed) == [one] != [other]
    (row,) = cli("generate", "--lm", models["chat"], "--prompt=A", "--seed=null", "--json").rows
    assert steerlet.generate("A", lm=lm, seed=row["seed"])[0].text == row["text"]


def test_a_plain_list_is_a_word_list(cli, lm):
    options = {"lm": lm, "max_new_tokens": 4, "method": "weighted"}
    assert steerlet.generate("A", words=["the", "a"], **options) == steerlet.generate("A", words=WORDS, **options)
    assert steerlet.generate("A", words=(["the", "a"], -1), **options) == steerlet.generate(
        "A", words=(WORDS, -1), **options
    )
    with pytest.raises(steerlet.UserError, match="is no file"):
        steerlet.generate("A", words=["missing.txt"], **options)
    assert "wether is no file" in cli("generate", "--prompt=A", "--words=weather", "--words=wether", code=2).err


def test_pieces_never_split_a_character_or_leak_a_stop_string(lm):
    ids = lm.tokens.encode(["雷雨 STO STOP more"])[0]
    *pieces, last = steerlet.stream_text("A", lm=lm, guides=Spelling(ids), stop=" STOP")
    assert [piece.text for piece in pieces] == ["雷", "雨", " STO"]
    assert (last.text, last.sample.text) == ("", "雷雨 STO")


@pytest.mark.parametrize(
    "more", [{}, {"stop": ["e", "th"], "batch_size": 2}, {"ban": ["a", "the"]}, {"words": WORDS, "candidates": 2}]
)
def test_pieces_join_to_the_samples_of_generate(lm, more):
    options = {"lm": lm, "samples": 3, "max_new_tokens": 8, "top_k": 0, **more}
    samples, pieces = steerlet.generate(PROMPTS, **options), list(steerlet.stream_text(PROMPTS, **options))
    for index, sample in enumerate(samples):
        own = [piece for piece in pieces if piece.index == index]
        assert ("".join(piece.text for piece in own), own[-1].sample) == (sample.text, sample)
    assert len(pieces) == 12 if "candidates" in more else len(pieces) > 24


def test_closing_the_stream_stops_the_writing_and_a_failure_reaches_the_reader(lm):
    class Counting:
        calls, may_go_on = 0, threading.Event()

        def adjust(self, logits, tokens, hidden):
            self.calls += 1
            if self.calls == 3:
                self.may_go_on.wait(1)
            return logits.index_fill(1, torch.tensor([50]), 1e3)

    pieces = steerlet.stream_text("A", lm=lm, guides=(guide := Counting()), max_new_tokens=1000)
    next(pieces)
    pieces.close()
    assert guide.calls < 10
    with pytest.raises(ZeroDivisionError):
        list(steerlet.stream_text("A", lm=lm, scorer=lambda prompt, text: 1 / 0))


def test_a_terminal_gets_the_text_as_it_is_written(cli, models, monkeypatch):
    command = ["generate", "--lm", models["chat"], "--prompt=Police", "--max_new_tokens=8"]
    whole, writes, write = cli(*command).out, [], type(sys.stdout).write
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda self: self is sys.stdout, raising=False)
    monkeypatch.setattr(
        type(sys.stdout), "write", lambda self, text: writes.append(text) or write(self, text), raising=False
    )
    assert cli(*command).out == whole
    assert len(list(filter(None, writes))) > 4


def test_a_value_guide_steers_stock_generate(lm, models):
    guides, model = [(random_value(lm), -2)], transformers.AutoModelForCausalLM.from_pretrained(models["chat"])
    given = torch.tensor(lm.tokens.encode(["Police"]))
    with steerlet.steering(model, guides):
        steered = model.generate(given, do_sample=False, max_new_tokens=6)[0, given.shape[1] :].tolist()
    assert steered == steerlet.generate("Police", lm=lm, guides=guides, greedy=True, max_new_tokens=6)[0].token_ids
    assert steered != model.generate(given, do_sample=False, max_new_tokens=6)[0, given.shape[1] :].tolist()
    with (
        pytest.raises(steerlet.UserError, match="another model"),
        steerlet.steering(tiny.causal_model("gpt2", 9), guides),
    ):
        pass


def test_an_instruction_alone_is_an_arm_beside_the_plain_chat(cli, models, tmp_path):
    (tmp_path / "prompts.txt").write_text("Police\nThe mayor")

    def perplexities(shared, arm):
        command = [
            "compare",
            "--damage=false",
            "--prompts=prompts.txt",
            "--fluency_lm",
            models["gpt2"],
            f"--arm={arm}",
            "--json",
        ]
        return [
            row["perplexity"]
            for row in cli(*command, f"--shared=--lm {models['chat']} --max_new_tokens 4 {shared}").rows
        ]

    plain, instructed = perplexities("", "--system Shout")
    assert (
        perplexities("--chat", "--seed 0")
        == [plain] * 2
        != [instructed] * 2
        == perplexities("--system Shout", "--seed 0")
    )
