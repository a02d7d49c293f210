name: wandb
project: calib_lightning  # The W&B project.
entity: null              # The team. null is your default.
group: null               # The run's group in W&B. null is the name of the sweep's folder.
tags: []                  # The run's tags in W&B.
bundles: false            # Upload the run's bundles as an artifact.
images: false             # Upload figures that show your own images, and their file names. Those of public sets go anyway.
