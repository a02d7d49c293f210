defaults:
  - swag
  - _self_

name: swagbm
every: 1        # For SWAGBM. The swa, swag_diag and swag beside it take a snapshot each epoch.
batch_size: 10  # Lists here and above, such as [5,10,20], collect each combination at once.
