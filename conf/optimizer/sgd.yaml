name: sgd             # Which optimiser: set it with optimizer=.
lr: auto              # The initial learning rate. auto is 0.05 from scratch, 0.001 for pretrained weights, and 0.005 for a head alone.
head_lr_factor: auto  # Multiplies the rate of the last linear layer. auto is 10 where lr=auto fine-tunes, and otherwise 1.
weight_decay: 5.0e-4  # The L2 penalty on every weight.
momentum: 0.9         # The share of the last step that is kept.
nesterov: false       # Use Nesterov's momentum.
