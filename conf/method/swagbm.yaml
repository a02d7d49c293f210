defaults:
  - swag
  - _self_

name: swagbm
every: 1        # Optimiser steps between snapshots. The swa, swag_diag and swag beside it take one each epoch.
batch_size: 10  # Snapshots averaged into one observation. Lists here and above collect each combination at once.
