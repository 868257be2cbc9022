"""Text to token ids and back, with the one rule for special tokens that every method shares."""

import copy
import threading
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, Self

from transformers import AutoTokenizer

from steerlet import spacing
from steerlet.errors import UserError
from steerlet.keys import digest
from steerlet.lm.adapters import base_of
from steerlet.lm.names import local_file
from steerlet.lm.pretrained import pretrained

Ids = list[int]
#: Hold it to encode. A tokenizer keeps the options of a call, such as how it reads special tokens, in itself.
ENCODING = threading.Lock()
# The last tokens before a cut may differ from those of the whole text.
_CHARACTERS_OF_A_TOKEN, _UNSETTLED_TOKENS = 6, 32


def _has_own_tokenizer(adapter: str) -> bool:
    return local_file(adapter, "tokenizer_config.json") is not None


class Tokens:
    """A Hugging Face tokenizer. Text stays text: a document that spells out a special token does not produce it."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int | None = tokenizer.eos_token_id
        self.start: Ids = [] if self.bos is None else [self.bos]
        #: What ends a text. BERT's tokenizer has no EOS, and an LM that uses it ends with [SEP].
        self.ending: Ids = [token for token in (self.eos, tokenizer.sep_token_id) if token is not None][:1]
        self._model: tuple[str, int] | None = None

    @classmethod
    def load(cls, name: str, trust_remote_code: bool = False, **options: Any) -> Self:
        base = base_of(name)
        tokenizer = pretrained(
            AutoTokenizer, base if base and not _has_own_tokenizer(name) else name, trust_remote_code, **options
        )
        # For a folder with no tokenizer files, transformers makes up one that holds only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UserError(f"{name!r} has no tokenizer. Save one beside the model, with tokenizer.save_pretrained.")
        return cls(tokenizer)

    def of_model(self, name: str, embeddings: int) -> Self:
        """A twin that refuses tokens past the model's embeddings. Some good models have a few such, never used."""
        twin = copy.copy(self)
        twin._model = (name, embeddings) if len(self.tokenizer) > embeddings else None
        return twin

    def checked(self, ids: Ids) -> Ids:
        if self._model and max(ids, default=0) >= self._model[1]:
            raise UserError(
                f"the tokenizer of {self._model[0]} has more tokens ({len(self.tokenizer):,}) than the model "
                f"({self._model[1]:,}), and a text holds {self.tokenizer.convert_ids_to_tokens(max(ids))!r}. Call "
                "model.resize_token_embeddings(len(tokenizer)) and save the model again, or use its own tokenizer."
            )
        return ids

    @property
    def ids(self) -> Ids:
        return list(self.tokenizer.get_vocab().values())

    @cached_property
    def fingerprint(self) -> str:
        return digest([sorted(self.tokenizer.get_vocab().items()), self.bos, self.eos])

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        if not texts:
            return []
        options = {"add_special_tokens": False, "split_special_tokens": True, "return_attention_mask": False}
        with ENCODING:
            return list(map(self.checked, self.tokenizer(list(texts), verbose=False, **options)["input_ids"]))

    def openings(self, texts: Sequence[str], count: int) -> list[Ids]:
        """Each text's first `count` tokens, from no more of it than they need."""
        size, enough = _CHARACTERS_OF_A_TOKEN * (count + _UNSETTLED_TOKENS), count + _UNSETTLED_TOKENS
        found = self.encode([text[:size] for text in texts])
        for row, text in enumerate(texts):
            own = size
            while len(found[row]) < enough and own < len(text):
                found[row] = self.encode([text[: (own := own * 4)]])[0]
        return [ids[:count] for ids in found]

    def context(self, ids: Ids) -> Ids:
        """What the LM is given for `ids`. An LM with no BOS starts an empty text as it starts a new document."""
        if self.start or ids:
            return self.start + ids
        if self.eos is None and self.tokenizer.cls_token_id is not None:
            return [self.tokenizer.cls_token_id]
        if self.eos is None:
            raise UserError("this LM has no BOS or EOS token, so it cannot start from nothing. Give a prompt.")
        return [self.eos]

    @cached_property
    def bytes(self) -> dict[int, int]:
        """The byte that each token stands for, in a tokenizer that spells rare characters as <0xE4> and the like."""
        ids = self.tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in range(256)])
        return {token: byte for byte, token in enumerate(ids)} if len(set(ids)) == 256 else {}

    def _well_formed(self, ids: Ids) -> Ids:
        """Such a tokenizer gives up on a whole run of bytes if one character in it is cut. Only that one is lost."""
        if not self.bytes.keys() & ids:
            return ids
        tokens, found = list(self.bytes), []
        for is_bytes, run in groupby(ids, self.bytes.__contains__):
            own = list(run)
            if is_bytes:
                text = bytearray(self.bytes[token] for token in own).decode(errors="replace")
                own = [tokens[byte] for byte in text.encode()]
            found += own
        return found

    @cached_property
    def sets_characters_apart(self) -> bool:
        """Whether it would put spaces around each Chinese character, as BERT's does."""
        with ENCODING:
            return self.tokenizer.tokenize("天气") == self.tokenizer.tokenize("天 气")

    def _text(self, ids: Ids) -> str:
        text = self.tokenizer.decode(
            self._well_formed(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return spacing.without_stray_spaces(text) if not text.isascii() and self.sets_characters_apart else text

    def word(self, word: str) -> Ids:
        """Its tokens as they are in the middle of a text: after a space, in a language that has them."""
        before = "。" if spacing.is_wide(word[0]) else "the"
        lead, whole, alone = self.encode([before, spacing.joined([before, word]), word])
        return whole[len(lead) :] if whole[: len(lead)] == lead else alone

    def decode(self, ids: Ids, after: Ids | None = None) -> str:
        """The text of `ids` where they follow `after`. Decoded alone, some tokenizers would drop a leading space."""
        before = (after or [])[-8:]
        head, whole, alone = map(self._text, (before, before + ids, ids))
        return whole[len(head) :] if whole.startswith(head) else alone

    def through_eos(self, ids: Ids) -> Ids:
        """`ids` up to and including the first EOS."""
        return ids[: ids.index(self.eos) + 1] if self.eos is not None and self.eos in ids else ids
