"""An LM, its guides and the options of a call, from prompts to samples."""

import math
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

import torch

from steerlet import console
from steerlet.errors import UserError
from steerlet.generation.chain import chained
from steerlet.generation.contract import DECODING, SCORING, Preferences, Weighted, has, name_of
from steerlet.generation.options import DEFAULT_NEW_TOKENS, Options
from steerlet.generation.processors import sampler_processors
from steerlet.generation.prompts import Prompt, Prompts, SamplingParams, checked, conversation, in_chat, in_plain
from steerlet.generation.resampling import Candidate, Resampler
from steerlet.generation.sample import Sample
from steerlet.generation.server_sampler import RemoteSampler
from steerlet.generation.stopping import before_stop
from steerlet.keys import integer
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.hooks import removing_new_hooks
from steerlet.lm.identity import digests_in

AnyOptions = TypeVar("AnyOptions", bound=Options)


def _named_apart(guides: Sequence[Weighted]) -> list[Weighted]:
    """The guides, with a number after any name that is taken, so that each has its own key among a sample's scores."""
    counts: Counter[str] = Counter()
    named = []
    for weighted in guides:
        name = weighted.name
        counts[name] += 1
        if counts[name] > 1:
            weighted = replace(weighted, label=f"{name} {counts[name]}")
        named.append(weighted)
    return named


def _first_preference(of_guides: Sequence[Preferences], name: str) -> Any:
    """That field of `Preferences`, from the first guide that sets it, or None."""
    for preferences in of_guides:
        value = getattr(preferences, name)
        if value:
            return value
    return None


def pool_size(guides: Sequence[Weighted], options: Options) -> int:
    """The candidates behind each sample: as many as the caller asks for, or else the most that any guide does."""
    if options.candidates:
        return options.candidates
    return max((weighted.preferences.candidates for weighted in guides), default=1)


def with_sampling(lm: FrozenLM, guides: Sequence[Weighted], options: AnyOptions) -> AnyOptions:
    """The options, with the sampler's settings filled in from the guides and the LM."""
    preferred = _first_preference([weighted.preferences for weighted in guides], "sampling")
    has_template = bool(lm.tokens.tokenizer.chat_template)
    return options.with_sampler(preferred, lm.generation_config, has_template)


def _read_by(guide: Any, texts: Sequence[Any], first_row: int) -> list[Prompt]:
    """The prompts, as a guide with a `prompt` method reads them."""
    if not all(isinstance(text, str) for text in texts):
        raise UserError(f"the {name_of(guide)} reads prompts in a form of its own, and takes no conversations.")
    return [guide.prompt(text, number) for number, text in enumerate(texts, first_row + 1)]


class Generator:
    """An LM with its guides and options, which turns prompts into samples.

    Everything is checked once, when it is built. Where guides prefer different lengths or prompts, the first decides.
    """

    def __init__(self, lm: FrozenLM, guides: Sequence[Weighted], options: Options, progress: bool = True) -> None:
        self.lm = lm
        self.guides = _named_apart(guides)
        self.options = with_sampling(lm, guides, options)
        self.progress = progress
        self.preferences = [weighted.preferences for weighted in guides]
        self.notice_once = console.Once()

        candidates = pool_size(guides, options)
        method = options.resample
        if method != "whole" and candidates == 1:
            raise UserError(f"resample {method} chooses among candidates. Give an energy, or more candidates.")
        self._attach_guides()
        self._notice_unused_variables()
        has_random_guide = any(preferences.is_random for preferences in self.preferences)
        if options.greedy and candidates > 1 and not has_random_guide:
            console.notice("Greedy candidates are all the same, so there is nothing to choose from.")
            candidates = 1
        self.resampler = self._build_resampler(candidates)

    def _attach_guides(self) -> None:
        for guide in self._having("attach"):
            with removing_new_hooks(self.lm.model) as hooks:
                guide.attach(self.lm, self.options)
            if hooks:
                raise UserError(
                    f"{name_of(guide)} hooks the LM in attach, which would reach other calls. Do so in steer."
                )

    def _notice_unused_variables(self) -> None:
        """A chat template ignores a variable that it does not know, such as a misspelt one."""
        template = str(self.lm.tokens.tokenizer.chat_template)
        variables = self.options.chat_template_kwargs or {}
        unused = [name for name in variables if name not in template]
        if unused:
            console.notice(f"The chat template of {self.lm.name} makes no use of {', '.join(unused)}.")

    def _build_resampler(self, candidates: int) -> Resampler:
        options = self.options
        seed = options.seed
        if seed is None:
            seed = secrets.randbits(31)
        if options.pick:
            takes_best = options.pick == "best"
        else:
            takes_best = not any(preferences.draws for preferences in self.preferences)
        return Resampler(
            lm=self.lm,
            scorers=[weighted for weighted in self.guides if has(weighted.guide, *SCORING)],
            sampling=options.sampling(),
            new_tokens=options.max_new_tokens or self._preferred_length or DEFAULT_NEW_TOKENS,
            samples=options.samples,
            candidates=candidates,
            batch_size=options.rows_on(self.lm.device.type),
            seed=seed,
            start=chained([*self.guides, *sampler_processors(self.lm, options)]),
            takes_best=takes_best,
            min_dist=max((preferences.min_dist for preferences in self.preferences), default=0.0),
            method=options.resample,
            block_tokens=options.block_tokens,
            server=self._server(options.server) if options.server else None,
        )

    def with_options(self, **changes: Any) -> "Generator":
        """The same LM and guides, under other options."""
        return Generator(self.lm, self.guides, replace(self.options, **changes), self.progress)

    def _server(self, url: str) -> RemoteSampler:
        """What draws the candidates on that server, unless the call needs more than a server does."""
        steering = self._having(*DECODING, "compose")
        if steering:
            raise UserError(
                f"{name_of(steering[0])} takes part in decoding, which a server would do. Leave out server."
            )
        if self.options.resample != "whole":
            raise UserError(f"a server writes whole texts, so it takes no resample {self.options.resample}.")
        if sampler_processors(self.lm, self.options):
            raise UserError(
                "servers differ on penalties and on tokens that a generation config rules out, so none is sent. "
                "Give repetition_penalty 1, or leave out server."
            )
        return RemoteSampler(url, self.lm)

    def _having(self, *methods: str) -> list[Any]:
        """The guides that have any of these methods."""
        return [weighted.guide for weighted in self.guides if has(weighted.guide, *methods)]

    @property
    def _preferred_length(self) -> int | None:
        return _first_preference(self.preferences, "new_tokens")

    @property
    def _lookahead(self) -> int:
        """The positions that guides read past a sample's end."""
        return max((preferences.lookahead for preferences in self.preferences), default=0)

    @property
    def has_set_length(self) -> bool:
        """Whether the caller or a guide has said how long a sample may be."""
        return bool(self.options.max_new_tokens or self._preferred_length)

    @property
    def only_steers(self) -> bool:
        """Whether guides change the next-token distribution, and leave what the LM is given alone."""
        return bool(self._having(*DECODING)) and not self._having("feed", "compose")

    @property
    def is_autoregressive(self) -> bool:
        """Whether a text's probability is a product over its tokens. A plan's is not: it is drawn with the text."""
        return not self._having("feed", "compose", "prompt")

    @property
    def decodes_once(self) -> bool:
        """Whether a sample is one run of the loop, and is not put together from several."""
        return not self._having("compose")

    @property
    def streams(self) -> bool:
        """Whether text can be given as it is written: nothing chooses among candidates, or may rewrite it."""
        is_settled = all(has(guide, "settled") for guide in self._having("finish"))
        return self.resampler.candidates == 1 and is_settled and self.decodes_once

    def fingerprints(self) -> dict[str, Any]:
        """The fingerprints of all that decides the text beside the options: the LM, each guide, and the sampler."""
        return {
            "lm": digests_in(self.lm.fingerprint),
            "guides": {weighted.name: weighted.fingerprint for weighted in self.guides},
            "sampling": [asdict(self.resampler.sampling), self.options.repetition_penalty],
        }

    def room_after(self, prompts: Sequence[Prompt]) -> float:
        """The most new tokens that fit after every one of the prompts."""
        if self.lm.limit is None or self._having("prompt"):
            return math.inf
        longest = max(len(prompt.context(self.lm.tokens)) for prompt in prompts)
        return self.lm.limit - longest - self._lookahead

    def is_chat(self, prompts: Sequence[Any]) -> bool:
        """Whether the prompts go into the chat template.

        They do where the caller says so, or gives a conversation. Where the caller is silent, a guide or an LM that
        learned from chats asks for it, unless the prompts already spell out the template's tokens.
        """
        tokens = self.lm.tokens
        are_texts = all(isinstance(prompt, str) for prompt in prompts)
        if self.options.is_chat or not are_texts:
            return True
        if self.options.chat is not None or not tokens.tokenizer.chat_template:
            return False
        if not (_first_preference(self.preferences, "chat") or self.lm.learned_from_chats):
            return False
        return not any(tokens.special_pattern.search(prompt) for prompt in prompts)

    def prompts(self, texts: Prompts, first_row: int = 0, new_tokens: int | None = None) -> list[Prompt]:
        """The caller's texts or conversations, encoded. Each must leave room for `new_tokens`, or else for a sample.

        Errors name a prompt by its number, and `first_row` prompts came before these.
        """
        inputs = checked(texts)
        readers = self._having("prompt")
        if readers:
            return _read_by(readers[0], inputs, first_row)

        tokens = self.lm.tokens
        is_chat = self.is_chat(inputs)
        separator = _first_preference(self.preferences, "separator") or ""
        room = (new_tokens or self.resampler.new_tokens) + self._lookahead
        prompts = []
        for number, text in enumerate(inputs, first_row + 1):
            name = f"prompt {number}"
            if is_chat:
                chat = conversation(text, self.options.system, self.options.chat_template_kwargs)
                prompt = in_chat(tokens, chat, separator, name, thinks=self.decodes_once)
            else:
                prompt = in_plain(tokens, text, separator, name)
            context = prompt.context(tokens)
            self.lm.check_room(len(context), room, name, "Shorten it, or lower max_new_tokens.")
            if not is_chat and context[:2] == [tokens.bos, tokens.bos]:
                self.notice_once(
                    "A prompt spells out the BOS that the tokenizer adds too, so the LM gets two. Leave it out."
                )
            prompts.append(prompt)
        return prompts

    def with_params(self, prompts: Sequence[Prompt], first_row: int = 0) -> list[Prompt]:
        """The prompts, each with a seed, a length and stop strings. Those that have none get this call's."""
        completed = []
        for row, prompt in enumerate(prompts, first_row):
            if not prompt.params:
                params = SamplingParams(self.resampler.seed, row, self.resampler.new_tokens, self.options.stops)
                prompt = replace(prompt, params=params)
            completed.append(prompt)
        return completed

    def generate(self, prompts: Prompts, first_row: int = 0) -> Iterator[Sample]:
        """Each prompt's samples in turn. `first_row` is the first one's place in a longer job, and keys its draws."""
        return self.generate_encoded(self.prompts(prompts), first_row)

    @torch.inference_mode(False)  # A caller's would leave a guide with no gradients.
    def generate_encoded(self, prompts: Sequence[Prompt], first_row: int = 0) -> Iterator[Sample]:
        """`generate`, for what `prompts` gave."""
        composers = self._having("compose")
        if composers or self.options.stops:
            prompts = self.with_params(prompts, first_row)
        if composers:
            yield from self._composed(composers[0], prompts)
        else:
            yield from self._samples(prompts, self.options.samples, first_row, self.progress)

    def _composed(self, guide: Any, prompts: Sequence[Prompt]) -> Iterator[Sample]:
        """The samples that a guide's `compose` builds. Each gets a copy of its prompt, with keys of its own."""
        copies = []
        for prompt in prompts:
            assert prompt.params
            for number in range(self.options.samples):
                params = replace(prompt.params, row=integer(prompt.params.row, number))
                copies.append(replace(prompt, params=params))
        with console.progress("Generating", len(copies), show=self.progress) as advance:
            for sample in guide.compose(copies, self._samples):
                advance(1)
                yield self._with_seed(sample)

    def _batch_size(self, longest_row: int) -> int:
        """The most rows in a batch. Where each row has a cache of its own, long rows get smaller batches."""
        if self.options.batch_size:
            return self.resampler.batch_size
        held_tokens = min([longest_row, *(preferences.context_tokens for preferences in self.preferences)])
        allowed_tokens = min([held_tokens, *(preferences.row_tokens for preferences in self.preferences)])
        return max(int(self.resampler.batch_size * allowed_tokens // held_tokens), 1)

    def _samples(
        self, prompts: Sequence[Prompt], samples: int = 1, first_row: int = 0, progress: bool = False
    ) -> Iterator[Sample]:
        """Each prompt's samples in turn, each from one run of the decoding loop."""
        lengths = [prompt.params.new_tokens for prompt in prompts if prompt.params]
        new_tokens = max(lengths, default=self.resampler.new_tokens)
        longest_prompt = max((len(prompt.ids) for prompt in prompts), default=0)
        is_chat = any(prompt.is_chat for prompt in prompts)
        resampler = replace(
            self.resampler,
            lm=self.lm.for_chat if is_chat else self.lm,  # A chat also ends at the end of a turn.
            samples=samples,
            first_row=first_row,
            new_tokens=new_tokens,
            batch_size=self._batch_size(longest_prompt + new_tokens),
        )
        total = len(prompts) * samples * resampler.candidates
        with console.progress("Generating", total, show=progress) as advance:
            for number, winner in enumerate(resampler.winners(prompts, advance)):
                yield self._sample(prompts[number // samples], winner)

    def _sample(self, prompt: Prompt, winner: Candidate) -> Sample:
        """The winning candidate as the caller gets it: decoded, and passed through each guide's `finish`."""
        if winner.is_ruled_out:
            self.notice_once(
                "Every candidate for a sample was ruled out, so it is marked ruled_out. Try more --candidates."
            )
        stop = prompt.params.stop if prompt.params else ()
        text = before_stop(self.lm.tokens.decode(winner.ids, prompt.ids, stop), stop)
        sample = Sample(prompt.text, text, winner.ids, winner.scores, winner.ended, ruled_out=winner.is_ruled_out)
        for guide in self._having("finish"):
            sample = guide.finish(sample, prompt)

        wants_stop_token = prompt.params and prompt.params.keeps_stop_token
        is_uncut = sample.token_ids == winner.ids
        if wants_stop_token and is_uncut and winner.stop_token is not None:
            sample.token_ids.append(winner.stop_token)
        sample = self._with_answer(sample, prompt)
        return self._with_seed(sample)

    def _with_answer(self, sample: Sample, prompt: Prompt) -> Sample:
        """The sample, with what follows a reasoning model's thoughts set apart."""
        marks = self.lm.tokens.thought_marks
        if prompt.as_asked is None or not marks:
            return sample
        answer = marks.answer_in(sample.text, prompt.as_asked.is_thinking)
        if answer is None:
            self.notice_once(
                "A reply ended within its thoughts, and has no answer. Raise --max_new_tokens, or add "
                "--chat_template_kwargs '{\"enable_thinking\": false}'."
            )
        if answer == sample.text:
            return sample
        return replace(sample, after_thoughts=answer or "")

    def _with_seed(self, sample: Sample) -> Sample:
        if self.options.seed is None:
            return replace(sample, seed=self.resampler.seed)
        return sample
