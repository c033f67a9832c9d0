"""The one training loop."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from anasyn import team
from anasyn.errors import AnasynError
from anasyn.progress import notify, track
from anasyn.seeds import stream
from anasyn.training.run import Run

Objective = Callable[[float, torch.Generator], Iterator[Tensor]]
"""From the share of training done and a random stream, to a loss for each update of a round."""

ROUND = 50
"""Updates in a round. A round depends only on the weights, the optimiser and its own number, so a
run that resumes at the start of one repeats nothing and skips nothing."""
WARM_UP = 0.03
DECAY = 0.6
LARGEST_WEIGHT = 300.0
"""Far above a healthy run's. The final sigmoid keeps the loss finite when weights explode."""


def optimise(
    network: nn.Module, objective: Objective, run: Run, *, updates: int, learning_rate: float
) -> None:
    """Minimise `objective` with Adam. The rate rises, holds, then falls in a line to zero.

    Each process of a team draws its own share of a batch, and they average their gradients.
    """
    team.follow_leader(network.state_dict().values())
    optimiser = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True)
    checkpoint, progress = run.checkpoint, run.progress
    rounds = math.ceil(updates / ROUND)
    finished = checkpoint.restore(network, optimiser) if checkpoint else 0
    if finished and progress:
        notify(f"Continuing from update {min(finished * ROUND, updates):,} of {updates:,}.")
    for number in track(range(finished, rounds), "Training", show=progress):
        first = number * ROUND
        losses = objective(first / updates, stream(run.seed, "round" + "'" * team.rank(), number))
        for update, loss in enumerate(itertools.islice(losses, min(ROUND, updates - first)), first):
            done = (update + 0.5) / updates
            rate = learning_rate * min(done / WARM_UP, 1, (1 - done) / DECAY)
            optimiser.param_groups[0]["lr"] = rate
            optimiser.zero_grad()
            with _repeatable(run.device):
                loss.backward()
            team.average([w.grad for w in network.parameters() if w.grad is not None])
            optimiser.step()
        team.follow_leader(network.state_dict().values())  # batch norm's statistics drift apart
        _check_health(network, loss, update, learning_rate)
        if checkpoint:
            checkpoint.save_if_due(network, optimiser, number + 1, last=number + 1 == rounds)


@contextmanager
def _repeatable(device: torch.device) -> Iterator[None]:
    """A GPU's fastest backward kernels add in no fixed order, so no run could be repeated."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode if device.type == "cpu" else max(mode, 1))
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def round_to_half(network: nn.Module) -> None:
    """Round the trained weights, which halves the model's file. Calibration comes after this."""
    for weight in network.parameters():
        weight.data = weight.data.half().float()


def _check_health(network: nn.Module, loss: Tensor, update: int, learning_rate: float) -> None:
    if not loss.isfinite():
        cause = f"the loss is {loss.item()}"
    elif not all(weight.abs().max() < LARGEST_WEIGHT for weight in network.parameters()):
        cause = "the weights have exploded"
    else:
        return
    raise AnasynError(
        f"Training diverged by update {update + 1}: {cause}. "
        f"Try a learning rate below {learning_rate:g}."
    )
