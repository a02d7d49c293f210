defaults:
  - sgd
  - _self_

name: swag
start: 0.5              # Epochs before collection: a share of trainer.max_epochs, or a whole number.
collection_lr: null     # null is 0.4 × optimizer.lr.
every: epoch            # Or the number of optimiser steps between snapshots.
batch_size: 1           # Snapshots averaged into one observation.
rank: 20                # Deviations kept.
parameters: null        # Modules or glob patterns to cover, such as [blocks.11,norm,head]. null is all.
half_precision: false   # Keep the deviations in bfloat16.

# These can change without training again.
offload: false          # Keep the deviations off the GPU.
members: 30
scale: null             # Of the covariance. null is 0.5, and 1 for swag_diag. auto picks it by validation NLL.
diagonal_scale: null    # Of the diagonal term alone. null follows scale.
batchnorm_images: 1000  # Training images for each member's BatchNorm statistics. null is all.
