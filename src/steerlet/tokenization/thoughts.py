"""The marks between which a reasoning model thinks, before it answers."""

from typing import Any, NamedTuple


class ThoughtMarks(NamedTuple):
    """The texts that open and close a model's thoughts."""

    opening: str
    closing: str

    @classmethod
    def of(cls, tokenizer: Any) -> "ThoughtMarks | None":
        """The marks that a chat model's template or its added tokens hold."""
        if not tokenizer.chat_template:
            return None
        searched = str(tokenizer.chat_template) + "".join(tokenizer.get_added_vocab())
        return next((marks for marks in _KNOWN if marks.closing in searched), None)

    def are_open_after(self, prompt: str) -> bool:
        """Whether the template has begun the thoughts, so that a reply starts within them."""
        return prompt.rstrip().endswith(self.opening)

    def answer_in(self, reply: str, starts_within: bool = False) -> str | None:
        """What follows the thoughts. It is None while they go on."""
        _, closing, answer = reply.partition(self.closing)
        if closing:
            return answer.lstrip()
        if starts_within or reply.lstrip().startswith(self.opening):
            return None
        return reply


_KNOWN = (
    ThoughtMarks("<think>", "</think>"),  # Qwen, DeepSeek, GLM, SmolLM3 and most others
    ThoughtMarks("[THINK]", "[/THINK]"),  # Mistral
    ThoughtMarks("<|channel>", "<channel|>"),  # Gemma
    ThoughtMarks("<|channel|>analysis", "<|channel|>final<|message|>"),  # gpt-oss
    ThoughtMarks("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    ThoughtMarks("<seed:think>", "</seed:think>"),  # Seed
)
