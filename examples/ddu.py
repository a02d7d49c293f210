"""The density score of DDU (Mukhoti et al. 2023): how unlikely an image's features are under its classes' Gaussians.

calib +scores.ddu._target_=examples.ddu.DDU abstention.score=ddu ood=fashion_mnist

The paper also trains with spectral normalisation, which keeps distant images distant in the features.
"""

import torch
from torch import Tensor


class DDU:
    """The negative log-density −log Σₖ πₖ N(f; μₖ, Σₖ) of features f, up to a constant.

    Each Σₖ is shrunk towards a multiple of the identity, since a class may have fewer images than there are features.
    """

    def __init__(self, shrinkage: float = 0.05) -> None:
        self.shrinkage = shrinkage

    def fit(self, features: Tensor, labels: Tensor) -> None:
        """Fit a Gaussian to each class. What it learns is kept in tensors, so a bundle can hold it."""
        features = features.double()
        by_class = [features[labels == label] for label in labels.unique()]
        sphere = features.var(0).mean() * torch.eye(features.shape[1]).double()
        covariances = torch.stack([torch.cov(rows.T, correction=0).lerp(sphere, self.shrinkage) for rows in by_class])
        factors = torch.linalg.cholesky(covariances)  # Σ = L Lᵀ
        log_shares = torch.tensor([len(rows) / len(features) for rows in by_class]).log()
        self.means = torch.stack([rows.mean(0) for rows in by_class]).float()  # [K, D]
        self.whitening = factors.inverse().float()  # [K, D, D]
        self.offsets = (log_shares - factors.diagonal(0, 1, 2).log().sum(1)).float()  # log π − ½ log |Σ|

    def __call__(self, logits: Tensor, features: Tensor) -> Tensor:
        whitened = (features - self.means[:, None]) @ self.whitening.mT  # [K, N, D]
        return -(self.offsets[:, None] - whitened.square().sum(2) / 2).logsumexp(0)
