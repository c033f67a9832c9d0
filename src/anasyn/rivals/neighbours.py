"""Nearest neighbour, as a module that attacks can differentiate."""

import torch
from torch import Tensor, nn

from anasyn.data.images import to_unit
from anasyn.tensors import dot


class NearestNeighbour(nn.Module):
    """A class's logit is minus the squared distance to its nearest training image."""

    members: Tensor
    lengths: Tensor
    class_ids: Tensor

    def __init__(self, images: Tensor, class_ids: Tensor) -> None:
        super().__init__()
        self.classes, members = int(class_ids.max()) + 1, to_unit(images).flatten(1)
        self.register_buffer("members", members)
        self.register_buffer("lengths", dot(members, members))
        self.register_buffer("class_ids", class_ids)

    def forward(self, images: Tensor) -> Tensor:
        images = images.flatten(1)
        scores = torch.addmm(self.lengths, images, self.members.T, beta=-1, alpha=2)
        best = scores.new_full((len(images), self.classes), -torch.inf)
        best = best.scatter_reduce(1, self.class_ids.expand_as(scores), scores, "amax")
        return best - dot(images, images)[:, None]
