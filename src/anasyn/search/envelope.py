"""The gradient of a searched energy, which needs no gradient of the search."""

from typing import Any

import torch
from torch import Tensor

from anasyn.search.searcher import Found, Searcher
from anasyn.search.tiles import Pairs
from anasyn.tensors import repeatable

VALUES_AT_ONCE = 10_000_000


def with_gradient(searcher: Searcher, targets: Tensor, found: Found) -> Tensor:
    """The energies found, (targets, groups), differentiable in the targets.

    At a minimum over z, the gradient in x is that of the likelihood's error with z held still.
    """
    if not (targets.requires_grad and torch.is_grad_enabled()):
        return found.energies
    energies: Tensor = _Envelope.apply(targets, found.energies, found.states, searcher)  # type: ignore[no-untyped-call]
    return energies


class _Envelope(torch.autograd.Function):
    """Draws in the backward pass, and only the groups that the loss depends on."""

    @staticmethod
    def forward(targets: Tensor, energies: Tensor, states: Tensor, searcher: Searcher) -> Tensor:
        return energies.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        targets, _, states, ctx.searcher = inputs
        ctx.save_for_backward(targets, states)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        targets, states = ctx.saved_tensors
        gradient, likelihood = torch.zeros_like(targets), ctx.searcher.generator.likelihood
        with repeatable(targets.device):
            for some in filter(len, upstream.nonzero().split(VALUES_AT_ONCE // targets.shape[1])):
                pairs = Pairs(*some.unbind(1))
                _, drawings = ctx.searcher.score(targets.detach(), pairs, states[pairs])
                slopes = likelihood.target_gradient(drawings, targets[pairs.images])
                gradient = gradient.index_add(0, pairs.images, upstream[pairs][:, None] * slopes)
        return gradient, None, None, None
