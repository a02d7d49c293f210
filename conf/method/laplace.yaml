defaults:
  - sgd
  - _self_

name: laplace

# These can change without training again.
layers: last           # The last linear layer. all is every linear and convolutional one.
prior_precision: auto  # auto picks it by validation NLL.
members: 30
