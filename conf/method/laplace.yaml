defaults:
  - sgd
  - _self_

name: laplace

# These can change without training again.
layers: last           # What the posterior covers: the last linear layer, or all linear and convolutional ones.
prior_precision: auto  # The precision of the Gaussian prior. auto picks it by validation NLL.
members: 30            # Draws from the posterior, whose probabilities are averaged.
