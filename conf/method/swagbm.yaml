defaults:
  - swag
  - _self_

name: swagbm
every: 1        # For SWAGBM. The swa, swag_diag and swag beside it take a snapshot each epoch.
batch_size: 10  # A list, such as [5,10,20], collects several at once.
