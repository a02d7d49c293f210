defaults:
  - _self_
  - data: digits
  - model: cnn
  - optimizer: sgd
  - method: swagbm  # After the optimiser, so that method=adam can select its own.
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

report:
  resamples: 1000  # Of the bootstrap. 0 leaves the intervals out.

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
      Train an image classifier with SGD, SWAG and SWAGBM, and measure how well each is calibrated.

        calib [task=study|train|evaluate|report] [group=option] [key=value] [+experiment=NAME]

      == Groups ==
      $APP_CONFIG_GROUPS
      == Settings ==
      $CONFIG
      --hydra-help lists Hydra's own flags, such as -m for sweeps and --config-dir for your own configs.
