name: sgd             # Which optimiser: set it with optimizer=.
lr: 0.05              # The initial learning rate.
head_lr_factor: 1     # Multiplies the rate of the last linear layer. A new head on pretrained weights wants about 10.
weight_decay: 5.0e-4  # The L2 penalty on every weight.
momentum: 0.9         # The share of the last step that is kept.
nesterov: false       # Use Nesterov's momentum.
