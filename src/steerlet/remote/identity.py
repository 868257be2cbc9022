"""Whether a server runs the LM: the same tokenizer, the same distribution, and no sampler of its own."""

import re
from contextlib import ExitStack
from http import HTTPStatus

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steerlet.lm.frozen import FrozenLM
from steerlet.lm.probe_texts import FITTING_TEXT, JUDGING_TEXT, probe
from steerlet.lm.upcast import Upcast
from steerlet.models.settings import Sampling
from steerlet.remote.client import Client, Completion, ServerError
from steerlet.remote.waiting import Workers, results_of
from steerlet.tokenization.tokens import Ids

#: KL(server ‖ LM), in nats a token. bf16 and 8 bits stay well below it, and a fine-tune or 4 bits lie above.
MOST_KL = 0.02
#: The server is asked for so many samples, with prompts and replies of so many tokens.
_PROBES = 12
_PROMPT_TOKENS = 8
_NEW_TOKENS = 24
#: What stands for the context of an LM that has no limit
_NO_LIMIT = 2**20
#: A server may put a start and an end token around a text.
_MOST_ADDED_TOKENS = 2
#: The samples' log-probability may lie so many standard deviations from what plain sampling gives.
_MOST_DEVIATIONS = 5.0
#: These keep 0 · −∞ out of an entropy, and give an LM that is always certain a variance.
_LEAST_LOG_PROBABILITY = -1e4
_LEAST_VARIANCE = 1e-9


def _cure(lm: FrozenLM) -> str:
    return f"Serve {lm.name} in 8 bits or more, or give the server's model as the LM."


def _letters(text: str) -> str:
    """A text's ASCII letters and digits. Decoders differ on spaces and on broken characters."""
    return re.sub("[^A-Za-z0-9]", "", text)


def _probe_prompts(lm: FrozenLM) -> list[Ids]:
    """Short contexts, from evenly spaced places in a text."""
    ids = probe(f"{FITTING_TEXT} {JUDGING_TEXT}", lm.tokens, None)[1:]
    length = min(_PROMPT_TOKENS, (lm.limit or _NO_LIMIT) // 3)
    prompts = []
    for row in range(_PROBES):
        start = len(ids) * row // _PROBES
        prompts.append(lm.tokens.context(ids[start : start + length]))
    return prompts


def _probe_reply(client: Client, lm: FrozenLM, prompt: Ids, row: int) -> Completion:
    """The server's plain sample after a prompt, with its log-probabilities."""
    tokens = min(_NEW_TOKENS, (lm.limit or _NO_LIMIT) // 2)
    try:
        return client.complete(prompt, tokens, Sampling(), ("probe", row), logprobs=1)
    except ServerError as error:
        if error.status != HTTPStatus.BAD_REQUEST:
            raise
        raise ServerError(f"{error}\nIt may have another tokenizer than {lm.name}. {_cure(lm)}") from None


def _count_spelled_alike(lm: FrozenLM, prompts: list[Ids], replies: list[Completion]) -> int:
    """How many of the replies have ids that the LM's tokenizer decodes to the server's text."""
    known_ids = set(lm.tokens.ids)
    count = 0
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = [token for token in reply.ids if token in known_ids]
        if _letters(lm.tokens.decode(ids, prompt)) == _letters(reply.text):
            count += 1
    return count


def _check_tokenizer(
    client: Client, lm: FrozenLM, prompts: list[Ids], replies: list[Completion], workers: Workers
) -> None:
    """Check that the server encodes a text to as many tokens as the LM does, and decodes most replies as it does."""
    text = JUDGING_TEXT[: (lm.limit or _NO_LIMIT) // 2]
    (reading,) = results_of([workers.submit(client.complete, text, 1, Sampling(), ("probe",))])
    our_count = len(lm.tokens.encode([text])[0])
    their_count = reading.prompt_tokens
    spelled_alike = _count_spelled_alike(lm, prompts, replies)

    encodes_alike = our_count <= their_count <= our_count + _MOST_ADDED_TOKENS
    decodes_alike = spelled_alike > len(replies) / 2
    if not (encodes_alike and decodes_alike):
        raise client.error(
            f"has another tokenizer than {lm.name}: it reads a text of {our_count} tokens as {their_count}, and spells "
            f"{spelled_alike} of {len(replies)} replies as that does. {_cure(lm)}"
        )


def _lm_log_probs(lm: FrozenLM, prompts: list[Ids], replies: list[Completion]) -> list[Tensor]:
    """For each reply, the LM's distribution before each of its tokens: [tokens, vocabulary], on the CPU."""
    rows = [torch.tensor(prompt + reply.ids) for prompt, reply in zip(prompts, replies, strict=True)]
    input_ids = pad_sequence(rows, batch_first=True).to(lm.device)
    with lm.running(), ExitStack() as modes:
        if lm.device.type == "cpu" and lm.precision == "bf16":
            modes.enter_context(Upcast())
        all_logits = lm.model(input_ids=input_ids, use_cache=False).logits
    log_probs = []
    for prompt, reply, logits in zip(prompts, replies, all_logits, strict=True):
        start = len(prompt) - 1
        log_p = logits[start : start + len(reply.ids)].float().log_softmax(-1)
        log_probs.append(log_p.cpu().clamp(min=_LEAST_LOG_PROBABILITY))
    return log_probs


def _of_drawn_tokens(log_p: Tensor, reply: Completion) -> Tensor:
    """The entries [tokens] of `log_p` [tokens, vocabulary] at the tokens that the server drew."""
    return log_p[range(len(reply.ids)), reply.ids]


def _check_model(client: Client, lm: FrozenLM, replies: list[Completion], lm_log_probs: list[Tensor]) -> None:
    """Check that the server's log-probabilities are the LM's.

    For two close distributions, KL(q ‖ p) ≈ E_q[(log q − log p)²] / 2, which needs only the tokens that q drew.
    """
    gaps: list[float] = []
    for reply, log_p in zip(replies, lm_log_probs, strict=True):
        if reply.log_probs:
            gaps += (torch.tensor(reply.log_probs) - _of_drawn_tokens(log_p, reply)).tolist()
    if not gaps:
        raise client.error("gives no log-probabilities, so its model cannot be checked.")
    kl = float(torch.tensor(gaps).square().mean() / 2)
    if not kl <= MOST_KL:  # A NaN is refused too.
        raise client.error(
            f"runs another model than {lm.name}: its {client.model!r} is {kl:.2g} nats a token from that, where "
            f"{MOST_KL} would be rounding. {_cure(lm)}"
        )


def _check_sampler(client: Client, replies: list[Completion], lm_log_probs: list[Tensor]) -> None:
    """Check that the replies are plain samples, by a z-test of their log-probability.

    A plain sample's log p has the mean Σ p · log p, which is minus the entropy. Any truncation raises it.
    """
    excess = 0.0
    variance = _LEAST_VARIANCE
    for reply, log_p in zip(replies, lm_log_probs, strict=True):
        expected = (log_p.exp() * log_p).sum(-1)  # [tokens]
        excess += float((_of_drawn_tokens(log_p, reply) - expected).sum())
        variance += float((log_p.exp() * (log_p - expected[:, None]).square()).sum())
    if abs(excess) > _MOST_DEVIATIONS * variance**0.5:
        raise client.error("does not sample as it is asked to. Start it with no sampler or penalty of its own.")


def check_identity(client: Client, lm: FrozenLM) -> None:
    """Raise a `ServerError` unless the server runs the LM."""
    workers = Workers(_PROBES)
    vocabulary_size = len(lm.model.get_output_embeddings().weight)
    results_of([workers.submit(client.choose_model, lm.name, vocabulary_size)])  # On a thread, so a stop can end it.
    client.is_suspect = False  # Now, so that a failure during the probes makes the server suspect again.
    prompts = _probe_prompts(lm)
    try:
        pending = [workers.submit(_probe_reply, client, lm, prompt, row) for row, prompt in enumerate(prompts)]
        replies = results_of(pending)
        _check_tokenizer(client, lm, prompts, replies, workers)
        lm_log_probs = _lm_log_probs(lm, prompts, replies)
        _check_model(client, lm, replies, lm_log_probs)
        _check_sampler(client, replies, lm_log_probs)
    except BaseException:
        client.is_suspect = True
        raise
