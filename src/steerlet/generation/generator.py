"""An LM, its guides and the options of a call, from prompts to samples."""

import math
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, InitVar, asdict, dataclass, replace
from typing import Any, TypeVar

import torch

from steerlet import console
from steerlet.errors import UserError
from steerlet.generation.chain import chained
from steerlet.generation.contract import DECODING, SCORING, Weighted, has, name_of
from steerlet.generation.options import DEFAULT_NEW_TOKENS, Options
from steerlet.generation.processors import sampler_processors
from steerlet.generation.prompts import Prompt, Prompts, SamplingParams, checked, conversation, in_chat, in_plain
from steerlet.generation.resampling import Candidate, Resampler
from steerlet.generation.server_sampler import RemoteSampler
from steerlet.generation.stopping import before_stop
from steerlet.keys import integer
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.hooks import removing_new_hooks
from steerlet.lm.identity import digests_in

AnyOptions = TypeVar("AnyOptions", bound=Options)


@dataclass(frozen=True)
class Sample:
    """One output.

    Attributes:
        prompt: The text that was given.
        text: The continuation, or what fills the prompt's blank.
        token_ids: Its tokens, without the EOS that may have ended it.
        scores: A score from each guide that scored it. Higher is better, but for coherence: an energy's is −E, and an
            attribute's is a log-likelihood.
        ended: Whether the LM or a stop string ended the text before the length limit did.
        ruled_out: Whether guides ruled out this text and every other candidate for it.
        answer: The text without the thoughts that a reasoning model began it with.
        seed: The one that was drawn, where the call's was None.
    """

    prompt: str
    text: str
    token_ids: list[int]
    scores: dict[str, float]
    ended: bool
    _: KW_ONLY
    ruled_out: InitVar[bool] = False  # No field: other samples have the attributes that `--json` prints, no more.
    seed = None

    def __post_init__(self, ruled_out: bool) -> None:
        if ruled_out:
            object.__setattr__(self, "ruled_out", True)

    @property
    def answer(self) -> str:
        return vars(self).get("answer", self.text)


def _named_apart(guides: Sequence[Weighted]) -> list[Weighted]:
    seen, found = Counter[str](), []
    for one in guides:
        seen[one.name] += 1
        found.append(replace(one, label=f"{one.name} {seen[one.name]}") if seen[one.name] > 1 else one)
    return found


def pool_size(guides: Sequence[Weighted], options: Options) -> int:
    return options.candidates or max((one.preferences.candidates for one in guides), default=1)


def with_sampling(lm: FrozenLM, guides: Sequence[Weighted], options: AnyOptions) -> AnyOptions:
    wish = next(filter(None, (one.preferences.sampling for one in guides)), None)
    return options.with_sampler(wish, lm.generation_config, bool(lm.tokens.tokenizer.chat_template))


class Generator:
    """Everything is checked once, here. Where guides prefer different lengths or prompts, the first one decides."""

    def __init__(self, lm: FrozenLM, guides: Sequence[Weighted], options: Options, progress: bool = True) -> None:
        options = with_sampling(lm, guides, options)
        self.lm, self.guides, self.options, self.progress = lm, _named_apart(guides), options, progress
        self.preferences = wishes = [one.preferences for one in guides]
        self.tell = console.Once()
        o, candidates = options, pool_size(guides, options)
        if o.resample != "whole" and candidates == 1:
            raise UserError(f"resample {o.resample} chooses among candidates. Give an energy, or more candidates.")
        for guide in self._having("attach"):
            with removing_new_hooks(lm.model) as hooks:
                guide.attach(lm, options)
            if hooks:
                raise UserError(
                    f"{name_of(guide)} hooks the LM in attach, which would reach other calls. Do so in steer."
                )
        if unused := [x for x in o.chat_template_kwargs or () if x not in str(lm.tokens.tokenizer.chat_template)]:
            console.notice(f"The chat template of {lm.name} makes no use of {', '.join(unused)}.")
        if o.greedy and candidates > 1 and not any(wish.is_random for wish in wishes):
            console.notice("Greedy candidates are all the same, so there is nothing to choose from.")
            candidates = 1
        self.resampler = Resampler(
            lm=lm,
            scorers=[one for one in self.guides if has(one.guide, *SCORING)],
            sampling=o.sampling(),
            new_tokens=o.max_new_tokens or self._first("new_tokens") or DEFAULT_NEW_TOKENS,
            samples=o.samples,
            candidates=candidates,
            batch_size=o.rows_on(lm.device.type),
            seed=secrets.randbits(31) if o.seed is None else o.seed,
            start=chained([*self.guides, *sampler_processors(lm, options)]),
            takes_best=o.pick == "best" if o.pick else not any(wish.draws for wish in wishes),
            min_dist=max((wish.min_dist for wish in wishes), default=0.0),
            method=o.resample,
            block_tokens=o.block_tokens,
            server=self._server(o.server) if o.server else None,
        )

    def with_options(self, **changes: Any) -> "Generator":
        """The same LM and guides, under other options."""
        return Generator(self.lm, self.guides, replace(self.options, **changes), self.progress)

    def _server(self, url: str) -> RemoteSampler:
        if steering := self._having(*DECODING, "compose"):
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
        return [one.guide for one in self.guides if has(one.guide, *methods)]

    def _first(self, preference: str) -> Any:
        return next(filter(None, (getattr(wish, preference) for wish in self.preferences)), None)

    @property
    def has_set_length(self) -> bool:
        """Whether the caller or a guide has said how long a sample may be."""
        return bool(self.options.max_new_tokens or self._first("new_tokens"))

    @property
    def only_steers(self) -> bool:
        """Whether guides change the next-token distribution, and leave what the LM is given alone."""
        return bool(self._having(*DECODING)) and not self._having("feed", "compose")

    @property
    def has_token_law(self) -> bool:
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
        """Of all that decides the text, beside the options: the LM's, and each guide's by its name."""
        return {
            "lm": digests_in(self.lm.fingerprint),
            "guides": {x.name: x.fingerprint for x in self.guides},
            "sampling": [asdict(self.resampler.sampling), self.options.repetition_penalty],
        }

    def room_after(self, prompts: Sequence[Prompt]) -> float:
        """The most new tokens that fit after each."""
        if self.lm.limit is None or self._having("prompt"):
            return math.inf
        lookahead = max((wish.lookahead for wish in self.preferences), default=0)
        return self.lm.limit - max(len(prompt.context(self.lm.tokens)) for prompt in prompts) - lookahead

    def is_chat(self, prompts: Sequence[Any]) -> bool:
        """What learned from chats, guide or LM, asks for the template, unless the prompts hold its tokens."""
        o, tokens = self.options, self.lm.tokens
        if o.is_chat or not all(isinstance(one, str) for one in prompts):
            return True
        learned_from_chats = self._first("chat") or self.lm.learned_from_chats
        is_asked_for = o.chat is None and learned_from_chats and tokens.tokenizer.chat_template
        return bool(is_asked_for) and not any(map(tokens.special_pattern.search, prompts))

    def prompts(self, given: Prompts, first_row: int = 0, new_tokens: int | None = None) -> list[Prompt]:
        prompts, tokens, o = checked(given), self.lm.tokens, self.options
        for guide in self._having("prompt"):
            if not all(isinstance(one, str) for one in prompts):
                raise UserError(f"the {name_of(guide)} reads prompts in a form of its own, and takes no conversations.")
            return [guide.prompt(text, number) for number, text in enumerate(prompts, first_row + 1)]
        separator, is_chat, found = self._first("separator") or "", self.is_chat(prompts), []
        room = (new_tokens or self.resampler.new_tokens) + max((wish.lookahead for wish in self.preferences), default=0)
        for number, one in enumerate(prompts, first_row + 1):
            if is_chat:
                chat = conversation(one, o.system, o.chat_template_kwargs)
                found.append(in_chat(tokens, chat, separator, f"prompt {number}", not self._having("compose")))
            else:
                found.append(in_plain(tokens, one, separator, f"prompt {number}"))
            context = found[-1].context(tokens)
            self.lm.check_room(len(context), room, f"prompt {number}", "Shorten it, or lower max_new_tokens.")
            if not is_chat and context[:2] == [tokens.bos] * 2:
                self.tell("A prompt spells out the BOS that the tokenizer adds too, so the LM gets two. Leave it out.")
        return found

    def with_params(self, prompts: Sequence[Prompt], first_row: int = 0) -> list[Prompt]:
        """Those that have none get this call's."""
        seed, new_tokens, stops = self.resampler.seed, self.resampler.new_tokens, self.options.stops
        return [
            replace(x, params=x.params or SamplingParams(seed, row, new_tokens, stops))
            for row, x in enumerate(prompts, first_row)
        ]

    def generate(self, prompts: Prompts, first_row: int = 0) -> Iterator[Sample]:
        return self.generate_encoded(self.prompts(prompts), first_row)

    @torch.inference_mode(False)  # A caller's would leave a guide with no gradients.
    def generate_encoded(self, prompts: Sequence[Prompt], first_row: int = 0) -> Iterator[Sample]:
        if composers := self._having("compose"):
            yield from self._composed(composers[0], self.with_params(prompts, first_row))
        else:
            prompts = self.with_params(prompts, first_row) if self.options.stops else prompts
            yield from self._samples(prompts, self.options.samples, first_row, self.progress)

    def _composed(self, guide: Any, prompts: Sequence[Prompt]) -> Iterator[Sample]:
        """Each sample gets a prompt of its own, whose terms key its draws."""
        each = [
            replace(prompt, params=replace(prompt.params, row=integer(prompt.params.row, sample)))
            for prompt in prompts
            for sample in range(self.options.samples)
            if prompt.params
        ]
        with console.progress("Generating", len(each), show=self.progress) as advance:
            for sample in guide.compose(each, self._samples):
                advance(1)
                yield self._with_seed(sample)

    def _samples(
        self, prompts: Sequence[Prompt], samples: int = 1, first_row: int = 0, progress: bool = False
    ) -> Iterator[Sample]:
        new_tokens = max((x.params.new_tokens for x in prompts if x.params), default=self.resampler.new_tokens)
        total = len(prompts) * samples * self.resampler.candidates
        lm = self.lm.for_chat if any(prompt.is_chat for prompt in prompts) else self.lm
        resampler = replace(self.resampler, lm=lm, samples=samples, first_row=first_row, new_tokens=new_tokens)
        longest = max((len(prompt.ids) for prompt in prompts), default=0) + resampler.new_tokens
        length = min([longest, *(wish.context_tokens for wish in self.preferences)])
        allowance = min([length, *(wish.row_tokens for wish in self.preferences)])
        if not self.options.batch_size:
            resampler = replace(resampler, batch_size=max(int(resampler.batch_size * allowance // length), 1))
        with console.progress("Generating", total, show=progress) as advance:
            for number, winner in enumerate(resampler.winners(prompts, advance)):
                yield self._sample(prompts[number // resampler.samples], winner)

    def _sample(self, prompt: Prompt, winner: Candidate) -> Sample:
        if winner.is_ruled_out:
            self.tell("Every candidate for a sample was ruled out, so it is marked ruled_out. Try more --candidates.")
        stop = prompt.params.stop if prompt.params else ()
        text = before_stop(self.lm.tokens.decode(winner.ids, prompt.ids, stop), stop)
        sample = Sample(prompt.text, text, winner.ids, winner.scores, winner.ended, ruled_out=winner.is_ruled_out)
        for guide in self._having("finish"):
            sample = guide.finish(sample, prompt)
        is_kept = prompt.params and prompt.params.keeps_stop_token and sample.token_ids == winner.ids
        if is_kept and winner.stop_token is not None:
            sample.token_ids.append(winner.stop_token)
        return self._with_seed(self._with_answer(sample, prompt))

    def _with_answer(self, sample: Sample, prompt: Prompt) -> Sample:
        if prompt.as_asked is not None and (marks := self.lm.tokens.thought_marks):
            if (answer := marks.answer_in(sample.text, prompt.as_asked.is_thinking)) is None:
                self.tell(
                    "A reply ended within its thoughts, and has no answer. Raise --max_new_tokens, or add "
                    "--chat_template_kwargs '{\"enable_thinking\": false}'."
                )
            if answer != sample.text:
                vars(sample)["answer"] = answer or ""
        return sample

    def _with_seed(self, sample: Sample) -> Sample:
        if self.options.seed is None:
            object.__setattr__(sample, "seed", self.resampler.seed)
        return sample
