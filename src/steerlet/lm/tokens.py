"""Text to token ids and back, with the one rule for special tokens that every method shares."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

from transformers import AutoTokenizer

from steerlet.errors import UserError
from steerlet.keys import digest
from steerlet.lm.loading import pretrained

Ids = list[int]


class Tokens:
    """A Hugging Face tokenizer. Text stays text: a document that spells out a special token does not produce it."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int | None = tokenizer.eos_token_id
        self.start: Ids = [] if self.bos is None else [self.bos]

    @classmethod
    def load(cls, name: str, trust_remote_code: bool = False) -> Self:
        tokenizer = pretrained(AutoTokenizer, name, trust_remote_code)
        # For a folder with no tokenizer files, transformers makes up one that holds only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UserError(f"{name!r} has no tokenizer. Save one beside the model, with tokenizer.save_pretrained.")
        return cls(tokenizer)

    @cached_property
    def fingerprint(self) -> str:
        return digest([sorted(self.tokenizer.get_vocab().items()), self.bos, self.eos])

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        if not texts:
            return []
        options = {"add_special_tokens": False, "split_special_tokens": True, "return_attention_mask": False}
        return self.tokenizer(list(texts), verbose=False, **options)["input_ids"]

    def context(self, ids: Ids) -> Ids:
        """What the LM is given for `ids`. An LM with no BOS starts an empty text as it starts a new document."""
        if self.start or ids:
            return self.start + ids
        if self.eos is None:
            raise UserError("this LM has no BOS or EOS token, so it cannot start from nothing. Give a prompt.")
        return [self.eos]

    def decode(self, ids: Ids, after: Ids | None = None) -> str:
        """The text of `ids` where they follow `after`. Decoded alone, some tokenizers would drop a leading space."""
        before = (after or [])[-8:]
        head, whole, alone = (
            self.tokenizer.decode(part, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for part in (before, before + ids, ids)
        )
        return whole[len(head) :] if whole.startswith(head) else alone

    def through_eos(self, ids: Ids) -> Ids:
        """`ids` up to and including the first EOS."""
        return ids[: ids.index(self.eos) + 1] if self.eos is not None and self.eos in ids else ids
