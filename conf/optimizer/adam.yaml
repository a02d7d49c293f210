name: adam
lr: 1.0e-3
weight_decay: 0.01
betas: [0.9, 0.999]
decoupled: true  # AdamW. false adds the decay to the gradient.
