"""How one decoder draws many classes: it has a unit for each, and its latent chooses among them."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anasyn.generators.layers import initial
from anasyn.grouping.groups import membership_table
from anasyn.specs import NetworkSpec

Blend = Callable[[Tensor], tuple[Tensor, Callable[[Tensor], Tensor]]]
"""From selectors (tiles, rows, selector) to feature maps, and the backward pass."""


class Keys(nn.Module):
    """A learned point on a sphere for each class. Classes that look alike come to lie close."""

    def __init__(self, spec: NetworkSpec, classes: int, rng: torch.Generator) -> None:
        super().__init__()
        self.length = spec.key_length
        self.directions = initial(classes, spec.selector_size, fan_in=spec.selector_size, rng=rng)

    def forward(self) -> Tensor:
        return self.length * F.normalize(self.directions)


class Members(nn.Module):
    """Each class has a *template*: a feature map for the trunk decoder.

    The last dimensions of a latent are its *selector*. A group adds to its features the templates
    of those of its own classes whose keys match the selector best. So its decoder is as wide as it
    has classes, and what one group learns of a class serves every group that holds it.
    """

    membership: Tensor
    keys: Keys

    def __init__(
        self, spec: NetworkSpec, members: Sequence[Sequence[int]], keys: Keys, cells: int
    ) -> None:
        super().__init__()
        vars(self)["keys"] = keys  # not as a submodule: the generator owns them
        classes = len(keys.directions)
        self.rate, self.blended = spec.template_rate, min(spec.blended_templates, classes)
        self.templates = nn.Parameter(torch.zeros(classes, cells * spec.features))
        self.register_buffer("membership", membership_table(members, classes), persistent=False)

    def select(self, groups: Tensor) -> Blend:
        barred = torch.where(self.membership[groups, None], 0, -torch.inf)  # (tiles, 1, classes)
        keys = self.keys()

        def blend(selectors: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            best, classes = (selectors @ keys.T).add_(barred).topk(self.blended)
            shares = best.softmax(-1)[..., None, :]  # (tiles, rows, 1, blended)
            templates = F.embedding(classes, self.templates)  # (tiles, rows, blended, features)

            def backward(gradient: Tensor) -> Tensor:
                slopes = self.rate * (gradient[..., None, :] @ templates.mT)
                slopes = shares * (slopes - (shares * slopes).sum(-1, keepdim=True))
                return torch.matmul(slopes, F.embedding(classes, keys))[..., 0, :]

            return (self.rate * shares @ templates)[..., 0, :], backward

        return blend
