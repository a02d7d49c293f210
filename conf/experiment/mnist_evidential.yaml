# @package _global_
# The MNIST study of Pautsch et al., which names no optimiser, length or budget.
defaults:
  - override /data: mnist
  - override /model: mnist_cnn
  - override /optimizer: adam
  - override /method: evidential
  - override /corruption: none
  - override /attack: [pgd, confidence]

trainer:
  max_epochs: 2
method:
  evidence: softplus
  calibrators: []
attack:
  budgets: [0.1]
