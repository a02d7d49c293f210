defaults:
  - _self_
  - data: digits
  - model: cnn
  - optimizer: sgd
  - method: swagbm  # After the optimiser, so that method=adam can select its own.
  - corruption: quick
  - ood: none
  - logger: csv
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

task: study  # study, train, evaluate or report
seed: 0      # Initial weights, shuffling, augmentation and posterior draws. Splits have data.split_seed.
out: null    # The run folder; under -m, the parent of run folders. null names one in outputs/.
run: null    # An existing run folder, which supplies the data, model and method.
runs: null   # For task=report: a run folder, a folder of them, or a list.

trainer:  # Any other argument of Lightning's Trainer is added as +trainer.x=
  max_epochs: 20
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: 32-true

corruption:  # For all that corruption= selects.
  severities: null         # Such as [1,5]. null is each selection's own.
  limit: null              # Corrupt only this many of the test images.
  root: null               # Read CIFAR-10-C, CIFAR-100-C or ImageNet-C from here, and generate nothing.
  seed: 0
  constants: auto          # cifar or imagenet. auto is cifar up to a short side of 84 pixels.
  frost_photographs: null  # A folder of them. null draws a texture.

report:
  resamples: 1000    # Of the bootstrap. 0 leaves the intervals out.
  corruptions: null  # Those that get a reliability diagram of their own. null is the worst calibrated.

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${or:${out},outputs}
    subdir: .
  job:
    chdir: false
  help:
    app_name: calib_lightning
    template: |
      Train an image classifier with SGD, SWAG and SWAGBM, and measure how well each is calibrated,
      on clean and on corrupted images.

        calib [task=study|train|evaluate|report] [group=option] [key=value] [+experiment=NAME]

      == Groups ==
      $APP_CONFIG_GROUPS
      == Settings ==
      $CONFIG
      --hydra-help lists Hydra's own flags, such as -m for sweeps and --config-dir for your own configs.
