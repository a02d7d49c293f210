# @package _global_
# The MNIST study of Pautsch et al., which names no optimiser, length or budget.
defaults:
  - override /data: mnist
  - override /model: mnist_cnn
  - override /optimizer: adam
  - override /method: ensemble
  - override /corruption: none
  - override /attack: [pgd, confidence]

trainer:
  max_epochs: 2
method:
  members: 10
  calibrators: []
attack:
  budgets: [0.1]
