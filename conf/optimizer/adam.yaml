name: adam           # Which optimiser: set it with optimizer=.
lr: 1.0e-3           # The initial learning rate.
head_lr_factor: 1    # Multiplies the rate of the last linear layer. A new head on pretrained weights wants about 10.
weight_decay: 0.01
betas: [0.9, 0.999]  # The decay of the running mean and square of the gradient.
decoupled: true      # true is AdamW. false adds the decay to the gradient.
