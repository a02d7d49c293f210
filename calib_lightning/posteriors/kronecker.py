"""The Gaussian of a Kronecker-factored Laplace approximation (Ritter et al. 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class KroneckerGaussian:
    """A Gaussian with an independent block for each parameter, of precision G ⊗ A + τ I, or G + τ I for a bias.

    G is the curvature at a layer's outputs, A the second moment of its inputs, and τ the prior's precision. Each factor
    is kept as its eigenvalues and eigenvectors, in which the precision is diagonal for every τ.
    """

    mean: dict[str, Tensor]
    eigenvalues: dict[str, list[Tensor]]
    eigenvectors: dict[str, list[Tensor]]

    def sample(self, prior_precision: float, seed: int) -> dict[str, Tensor]:
        """Draw weights, by parameter name.

            W = mean + U_G (Z ⊘ √(λ_G λ_Aᵀ + τ)) U_Aᵀ

        Here λ and U are a factor's eigenvalues and eigenvectors, and Z is standard normal. A bias has no factor A.
        """
        generator = torch.Generator().manual_seed(seed)
        weights = {}
        for name, mean in self.mean.items():
            values = self.eigenvalues[name]
            vectors = self.eigenvectors[name]
            curvature = torch.outer(*values) if len(values) == 2 else values[0]
            # Noise comes from the CPU, so that a seed names the same member on every device.
            noise = torch.randn(curvature.shape, generator=generator).to(curvature)
            step = vectors[0] @ (noise * (curvature + prior_precision).rsqrt())
            if len(vectors) == 2:
                step = step @ vectors[1].T
            weights[name] = mean + step.view(mean.shape).to(mean)
        return weights
