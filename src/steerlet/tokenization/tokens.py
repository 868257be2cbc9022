"""Text to token ids and back.

An LM is given what its tokenizer or its chat template gives, id for id. In a document or a message, a special token
that is spelled out stays text.
"""

import copy
import re
import threading
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, Self

from transformers import AutoTokenizer

from steerlet import spacing
from steerlet.errors import UserError
from steerlet.keys import digest
from steerlet.models.adapters import base_of
from steerlet.models.names import local_file
from steerlet.models.pretrained import pretrained
from steerlet.tokenization.thoughts import ThoughtMarks

Ids = list[int]
#: Hold it to encode. A tokenizer keeps the options of a call, such as how it reads special tokens, in itself.
ENCODING = threading.Lock()
# The last tokens before a cut may differ from those of the whole text.
_CHARACTERS_OF_A_TOKEN, _UNSETTLED_TOKENS = 6, 32


def _has_own_tokenizer(adapter: str) -> bool:
    return local_file(adapter, "tokenizer_config.json") is not None


class Tokens:
    """A Hugging Face tokenizer. `limit` is the most tokens that its model reads, where that is known."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int | None = tokenizer.eos_token_id
        #: What ends a text. BERT's tokenizer has no EOS, and an LM that uses it ends with [SEP].
        self.ending: Ids = [token for token in (self.eos, tokenizer.sep_token_id) if token is not None][:1]
        self.limit: int | None = None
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

    def of_model(self, name: str, embeddings: int, limit: int | None) -> Self:
        """A twin that refuses tokens past the model's embeddings. Some good models have a few such, never used."""
        twin = copy.copy(self)
        twin.limit = limit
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

    @cached_property
    def special(self) -> dict[str, int]:
        return {one.content: index for index, one in self.tokenizer.added_tokens_decoder.items() if one.special}

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({'|'.join(map(re.escape, sorted(self.special, key=len, reverse=True))) or '(?!)'})")

    @cached_property
    def thought_marks(self) -> ThoughtMarks | None:
        return ThoughtMarks.of(self.tokenizer)

    @cached_property
    def start(self) -> Ids:
        """What the tokenizer itself puts before a text. GPT-2's and SmolLM2's name a BOS, and add none.

        What it puts after one, as BERT's does, would end the text that is to be continued, so a prompt never has that.
        """
        with ENCODING:
            found = self.tokenizer("a", return_special_tokens_mask=True)
        return found["input_ids"][: [*found["special_tokens_mask"], 0].index(0)]

    def encode(self, texts: Sequence[str], reads_special: bool = False) -> list[Ids]:
        """With no `start`. Special tokens that are spelled out stay text, unless it `reads_special`."""
        if not texts:
            return []
        options = {"add_special_tokens": False, "return_attention_mask": False}
        options.update({} if reads_special else {"split_special_tokens": True})
        with ENCODING:
            return list(map(self.checked, self.tokenizer(list(texts), verbose=False, **options)["input_ids"]))

    def continuations(self, texts: Sequence[str], reads_special: bool = False) -> list[Ids]:
        """`encode` for texts that follow others. SentencePiece would put a space before one that it takes alone."""
        lead, *wholes = self.encode(["\n", *(f"\n{text}" for text in texts)], reads_special)
        return [
            whole[len(lead) :] if whole[: len(lead)] == lead else self.encode([text], reads_special)[0]
            for text, whole in zip(texts, wholes, strict=True)
        ]

    def is_past_limit(self, text: str) -> bool:
        """Whether a long text is sure not to fit the model. Encoding all of it takes 250 bytes for each character."""
        most = 4 * (self.limit or len(text))  # A special token that is spelled out counts for several here.
        return len(text) > _CHARACTERS_OF_A_TOKEN * most and len(self.openings([text], most)[0]) == most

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
        """What the LM is given for a plain text. Only an empty one gets a start token of ours."""
        if self.start or ids:
            return self.start + ids
        for token in (self.bos, self.eos, self.tokenizer.cls_token_id):
            if token is not None:
                return [token]
        raise UserError("this LM has no BOS or EOS token, so it cannot start from nothing. Give a prompt.")

    def after_bos(self, ids: Ids) -> Ids:
        """What a guide's own network reads of a text: BOS first, wherever the tokenizer names one.

        A first position's state dwarfs the others and says little of its token, so a BOS is spent on it.
        """
        if self.bos is None:
            return ids or self.context([])
        return ids if ids[:1] == [self.bos] else [self.bos, *ids]

    def last(self, context: Ids, count: int) -> Ids:
        """A context's last `count` tokens, after the BOS that it may begin with, which many LMs cannot do without."""
        bos = context[: context[:1] == [self.bos]]
        return bos + context[max(len(context) - count, len(bos)) :]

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

    def _text(self, ids: Ids, shown: Collection[int]) -> str:
        hidden = set(self.special.values()).difference(shown) if shown else ()
        ids = self._well_formed([token for token in ids if token not in hidden])
        text = self.tokenizer.decode(ids, skip_special_tokens=not shown, clean_up_tokenization_spaces=False)
        return spacing.without_stray_spaces(text) if not text.isascii() and self.sets_characters_apart else text

    def word(self, word: str) -> Ids:
        """Its tokens as they are in the middle of a text: after a space, in a language that has them."""
        before = "。" if spacing.is_wide(word[0]) else "the"
        lead, whole, alone = self.encode([before, spacing.joined([before, word]), word])
        return whole[len(lead) :] if whole[: len(lead)] == lead else alone

    def decode(self, ids: Ids, after: Ids | None = None, showing: Sequence[str] = ()) -> str:
        """The text of `ids` where they follow `after`. Decoded alone, some tokenizers would drop a leading space.

        Special tokens are left out, but for the marks of thoughts and those that a string of `showing` spells.
        """
        spelled = (
            name for text in (*showing, *(self.thought_marks or ())) for name in self.special_pattern.findall(text)
        )
        shown, before = {self.special[name] for name in spelled}, (after or [])[-8:]
        head, whole = self._text(before, shown), self._text(before + ids, shown)
        return whole[len(head) :] if whole.startswith(head) else self._text(ids, shown)

    def through_eos(self, ids: Ids) -> Ids:
        """`ids` up to and including the first EOS."""
        return ids[: ids.index(self.eos) + 1] if self.eos is not None and self.eos in ids else ids
