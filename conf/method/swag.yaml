defaults:
  - sgd
  - _self_

name: swag
start: 0.5             # Epochs before collection: a share of trainer.max_epochs, or a whole number.
collection_lr: null    # The learning rate during collection. null is 0.4 of the initial one.
every: epoch           # When to take a snapshot of the weights: each epoch, or after this many optimiser steps.
batch_size: 1          # Snapshots averaged into one observation.
rank: 20               # The latest deviations that are kept, which is the rank of the covariance.
parameters: null       # Modules or glob patterns to cover, such as [blocks.11,norm,head]. null is all.
half_precision: false  # Keep the deviations in bfloat16.

# These can change without training again.
offload: auto             # Keep the deviations off the GPU. auto does if they would leave no room for a step.
members: 30               # Draws from the posterior, whose probabilities are averaged.
scale: null               # Multiplies the covariance. null is 0.5, and 1 for swag_diag. auto picks it by validation NLL.
diagonal_scale: null      # Multiplies the diagonal term alone. null follows scale.
batchnorm_images: 1000    # Training images for each member's BatchNorm statistics. null is all.
batchnorm_augment: null   # Augment those images as training does. null does if it has AugMix, PRIME or a transform.
