"""Text to token ids and back.

An LM is given what its tokenizer or its chat template gives, id for id. In a document or a message, a special token
that is spelled out stays text.
"""

import copy
import re
import threading
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any, NamedTuple, Self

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
_CHARACTERS_OF_A_TOKEN = 6  # A generous guess, from which to cut a long text before it is encoded
_UNSETTLED_TOKENS = 32  # The last tokens before a cut may differ from those of the whole text.
_TOKENS_BEFORE_A_DECODING = 8  # Enough to hold the start of a character that is split among tokens


class _Embeddings(NamedTuple):
    """A model's name, and how many tokens it has embeddings for."""

    model: str
    tokens: int


def _has_own_tokenizer(adapter: str) -> bool:
    return local_file(adapter, "tokenizer_config.json") is not None


class Tokens:
    """A Hugging Face tokenizer. `limit` is the most tokens that its model reads, where that is known."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int | None = tokenizer.eos_token_id
        end = tokenizer.sep_token_id if self.eos is None else self.eos
        #: What ends a text. BERT's tokenizer has no EOS, and an LM that uses it ends with [SEP].
        self.ending: Ids = [] if end is None else [end]
        self.limit: int | None = None
        self._too_few_embeddings: _Embeddings | None = None

    @classmethod
    def load(cls, name: str, trust_remote_code: bool = False, **options: Any) -> Self:
        """A model's tokenizer. An adapter that has none gets that of its base."""
        base = base_of(name)
        source = base if base and not _has_own_tokenizer(name) else name
        tokenizer = pretrained(AutoTokenizer, source, trust_remote_code, **options)
        # For a folder with no tokenizer files, transformers makes up one that holds only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UserError(f"{name!r} has no tokenizer. Save one beside the model, with tokenizer.save_pretrained.")
        return cls(tokenizer)

    def of_model(self, name: str, embeddings: int, limit: int | None) -> Self:
        """A twin that refuses tokens past the model's embeddings. Some good models have a few such, never used."""
        twin = copy.copy(self)
        twin.limit = limit
        twin._too_few_embeddings = _Embeddings(name, embeddings) if len(self.tokenizer) > embeddings else None
        return twin

    def checked(self, ids: Ids) -> Ids:
        """The same ids, if the model has an embedding for each."""
        embeddings = self._too_few_embeddings
        if embeddings and max(ids, default=0) >= embeddings.tokens:
            raise UserError(
                f"the tokenizer of {embeddings.model} has more tokens ({len(self.tokenizer):,}) than the model "
                f"({embeddings.tokens:,}), and a text holds {self.tokenizer.convert_ids_to_tokens(max(ids))!r}. Call "
                "model.resize_token_embeddings(len(tokenizer)) and save the model again, or use its own tokenizer."
            )
        return ids

    @property
    def ids(self) -> Ids:
        """Those of the whole vocabulary."""
        return list(self.tokenizer.get_vocab().values())

    @cached_property
    def fingerprint(self) -> str:
        return digest([sorted(self.tokenizer.get_vocab().items()), self.bos, self.eos])

    @cached_property
    def special(self) -> dict[str, int]:
        """Each special token's id, by its spelling."""
        return {token.content: index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """A pattern for any special token, as its one group."""
        longest_first = sorted(self.special, key=len, reverse=True)
        choices = "|".join(map(re.escape, longest_first))
        if not choices:
            choices = "(?!)"  # It matches nothing.
        return re.compile(f"({choices})")

    @cached_property
    def thought_marks(self) -> ThoughtMarks | None:
        return ThoughtMarks.of(self.tokenizer)

    @cached_property
    def start(self) -> Ids:
        """What the tokenizer itself puts before a text. GPT-2's and SmolLM2's name a BOS, and add none.

        What it puts after one, as BERT's does, would end the text that is to be continued, so a prompt never has that.
        """
        with ENCODING:
            encoded = self.tokenizer("a", return_special_tokens_mask=True)
        added_before = len(list(takewhile(bool, encoded["special_tokens_mask"])))
        return encoded["input_ids"][:added_before]

    def encode(self, texts: Sequence[str], reads_special: bool = False) -> list[Ids]:
        """Each text's ids, with no `start`. Special tokens that it spells stay text, unless it `reads_special`."""
        if not texts:
            return []
        options = {"add_special_tokens": False, "return_attention_mask": False}
        if not reads_special:
            options["split_special_tokens"] = True
        with ENCODING:
            encoded = self.tokenizer(list(texts), verbose=False, **options)
            return [self.checked(ids) for ids in encoded["input_ids"]]

    def continuations(self, texts: Sequence[str], reads_special: bool = False) -> list[Ids]:
        """`encode` for texts that follow others. SentencePiece would put a space before one that it takes alone."""
        after_a_break = [f"\n{text}" for text in texts]
        line_break, *wholes = self.encode(["\n", *after_a_break], reads_special)
        continuations = []
        for text, whole in zip(texts, wholes, strict=True):
            if whole[: len(line_break)] == line_break:
                continuations.append(whole[len(line_break) :])
            else:  # The break has merged with the text's first token.
                continuations.append(self.encode([text], reads_special)[0])
        return continuations

    def is_past_limit(self, text: str) -> bool:
        """Whether a long text is sure not to fit the model. Encoding all of it takes 250 bytes for each character."""
        if not self.limit:
            return False
        most = 4 * self.limit  # A special token that is spelled out counts for several here.
        return len(text) > _CHARACTERS_OF_A_TOKEN * most and len(self.openings([text], most)[0]) == most

    def openings(self, texts: Sequence[str], count: int) -> list[Ids]:
        """Each text's first `count` tokens, from no more of it than they need."""
        enough = count + _UNSETTLED_TOKENS
        first_cut = _CHARACTERS_OF_A_TOKEN * enough
        first_tries = self.encode([text[:first_cut] for text in texts])
        openings = []
        for text, first_try in zip(texts, first_tries, strict=True):
            ids = first_try
            cut = first_cut
            while len(ids) < enough and cut < len(text):
                cut *= 4
                ids = self.encode([text[:cut]])[0]
            openings.append(ids[:count])
        return openings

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
            return ids if ids else self.context([])
        return ids if ids[:1] == [self.bos] else [self.bos, *ids]

    def last(self, context: Ids, count: int) -> Ids:
        """A context's last `count` tokens, after the BOS that it may begin with, which many LMs cannot do without."""
        bos = context[:1] if context[:1] == [self.bos] else []
        first = max(len(context) - count, len(bos))
        return bos + context[first:]

    @cached_property
    def bytes(self) -> dict[int, int]:
        """The byte that each token stands for, in a tokenizer that spells rare characters as <0xE4> and the like."""
        ids = self.tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in range(256)])
        if len(set(ids)) < 256:  # It has no such tokens, and gave its unknown one.
            return {}
        return {token: byte for byte, token in enumerate(ids)}

    def _well_formed(self, ids: Ids) -> Ids:
        """The ids, with each broken character among their bytes as U+FFFD.

        A tokenizer with such tokens gives up on a whole run of bytes if one character in it is cut.
        """
        if not self.bytes.keys() & ids:
            return ids
        token_of_byte = list(self.bytes)
        mended: Ids = []
        for is_bytes, run in groupby(ids, self.bytes.__contains__):
            if is_bytes:
                text = bytearray(self.bytes[token] for token in run).decode(errors="replace")
                mended += [token_of_byte[byte] for byte in text.encode()]
            else:
                mended += run
        return mended

    @cached_property
    def sets_characters_apart(self) -> bool:
        """Whether it would put spaces around each Chinese character, as BERT's does."""
        with ENCODING:
            return self.tokenizer.tokenize("天气") == self.tokenizer.tokenize("天 气")

    def _text(self, ids: Ids, shown: Collection[int]) -> str:
        """The text of ids alone, with no special tokens but those that are `shown`."""
        if shown:  # The tokenizer can only skip all of them, or none.
            hidden = set(self.special.values()).difference(shown)
            ids = [token for token in ids if token not in hidden]
        ids = self._well_formed(ids)
        text = self.tokenizer.decode(ids, skip_special_tokens=not shown, clean_up_tokenization_spaces=False)
        if not text.isascii() and self.sets_characters_apart:
            return spacing.without_stray_spaces(text)
        return text

    def word(self, word: str) -> Ids:
        """A word's tokens as they are in the middle of a text: after a space, in a language that has them."""
        before = "。" if spacing.is_wide(word[0]) else "the"
        lead, whole, alone = self.encode([before, spacing.joined([before, word]), word])
        return whole[len(lead) :] if whole[: len(lead)] == lead else alone

    def decode(self, ids: Ids, after: Ids | None = None, showing: Sequence[str] = ()) -> str:
        """The text of `ids` where they follow `after`. Decoded alone, some tokenizers would drop a leading space.

        Special tokens are left out, but for the marks of thoughts and those that a string of `showing` spells.
        """
        shown = set()
        for text in (*showing, *(self.thought_marks or ())):
            for spelling in self.special_pattern.findall(text):
                shown.add(self.special[spelling])
        before = after[-_TOKENS_BEFORE_A_DECODING:] if after else []
        head = self._text(before, shown)
        whole = self._text(before + ids, shown)
        if whole.startswith(head):
            return whole[len(head) :]
        return self._text(ids, shown)

    def through_eos(self, ids: Ids) -> Ids:
        """`ids` up to and including the first EOS."""
        if self.eos is None or self.eos not in ids:
            return ids
        return ids[: ids.index(self.eos) + 1]
