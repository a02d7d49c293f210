name: adam            # Which optimiser: set it with optimizer=.
lr: auto              # The initial learning rate. auto is 0.001, or 0.0001 for pretrained weights.
head_lr_factor: auto  # Multiplies the rate of the last linear layer. auto is 10 where lr=auto fine-tunes, and otherwise 1.
weight_decay: 0.01
betas: [0.9, 0.999]   # The decay of the running mean and square of the gradient.
decoupled: true       # true is AdamW. false adds the decay to the gradient.
