name: wandb
project: calib_lightning
entity: null    # The team. null is your default.
group: null     # null is the name of the sweep's folder.
tags: []
bundles: false  # Upload the run's bundles as an artifact.
