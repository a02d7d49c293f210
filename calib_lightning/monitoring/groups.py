"""Groups of similar classes, which share their statistics where a bundle has no room for each class's own."""

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from torch import Tensor

FEWEST_IN_A_GROUP = 5  # Images. The mean of fewer would come close to being one image's features.


def means_by(groups: Tensor, values: Tensor, count: int) -> Tensor:
    """The mean of the `values` [N, D] in each of `count` groups, or zero in an empty one."""
    sums = values.new_zeros(count, values.shape[1]).index_add_(0, groups, values)
    return sums / groups.bincount(minlength=count).clamp(min=1)[:, None]


def group_classes(features: Tensor, labels: Tensor, classes: int, most: int) -> Tensor:
    """Each class's group, [K], by Ward's clustering of their mean features. A tiny group joins the nearest."""
    sizes, means = labels.bincount(minlength=classes), means_by(labels, features, classes)
    present, groups = sizes.nonzero()[:, 0], torch.arange(classes)
    if len(present) > (most := max(1, min(most, len(labels) // FEWEST_IN_A_GROUP))):
        clusters = fcluster(linkage(means[present].numpy(), "ward"), most, "maxclust")
        groups[present] = present[np.unique(clusters, return_index=True)[1]][
            np.unique(clusters, return_inverse=True)[1]
        ]
    sizes, centres = groups[labels].bincount(minlength=classes), means_by(groups[labels], features, classes)
    if not len(large := (sizes >= FEWEST_IN_A_GROUP).nonzero()[:, 0]):
        return torch.zeros_like(groups)
    nearest = torch.cdist(centres[groups], centres[large]).argmin(1)
    return torch.where(sizes[groups] >= FEWEST_IN_A_GROUP, torch.searchsorted(large, groups), nearest)
