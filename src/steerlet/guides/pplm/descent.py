"""PPLM (Dathathri et al., ICLR 2020, arXiv 1912.02164): gradient steps on the LM's cache, before each token.

For the last token x, a change Δ of the steered cache descends

    loss = word lists' loss + heads' loss + kl_scale · KL(p ‖ p₀),

where p follows x on the steered cache plus Δ, and p₀ on the plain cache. The next token is drawn from their fusion.

Rows never mix: every loss, norm and step size is a row's own, so a sample does not depend on its neighbours. Δ is added
to the steered cache in place, and each iteration's graph replaces the last, so memory does not grow with them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from steerlet.guides.pplm.budget import KlBudget
from steerlet.guides.pplm.cache import Output
from steerlet.guides.pplm.damping import Damping
from steerlet.guides.pplm.goals import Targets
from steerlet.guides.pplm.plain import PlainRows
from steerlet.guides.pplm.settings import Pplm
from steerlet.guides.pplm.steps import CalibratedSteps, FixedSteps
from steerlet.lm.linear import FrozenLinear
from steerlet.models.devices import is_on_host

# A few small steps seldom finish a word, so its next token is also raised outright, within the budget.
_NATS_TO_FINISH = 12.0


class _Window(NamedTuple):
    """The `slots` that any row's window covers, and `factors` [rows, slots] for their gradients. None is all ones."""

    slots: slice
    factors: Tensor | None


class _Trial(NamedTuple):
    """What trying the likeliest tokens showed: their `gains` [rows, vocabulary], and the heads' loss without them."""

    gains: Tensor
    cross_entropy: Tensor


class _AttributeLoss(NamedTuple):
    """The heads' `loss` to descend, and their `cross_entropy` as things stand. Both are [rows]."""

    loss: Tensor
    cross_entropy: Tensor


class _LogitGradient(NamedTuple):
    """∂loss/∂logits as `gradient` [rows, vocabulary], and each row's `need` of steering, from 0 to 1."""

    gradient: Tensor
    need: Tensor


class PplmState:
    """The `DecodeState` of PPLM. `rows` hold the plain cache, and `steered` the one that the gradient steps move."""

    def __init__(
        self,
        rows: PlainRows,
        embeddings: FrozenLinear | None,
        damping: Damping,
        targets: Targets,
        budget: KlBudget,
        settings: Pplm,
        temperature: float,
    ) -> None:
        """`embeddings` maps a distribution p to its expected embedding pᵀE, for heads that look ahead by that."""
        self.rows = rows
        self.embeddings = embeddings
        self.damping = damping
        self.targets = targets
        self.budget = budget
        self.settings = settings
        self.temperature = temperature
        self.steered = rows.cache.clone()
        self.tokens_written = 0
        self.trial: _Trial | None = None  # For the token that is being chosen
        self.steps: FixedSteps | CalibratedSteps
        if settings.stepsize is None:
            self.steps = CalibratedSteps(budget.nats, settings.num_iterations)
        else:
            self.steps = FixedSteps(settings.stepsize, settings.gamma, keeps_largest_norm=not targets.members)

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.rows.step(tokens, added)
        self.steered.feed(tokens, added)
        self.damping.step(tokens)
        self.tokens_written += 1

    def select(self, rows: Tensor) -> None:
        for part in (self.rows, self.steered, self.steps, self.budget, self.damping):
            part.select(rows)

    def _window(self) -> _Window:
        """The part of the cache that a step updates."""
        size = self.settings.window_length
        end = self.steered.end
        if not size:
            return _Window(slice(end), None)
        lengths = self.steered.lengths[:, None]  # [rows, 1], as are the slots where the rows' windows start
        if self.settings.window_side == "last":
            slots = slice(max(end - size, 0), end)
            starts = torch.full_like(lengths, end - size)
        else:
            slots = slice(0, min(self.steered.most_padding + size, end))
            starts = end - lengths  # Past the row's padding
        place = torch.arange(slots.start, slots.stop, device=lengths.device) - starts  # [rows, slots]
        is_inside = (place >= 0) & (place < size)
        ramp = (place + 1) / size if self.settings.decay else 1.0
        factors = torch.where(is_inside, ramp, 0.0)
        # A row that is no longer than the window is updated whole, with no decay.
        return _Window(slots, torch.where(lengths > size, factors, 1.0))

    def _pooled(self, states: Tensor, log_p: Tensor) -> Tensor:
        """What a head sees in the authors' look-ahead, as [rows, width].

        It is (Σ plain states before x + h + Σ h⁺) / (L + 1 + horizon). L tokens precede x, h is x's steered state, and
        each h⁺ follows the expected embedding pᵀE. The gradient flows through p alone.
        """
        assert self.embeddings is not None
        horizon = self.settings.horizon_length
        expected = self.embeddings(log_p.exp().to(states.dtype))  # [rows, width]
        ahead = self.rows.cache.states_after(expected[:, None].expand(-1, horizon, -1))  # [rows, horizon, width]
        correction = states.float() - self.rows.last_state  # h takes the place of x's plain state in the sum.
        return self.rows.pooled(correction + ahead.float().sum(1, keepdim=True), horizon)[:, 0]

    def _attribute_loss(self, states: Tensor, log_p: Tensor) -> _AttributeLoss:
        """The heads' loss, −log p(class | text), as a function of the next token's distribution.

        The expected embedding is no token, and the LM's answer to it is a poor guide to what tokens would do. Trying
        the likeliest ones, once for all of a token's iterations, gives the expected loss itself, at the same cost.
        """
        if not self.settings.tries_tokens:
            loss = self.targets.loss(self._pooled(states, log_p))
            return _AttributeLoss(loss, loss.detach())
        if self.trial is None:
            with torch.no_grad():
                cross_entropy = self.targets.loss(self.rows.state_sum / self.rows.counts)
                self.trial = _Trial(self.rows.gains(log_p, self.targets.loss), cross_entropy)
        expected_gain = torch.linalg.vecdot(log_p.exp(), self.trial.gains)
        return _AttributeLoss(-expected_gain, self.trial.cross_entropy)

    def _logit_gradient(self, states: Tensor, log_p: Tensor, plain: Tensor) -> _LogitGradient:
        need = torch.zeros_like(log_p[:, 0]) + self.damping.need
        with torch.enable_grad():
            leaf = log_p.detach().requires_grad_()
            losses = []
            if self.damping.members:
                losses.append(self.damping.loss(leaf))
            if self.targets.members:
                loss, cross_entropy = self._attribute_loss(states, leaf)
                losses.append(loss)
                # 2 · (1 − p(class)): the need is full until the heads are more likely satisfied than not.
                need_of_heads = -2 * (-cross_entropy).expm1()
                need = need.maximum(need_of_heads.clamp(max=1))
            (log_p_gradient,) = torch.autograd.grad(torch.cat(losses).sum(), leaf)
        # The KL term, in closed form: ∂KL(p ‖ p₀)/∂log p = p · (log p − log p₀ + 1)
        log_p_gradient.addcmul_(log_p.exp(), (log_p - plain).add_(1), value=self.settings.kl_scale)
        # The kernel that autograd would use. Where p is near 1, a more exact sum leaves the authors' traces.
        gradient = torch.ops.aten._log_softmax_backward_data(log_p_gradient, log_p, 1, log_p.dtype)
        return _LogitGradient(gradient, need)

    def _descend(self, output: Output, log_p: Tensor, plain: Tensor) -> None:
        """One gradient step on the steered cache, from the pass that gave `log_p`."""
        logit_gradient, need = self._logit_gradient(output.states, log_p, plain)
        window = self._window()
        gradient = self.steered.gradient(logit_gradient, output.graph, window.slots, window.factors)
        sizes = self.steps.sizes(gradient.norms(), log_p, need)
        self.steered.descend(gradient, sizes)

    def _rests(self) -> bool:
        """Whether damping has paused every row's word lists, so that the backward pass can be skipped."""
        if self.targets.members or isinstance(self.steps, FixedSteps):
            return False
        need = torch.as_tensor(self.damping.need)
        return is_on_host(need.device) and not need.any()  # Asking a GPU would make the host wait for it.

    def _iterations(self) -> int:
        """How many gradient steps come before this token."""
        if self.tokens_written >= self.settings.grad_length or self.steered.end == 0 or self._rests():
            return 0
        return self.settings.num_iterations

    def _fused(self, log_p: Tensor, plain: Tensor) -> Tensor:
        """The logits of the paper's geometric mean, p^gm · p₀^(1 − gm), where gm is `gm_scale`."""
        share = self.settings.gm_scale
        if isinstance(self.steps, FixedSteps):
            # Only p is to feel the temperature that the sampler divides by.
            return share * log_p + (1 - share) * self.temperature * plain

        # That mean is p₀ · exp(gm · (log p − log p₀)), so the budget can lower gm to what each row can pay for.
        self.steps.observe(log_p)
        max_share = share if self.targets.members else share * self.damping.need
        direction = log_p - plain + _NATS_TO_FINISH * self.damping.finishing(plain)
        fused = self.budget.spend(plain, direction, max_share)
        # Δ shrinks as the fusion had to, or it would pile up until the steered cache means nothing.
        afforded = fused.scale / share if share else fused.scale
        self.steered.approach(self.rows.cache, 1 - afforded)
        return fused.log_probs

    def hidden(self) -> Tensor:
        return self.states[:, 0]

    def logits(self) -> Tensor:
        iterations = self._iterations()
        plain = self.rows.advance()  # log p₀, as [rows, vocabulary]
        self.trial = None
        output = self.steered.read(with_graph=iterations > 0)
        log_p = output.logits.log_softmax(-1)
        for iterations_left in reversed(range(iterations)):
            self._descend(output, log_p, plain)
            output = self.steered.read(with_graph=iterations_left > 0)
            log_p = output.logits.log_softmax(-1)
        self.steered.commit()
        self.states = output.states
        return self._fused(log_p, plain)
