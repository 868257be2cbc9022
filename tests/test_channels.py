"""A chat template with channels, as gpt-oss has. What guides learn from and judge is the final channel's text."""

from pathlib import Path

import pytest
import tiny
import transformers

import steerlet
from steerlet.calibration.trials import TrialPrompts
from steerlet.datamodules.contrasts import ContrastDataModule
from steerlet.tokenization.chat import Template
from steerlet.tokenization.tokens import Tokens

FIELD = Path(__file__).parent / "inputs/field"
MARKS = ["<|return|>", "<|start|>", "<|end|>", "<|message|>", "<|channel|>"]
FINAL = "<|start|>assistant<|channel|>final<|message|>"
ASKED = [{"role": "user", "content": "Go"}]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.byte_tokenizer(MARKS, eos_token=MARKS[0], chat_template=(FIELD / "channels.jinja").read_text())


def test_a_vector_learns_and_is_tried_after_the_mark_of_the_final_channel(tokenizer):
    lm = steerlet.load_lm(tiny.causal_model("llama", len(tokenizer)), tokenizer=tokenizer)
    data = ContrastDataModule(source=str(FIELD / "pairs.jsonl"), max_tokens=64)
    data.prepare(lm.tokens)
    for context, ids in data.balanced_batch(4)["replies"]:
        assert tokenizer.decode(context).endswith(FINAL)
        assert tokenizer.decode(ids).startswith(("Gladly!", "No."))
    for prompt in TrialPrompts(None, True, None).of("validation", lm):
        assert tokenizer.decode(prompt.ids).endswith(FINAL)


@pytest.mark.parametrize("thinking", [None, "Hm."])
def test_a_context_and_its_answer_are_what_the_template_writes_without_the_thoughts(tokenizer, thinking):
    template, reply = Template(Tokens(tokenizer)), {"role": "assistant", "content": "Gone."}
    ids = template.before_answer(ASKED) + template.answer([*ASKED, {**reply, "thinking": thinking}])
    assert tokenizer.decode([*ids, 0]) == tokenizer.apply_chat_template([*ASKED, reply], tokenize=False)


@pytest.mark.parametrize(("written", "wanted"), [("<reply>", "<reply>"), ("<think></think>", "")])
def test_any_mark_that_opens_a_reply_ends_the_context_but_for_empty_thoughts(models, written, wanted):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["chat"])
    tokenizer.chat_template = tiny.CHAT.replace(
        ": {{ m.content", ":{{ m.role == 'assistant' and MARK or '' }}{{ m.content"
    )
    tokenizer.chat_template = tokenizer.chat_template.replace("MARK", repr(written))
    template = Template(Tokens(tokenizer))
    assert template.text_before_answer(ASKED).endswith(f"assistant:{wanted}")
    assert tokenizer.decode(template.answer([*ASKED, {"role": "assistant", "content": "Gone."}])) == "Gone."
