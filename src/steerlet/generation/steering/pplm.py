"""PPLM (Dathathri et al., ICLR 2020, arXiv 1912.02164): gradient steps on the LM's cache, before each token.

Rows never mix: every loss, norm and step size is a row's own, so a sample does not depend on its neighbours. Δ is added
to the steered cache in place, and each iteration's graph is freed before the next, so memory does not grow with them.
"""

import torch
from torch import Tensor

from steerlet.generation.steering.appetite import Appetite
from steerlet.generation.steering.budget import Budget, kl
from steerlet.generation.steering.goals import Bags, Targets
from steerlet.generation.steering.plain import PlainRows
from steerlet.generation.steering.settings import Pplm
from steerlet.generation.steering.steps import CalibratedSteps, FixedSteps, per_row
from steerlet.lm.linear import FrozenLinear
from steerlet.lm.row_cache import Tap, gradients


class PplmBranches:
    def __init__(
        self,
        rows: PlainRows,
        embeddings: FrozenLinear | None,
        bags: Bags,
        targets: Targets,
        settings: Pplm,
        strength: float,
        temperature: float,
    ) -> None:
        self.rows, self.embeddings, self.targets = rows, embeddings, targets
        self.bags: Bags | Appetite = bags
        self.settings, self.temperature = settings, temperature
        self.steered = rows.cache.clone()
        self.written = 0
        self.gains: Tensor | None = None
        self.budget: Budget | None = None
        self.steps: FixedSteps | CalibratedSteps
        if settings.stepsize is None:
            self.budget = Budget(strength, len(rows.embedded), rows.embedded.device)
            self.bags = Appetite(bags, strength, len(rows.embedded), rows.embedded.device)
            self.steps = CalibratedSteps(self.budget.nats, settings.num_iterations)
        else:
            self.steps = FixedSteps(settings.stepsize, settings.gamma, keeps_largest_norm=not targets.members)

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.rows.step(tokens, added)
        self.written += 1
        if isinstance(self.bags, Appetite):
            self.bags.step(tokens)

    def select(self, rows: Tensor) -> None:
        for part in (self.rows, self.steered, self.steps, self.budget, self.bags):
            if part is not None and not isinstance(part, Bags):
                part.select(rows)

    def _hunger(self) -> Tensor | float:
        """How much the word lists want steering now."""
        if not self.bags.members:
            return 0.0
        return self.bags.need if isinstance(self.bags, Appetite) else 1.0

    def _window(self) -> Tensor | None:
        """The factor of each position's gradient, as [rows, positions]."""
        size, lengths = self.settings.window_length, self.steered.lengths[:, None]
        if not size:
            return None
        start = lengths - size if self.settings.window_side == "last" else 0
        place = torch.arange(self.steered.longest, device=lengths.device) - start
        inside = (place >= 0) & (place < size)
        factor = inside * ((place + 1) / size if self.settings.decay else 1.0)
        return torch.where(lengths > size, factor, 1.0)

    def _pooled(self, states: Tensor, log_p: Tensor) -> Tensor:
        """(Σ plain states before x + h + h⁺) / (L + 1 + horizon), where h⁺ follows the expected embedding pᵀE."""
        assert self.embeddings is not None
        horizon = self.settings.horizon_length
        expected = self.embeddings(log_p.exp().to(states.dtype))[:, None].expand(-1, horizon, -1)
        ahead, _ = self.rows.cache.run(expected, in_sequence=True)
        steered = states.detach().float() - self.rows.last_state  # h takes the place of x's plain state.
        return self.rows.pooled(steered + ahead.float().sum(1, keepdim=True), horizon)[:, 0]

    def _attribute_loss(self, states: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
        """The loss to descend, and the heads' cross-entropy as things stand.

        The expected embedding is no token, and the LM's answer to it is a poor guide to what tokens would do. Trying
        the likeliest ones, once for all of a token's iterations, gives the expected loss itself, at the same cost.
        """
        if not self.settings.tries_tokens:
            loss = self.targets.loss(self._pooled(states, log_p))
            return loss, loss.detach()
        if self.gains is None:
            with torch.no_grad():
                self.gains = self.rows.gains(log_p, self.targets.loss)
        so_far = self.targets.loss(self.rows.state_sum / self.rows.cache.lengths[:, None])
        return -torch.linalg.vecdot(log_p.exp(), self.gains), so_far

    def _descend(self, embedded: Tensor, plain: Tensor, window: Tensor | None) -> None:
        taps: list[Tap] = []
        with torch.enable_grad():
            states, _ = self.steered.run(embedded, taps)
            log_p = self.rows.log_probs(states)
            loss = self.settings.kl_scale * kl(log_p, plain)
            need = torch.zeros_like(loss) + self._hunger()
            if self.targets.members:
                attribute, shortfall = self._attribute_loss(states, log_p)
                loss = loss + attribute
                need = need.maximum((-2 * (-shortfall).expm1()).clamp(max=1))
            if self.bags.members:
                loss = loss + self.bags.loss(log_p)
            found = gradients(loss.sum(), taps, window)
        sizes = self.steps.sizes(torch.stack([gradient.norm() for gradient in found]), log_p.detach(), need)
        for layer, gradient, size in zip(self.steered.filled(), found, sizes, strict=True):
            gradient.descend(layer, size)

    def logits(self) -> Tensor:
        embedded, plain = self.rows.embedded, self.rows.advance()
        if self.written < self.settings.grad_length and self.steered.longest:
            window, self.gains = self._window(), None
            for _ in range(self.settings.num_iterations):
                self._descend(embedded, plain, window)
        states, fresh = self.steered.run(embedded)
        self.steered.append(fresh)
        log_p, share = self.rows.log_probs(states), self.settings.gm_scale
        if self.budget is None:
            # p^gm · p₀^(1 − gm), where only p is to feel the temperature that the sampler divides by.
            return share * log_p + (1 - share) * self.temperature * plain
        self.steps.observe(log_p)
        most = share if self.targets.members else share * self._hunger()
        fused, afforded = self.budget.spend(plain, log_p - plain, most)
        # Δ shrinks as the fusion had to, or it would pile up until the steered cache means nothing.
        kept = per_row(afforded / share if share else afforded)
        for steered, original in zip(self.steered.filled(), self.rows.cache.filled(), strict=True):
            steered.lerp_(original, (1 - kept).to(steered.dtype))
        return fused
