name: sgd
lr: 0.05
head_lr_factor: 1  # Multiplies the rate of the last linear layer. A new head on pretrained weights wants about 10.
weight_decay: 5.0e-4
momentum: 0.9
nesterov: false
