"""The one training loop."""

import math
from collections.abc import Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor, nn

from anasyn import processes
from anasyn.errors import AnasynError
from anasyn.progress import notify, track
from anasyn.seeds import stream
from anasyn.specs import TrainingSpec
from anasyn.training.run import Run

ROUND = 50
"""Updates in a round. A round depends only on the weights, the optimiser and its own number, so a
run that resumes at the start of one repeats nothing and skips nothing."""
WARM_UP = 0.03
DECAY = 0.6
"""The shares of a run over which the rate rises, and falls."""
MAX_WEIGHT = 300.0
"""Far above a healthy run's. The final sigmoid keeps the loss finite when weights explode."""


class Objective(Protocol):
    searches_per_answer: int
    """Roughly, and 1 if an answer needs no search."""

    def __call__(self, progress: float, rng: torch.Generator) -> Iterator[Tensor]:
        """From the share of training done, a loss for each update of a round."""

    def answers(self, images: Tensor) -> Tensor:
        """The class ids that the model, as it stands, gives flat images."""


def optimise(
    network: nn.Module,
    objective: Objective,
    run: Run,
    spec: TrainingSpec,
    rates: Mapping[str, float] | None = None,
    warm_up: float = WARM_UP,
    whitened: Mapping[str, float] | None = None,
) -> None:
    """Minimise `objective` with Adam. The rate rises, holds, then falls in a line to zero.

    `rates` has a factor on it for the weights whose names contain some word. Those that `whitened`
    names in the same way, with their factors, take Muon's step in place of Adam's.
    Under torchrun, each process draws its own share of a batch, and they average their gradients.
    The weights end rounded to half precision, which halves the model's file.
    """
    updates, learning_rate = spec.updates, spec.learning_rate
    processes.copy_from_main(network.state_dict().values())
    groups: dict[float, list[Tensor]] = {}
    muon_weights: list[tuple[Tensor, float]] = []
    for name, weight in network.named_parameters():
        if muon_factor := _factor(name, whitened, 0.0):
            muon_weights.append((weight, muon_factor))
        groups.setdefault(0.0 if muon_factor else _factor(name, rates, 1.0), []).append(weight)
    optimiser = torch.optim.Adam(
        [{"params": some} for some in groups.values()], betas=(0.9, 0.99), fused=True
    )
    checkpoint, monitor, progress = run.checkpoint, run.monitor, run.progress
    history, status = (monitor.history, monitor.status) if monitor else ([], str)
    rounds = math.ceil(updates / ROUND)
    finished = checkpoint.restore(network, optimiser, history) if checkpoint else 0
    if finished and progress:
        notify(f"Continuing from update {min(finished * ROUND, updates):,} of {updates:,}.")
    for number in track(range(finished, rounds), "Training", show=progress, status=status):
        first, last = number * ROUND, min((number + 1) * ROUND, updates)
        rng = stream(run.seed, "round" + "'" * processes.rank(), number)
        losses: list[Tensor] = []
        for update, loss in zip(range(first, last), objective(first / updates, rng), strict=False):
            done = (update + 0.5) / updates
            rate = learning_rate * min(done / warm_up, 1, (1 - done) / DECAY)
            for factor, group in zip(groups, optimiser.param_groups, strict=True):
                group["lr"] = factor * rate
            optimiser.zero_grad()
            loss.backward()
            processes.average([w.grad for w in network.parameters() if w.grad is not None])
            optimiser.step()
            for matrix, factor in muon_weights:
                _muon_step(matrix, optimiser.state[matrix]["exp_avg"], factor * rate)
            losses.append(loss.detach())
            if monitor and update + 1 < last:
                monitor.updated(update + 1, updates, losses[-1])
        processes.copy_from_main(network.state_dict().values())  # batch norms drift apart
        _check_health(network, torch.stack(losses).mean(), update, learning_rate)
        if monitor:
            searches = objective.searches_per_answer
            monitor.finished_round(last, updates, losses, objective.answers, searches)
        if checkpoint:
            checkpoint.save_if_due(network, optimiser, number + 1, history, last=last == updates)
    if progress and history:
        notify(f"After {updates:,} updates: {status()}.")
    for weight in network.parameters():
        weight.data = weight.data.half().float()


def _factor(name: str, factors: Mapping[str, float] | None, default: float) -> float:
    return next((factor for word, factor in (factors or {}).items() if word in name), default)


@torch.no_grad()
def _muon_step(weight: Tensor, momentum: Tensor, rate: float) -> None:
    """Nesterov's step, with its singular values made equal (Jordan et al. 2024).

    Directions that few images ask for then move as fast as the common ones. torch's own Muon takes
    no kernels, and works in bfloat16, which is very slow on many CPUs.
    """
    assert weight.grad is not None
    columns = weight.shape[-3:].numel() if weight.ndim > 2 else weight.shape[-1]
    step = weight.grad.lerp(momentum, 0.9).reshape(-1, columns).nan_to_num(0, 0, 0)
    step = step / (step.norm() + 1e-30)
    squares, vectors = torch.linalg.eigh(step @ step.T)
    # Directions under a thousandth of the step's length are mostly rounding, and stay short.
    whitening = vectors * (squares.clamp(min=0) + 1e-6).rsqrt() @ vectors.T
    weight.sub_((whitening @ step).view_as(weight), alpha=rate)


def _check_health(network: nn.Module, loss: Tensor, update: int, learning_rate: float) -> None:
    if not loss.isfinite():
        cause = f"the loss is {loss.item()}"
    elif not all(weight.abs().max() < MAX_WEIGHT for weight in network.parameters()):
        cause = "the weights have exploded"
    else:
        return
    raise AnasynError(
        f"Training diverged by update {update + 1}: {cause}. "
        f"Try a learning rate below {learning_rate:g}."
    )
