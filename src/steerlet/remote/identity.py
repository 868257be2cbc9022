"""Whether a server runs the LM: the same tokenizer, the same distribution, and no sampler of its own."""

import re
from contextlib import nullcontext

import torch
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
_PROBES, _PROMPT_TOKENS, _NEW_TOKENS = 12, 8, 24
_MOST_DEVIATIONS = 5.0


def _cure(lm: FrozenLM) -> str:
    return f"Serve {lm.name} in 8 bits or more, or give the server's model as the LM."


def _letters(text: str) -> str:
    return re.sub("[^A-Za-z0-9]", "", text)


def _check_tokenizer(
    client: Client, lm: FrozenLM, prompts: list[Ids], replies: list[Completion], workers: Workers
) -> None:
    text = JUDGING_TEXT[: (lm.limit or 2**20) // 2]
    (reading,) = results_of([workers.submit(client.complete, text, 1, Sampling(), ("probe",))])
    ours = len(lm.tokens.encode([text])[0])
    theirs = reading.prompt_tokens
    known, pairs = set(lm.tokens.ids), zip(prompts, replies, strict=True)
    spelled_alike = sum(
        _letters(lm.tokens.decode([x for x in reply.ids if x in known], ids)) == _letters(reply.text)
        for ids, reply in pairs
    )
    if not (ours <= theirs <= ours + 2 and 2 * spelled_alike > len(replies)):
        raise client.error(
            f"has another tokenizer than {lm.name}: it reads a text of {ours} tokens as {theirs}, and spells "
            f"{spelled_alike} of {len(replies)} replies as that does. {_cure(lm)}"
        )


def _check_distribution(client: Client, lm: FrozenLM, prompts: list[Ids], replies: list[Completion]) -> None:
    """A plain sample's log p has the mean −H. Any truncation raises it."""
    rows = pad_sequence([torch.tensor(ids + reply.ids) for ids, reply in zip(prompts, replies, strict=True)], True)
    with lm.running(), Upcast() if lm.device.type == "cpu" and lm.precision == "bf16" else nullcontext():
        every = lm.model(input_ids=rows.to(lm.device), use_cache=False).logits
    gaps, excess, variance = list[float](), 0.0, 1e-9
    for ids, reply, logits in zip(prompts, replies, every, strict=True):
        log_p = logits[len(ids) - 1 :][: len(reply.ids)].float().log_softmax(-1).cpu().clamp(min=-1e4)
        own, mean = log_p[range(len(reply.ids)), reply.ids], (log_p.exp() * log_p).sum(-1)
        gaps += (torch.tensor(reply.log_probs) - own).tolist() if reply.log_probs else []
        excess += float((own - mean).sum())
        variance += float((log_p.exp() * (log_p - mean[:, None]).square()).sum())
    if not gaps:
        raise client.error("gives no log-probabilities, so its model cannot be checked.")
    if not (kl := float(torch.tensor(gaps).square().mean() / 2)) <= MOST_KL:
        raise client.error(
            f"runs another model than {lm.name}: its {client.model!r} is {kl:.2g} nats a token from that, where "
            f"{MOST_KL} would be rounding. {_cure(lm)}"
        )
    if abs(excess) > _MOST_DEVIATIONS * variance**0.5:
        raise client.error("does not sample as it is asked to. Start it with no sampler or penalty of its own.")


def check_identity(client: Client, lm: FrozenLM) -> None:
    """Raise a `ServerError` unless the server runs the LM."""
    workers = Workers(_PROBES)
    vocabulary_size = len(lm.model.get_output_embeddings().weight)
    results_of([workers.submit(client.choose_model, lm.name, vocabulary_size)])
    client.is_suspect, limit = False, lm.limit or 2**20
    ids, size = probe(f"{FITTING_TEXT} {JUDGING_TEXT}", lm.tokens, None)[1:], min(_PROMPT_TOKENS, limit // 3)
    prompts = [lm.tokens.context(ids[len(ids) * row // _PROBES :][:size]) for row in range(_PROBES)]

    def complete(row: int) -> Completion:
        try:
            return client.complete(prompts[row], min(_NEW_TOKENS, limit // 2), Sampling(), ("probe", row), logprobs=1)
        except ServerError as error:
            if error.status != 400:
                raise
            raise ServerError(f"{error}\nIt may have another tokenizer than {lm.name}. {_cure(lm)}") from None

    try:
        replies = results_of([workers.submit(complete, row) for row in range(_PROBES)])
        _check_tokenizer(client, lm, prompts, replies, workers)
        _check_distribution(client, lm, prompts, replies)
    except BaseException:
        client.is_suspect = True
        raise
