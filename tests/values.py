"""Random value guides, vectors and heads, a reward, and the logits that guides give."""

import torch

from steerlet.api import generator
from steerlet.generation.contract import Batch
from steerlet.guide_base.output_shift import LowRank
from steerlet.guides.pplm.head import Attribute, AttributeSpec
from steerlet.guides.value.guide import Value, ValueSpec
from steerlet.guides.vector.guide import Directions, Vector, VectorSpec
from steerlet.guides.voice.output_layer import OutputVoice, OutputVoiceSpec
from steerlet.models.settings import Sampling
from steerlet.replies.drawing import write_replies
from steerlet.replies.rollouts import Rollouts


def random_value(lm, seed=0, size=0.2):
    factors = size * torch.randn(2, lm.width, 3, generator=torch.Generator().manual_seed(seed))
    return Value(LowRank(*factors), ValueSpec(lm.name, lm.fingerprint, lm.width, 3, "chance", None, None))


def random_voice(lm):
    network, size = random_value(lm).network, len(lm.output_layer.table)
    bias = torch.randn(size, generator=torch.Generator().manual_seed(0))
    return OutputVoice(
        LowRank(network.down, network.up, bias), OutputVoiceSpec(lm.name, lm.fingerprint, lm.width, size, 3)
    )


def random_vector(lm, layer=0, size=1.0, labels=None):
    width, labels = lm.model.config.get_text_config().hidden_size, labels or {}
    vectors, means = size * torch.randn(2, 1, 2, width, generator=torch.Generator().manual_seed(0))
    spec = VectorSpec(lm.name, lm.fingerprint, width, [layer], list(labels), list(labels.values()))
    return Vector(Directions(vectors, means, torch.ones(1, width + 1)), spec)


def random_head(lm, seed=0):
    torch.manual_seed(seed)
    spec = AttributeSpec(lm.name, lm.fingerprint, ["a", "b", "c"], lm.width, 64)
    return Attribute(torch.nn.Linear(lm.width, 3), spec, lm)


def guided_logits(lm, guides, prompt, tokens, **options):
    """After the prompt, and after each of the tokens."""
    with lm.running():
        state = generator(lm=lm, guides=guides, **options).resampler.start(
            Batch(lm, [[0, *prompt]], [[()]], len(tokens) + 1)
        )
        found = [state.logits()]
        for token in tokens:
            state.step(torch.tensor([token]))
            found.append(state.logits())
    return torch.cat(found)


def e_count(prompt, text):
    return text.count("e") + len(text) / 100


def rollouts_of(lm, prompts, contexts, copies, length):
    keys = [[(row, copy) for copy in range(copies)] for row in range(len(contexts))]
    return Rollouts.of(lm, prompts, write_replies(Batch(lm, contexts, keys, length), sampling=Sampling()))
