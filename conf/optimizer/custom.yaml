name: custom
_target_: ???      # Any torch Optimizer, such as torch.optim.RMSprop. Any further +optimizer.x= goes to its constructor.
lr: null           # The initial learning rate. null is the optimiser's own default.
head_lr_factor: 1  # Multiplies the rate of the last linear layer. A new head on pretrained weights wants about 10.
