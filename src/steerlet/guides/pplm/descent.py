"""PPLM (Dathathri et al., ICLR 2020, arXiv 1912.02164): gradient steps on the LM's cache, before each token.

Rows never mix: every loss, norm and step size is a row's own, so a sample does not depend on its neighbours. Δ is added
to the steered cache in place, and each iteration's graph replaces the last, so memory does not grow with them.
"""

import torch
from torch import Tensor

from steerlet.guides.pplm.budget import Budget
from steerlet.guides.pplm.cache import Graph
from steerlet.guides.pplm.damping import Damping
from steerlet.guides.pplm.goals import Targets
from steerlet.guides.pplm.plain import PlainRows
from steerlet.guides.pplm.settings import Pplm
from steerlet.guides.pplm.steps import CalibratedSteps, FixedSteps
from steerlet.lm.linear import FrozenLinear
from steerlet.models.devices import is_on_host

# A few small steps seldom finish a word, so its next token is also raised outright, within the budget.
_NATS_TO_FINISH = 12.0


class PplmState:
    def __init__(
        self,
        rows: PlainRows,
        embeddings: FrozenLinear | None,
        damping: Damping,
        targets: Targets,
        budget: Budget,
        settings: Pplm,
        temperature: float,
    ) -> None:
        self.rows, self.embeddings, self.damping, self.targets = rows, embeddings, damping, targets
        self.budget, self.settings, self.temperature = budget, settings, temperature
        self.steered = rows.cache.clone()
        self.written = 0
        self.tried: tuple[Tensor, Tensor] | None = None
        self.steps: FixedSteps | CalibratedSteps
        if settings.stepsize is None:
            self.steps = CalibratedSteps(budget.nats, settings.num_iterations)
        else:
            self.steps = FixedSteps(settings.stepsize, settings.gamma, keeps_largest_norm=not targets.members)

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.rows.step(tokens, added)
        self.steered.feed(tokens, added)
        self.damping.step(tokens)
        self.written += 1

    def select(self, rows: Tensor) -> None:
        for part in (self.rows, self.steered, self.steps, self.budget, self.damping):
            part.select(rows)

    def _window(self) -> tuple[slice, Tensor | None]:
        """The slots that any row's window covers, and the factor of each one's gradient, as [rows, slots]."""
        size, end, lengths = self.settings.window_length, self.steered.end, self.steered.lengths[:, None]
        if not size:
            return slice(end), None
        if self.settings.window_side == "last":
            first, last, starts = max(end - size, 0), end, torch.full_like(lengths, end - size)
        else:
            first, last, starts = 0, min(self.steered.most_padding + size, end), end - lengths
        place = torch.arange(first, last, device=lengths.device) - starts
        factor = ((place >= 0) & (place < size)) * ((place + 1) / size if self.settings.decay else 1.0)
        return slice(first, last), torch.where(lengths > size, factor, 1.0)

    def _pooled(self, states: Tensor, log_p: Tensor) -> Tensor:
        """(Σ plain states before x + h + h⁺) / (L + 1 + horizon), where h⁺ follows the expected embedding pᵀE."""
        assert self.embeddings is not None
        horizon = self.settings.horizon_length
        expected = self.embeddings(log_p.exp().to(states.dtype))[:, None].expand(-1, horizon, -1)
        ahead = self.rows.cache.followed(expected)
        steered = states.float() - self.rows.last_state  # h takes the place of x's plain state.
        return self.rows.pooled(steered + ahead.float().sum(1, keepdim=True), horizon)[:, 0]

    def _attribute_loss(self, states: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
        """The loss to descend, and the heads' cross-entropy as things stand.

        The expected embedding is no token, and the LM's answer to it is a poor guide to what tokens would do. Trying
        the likeliest ones, once for all of a token's iterations, gives the expected loss itself, at the same cost.
        """
        if not self.settings.tries_tokens:
            loss = self.targets.loss(self._pooled(states, log_p))
            return loss, loss.detach()
        if self.tried is None:
            with torch.no_grad():
                so_far = self.targets.loss(self.rows.state_sum / self.rows.counts)
                self.tried = (self.rows.gains(log_p, self.targets.loss), so_far)
        return -torch.linalg.vecdot(log_p.exp(), self.tried[0]), self.tried[1]

    def _of_logits(self, states: Tensor, log_p: Tensor, plain: Tensor) -> tuple[Tensor, Tensor]:
        """∂loss/∂logits, and how much each row needs steering, from 0 to 1."""
        need = torch.zeros_like(log_p[:, 0]) + self.damping.need
        with torch.enable_grad():
            leaf = log_p.detach().requires_grad_()
            losses = [self.damping.loss(leaf)] if self.damping.members else []
            if self.targets.members:
                loss, shortfall = self._attribute_loss(states, leaf)
                losses.append(loss)
                need = need.maximum((-2 * (-shortfall).expm1()).clamp(max=1))
            (of_log_p,) = torch.autograd.grad(torch.cat(losses).sum(), leaf)
        # ∂KL/∂log p = p · (log p − log p₀ + 1)
        of_log_p.addcmul_(log_p.exp(), (log_p - plain).add_(1), value=self.settings.kl_scale)
        # The kernel that autograd would use. Where p is near 1, a more exact sum leaves the authors' traces.
        return torch.ops.aten._log_softmax_backward_data(of_log_p, log_p, 1, log_p.dtype), need

    def _descend(self, states: Tensor, graph: Graph, log_p: Tensor, plain: Tensor) -> None:
        of_logits, need = self._of_logits(states, log_p, plain)
        gradient = self.steered.gradient(of_logits, graph, *self._window())
        self.steered.descend(gradient, self.steps.sizes(gradient.norms(), log_p, need))

    def _rests(self) -> bool:
        """PPLM skips the backward pass while damping has paused every row's word lists."""
        if self.targets.members or isinstance(self.steps, FixedSteps):
            return False
        need = torch.as_tensor(self.damping.need)
        return is_on_host(need.device) and not need.any()

    def hidden(self) -> Tensor:
        return self.states[:, 0]

    def logits(self) -> Tensor:
        is_steered = self.written < self.settings.grad_length and self.steered.end > 0 and not self._rests()
        iterations = self.settings.num_iterations * is_steered
        plain, self.tried = self.rows.advance(), None
        states, logits, graph = self.steered.read(with_graph=iterations > 0)
        log_p = logits.log_softmax(-1)
        for left in reversed(range(iterations)):
            self._descend(states, graph, log_p, plain)
            states, logits, graph = self.steered.read(with_graph=left > 0)
            log_p = logits.log_softmax(-1)
        self.steered.commit()
        self.states = states
        share = self.settings.gm_scale
        if isinstance(self.steps, FixedSteps):
            # p^gm · p₀^(1 − gm), where only p is to feel the temperature that the sampler divides by.
            return share * log_p + (1 - share) * self.temperature * plain
        self.steps.observe(log_p)
        most = share if self.targets.members else share * self.damping.need
        fused, afforded = self.budget.spend(
            plain, log_p - plain + _NATS_TO_FINISH * self.damping.finishing(plain), most
        )
        # Δ shrinks as the fusion had to, or it would pile up until the steered cache means nothing.
        self.steered.approach(self.rows.cache, 1 - (afforded / share if share else afforded))
        return fused
