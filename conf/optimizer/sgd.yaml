name: sgd
lr: 0.05
weight_decay: 5.0e-4
momentum: 0.9
nesterov: false
