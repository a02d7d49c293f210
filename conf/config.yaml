defaults:
  - _self_
  - data: digits
  - model: cnn
  - optimizer: sgd
  - scheduler: swag
  - method: swagbm  # After the optimiser, so that method=adam can select its own.
  - corruption: quick
  - attack: quick
  - ood: none
  - logger: csv
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

task: study  # study, train, evaluate, explain, ensemble, report, dashboard, score, predict or export
seed: 0      # Initial weights, shuffling, augmentation and posterior draws. Splits have data.split_seed.
name: null   # What the run's own predictor is called in tables, figures and bundles. It can change later.
out: null    # The run folder; under -m, the parent of run folders. null names one in outputs/.
run: null    # An existing run folder, which supplies the data, model and method.
runs: null   # For task=report and task=ensemble: a run folder, a folder of them, or a list.
bundles: true  # Save each predictor under bundles/, to load or to ship.

members: 5       # For task=ensemble: how many of the runs to take.
selection: best  # By their own validation NLL. greedy adds whichever lowers the ensemble's most.

bundle: null       # For task=predict and task=export: a folder under a run's bundles/, or an exported one.
input: null        # For task=predict: an image, or a folder of them.
threshold: null    # Abstain above this uncertainty. null is the bundle's own, which has a guarantee.
trust_code: false  # Allow a bundle of model=custom to import and call the code that it names.

file: null    # For task=score: CSV, Parquet, .npz or .npy.
labels: null  # A second file, if the true labels are not in the first.
score:
  values: auto      # Or logits, probabilities or percent.
  columns: null     # One for each class, such as [cat,dog] or 'p_*'; or the positive class's alone. null finds them.
  label: null       # The column of true labels,
  predicted: null   # of predicted labels,
  confidence: null  # of their confidence,
  id: null          # and of the ids that join two files.
  classes: null     # Their names in the columns' order, as a list or a file, if the labels are names.
  positive: null    # The class that a single column is about.
  calibration: 0    # The share of rows kept for fitting calibrators and thresholds, such as 0.3.
  calibrators: [temperature]

trainer:  # Any other argument of Lightning's Trainer is added as +trainer.x=
  max_epochs: 20
  accelerator: auto
  devices: 1  # On each node. data.batch_size is split over all of them.
  num_nodes: 1
  precision: auto  # bf16-mixed where the hardware has bfloat16. 32-true is float32, for evaluation too.

speed:  # These can change without training again.
  eval_precision: null  # auto, bf16-mixed or 32-true. null follows trainer.precision. Attacks are always in float32.
  graphs: auto          # Replay training steps on a GPU as CUDA graphs. auto leaves out model=timm and model=custom.
  compile: false        # torch.compile the network for training.

training:
  pgd_budget: 0           # Above 0, train on images attacked by L∞ PGD within this budget, such as 8/255.
  pgd_steps: 7
  label_smoothing: 0      # Such as 0.1.
  focal_gamma: 0          # Such as 3.
  mixup_alpha: 0          # Such as 0.2.
  augmix: false
  augmix_consistency: 12  # The weight of AugMix's Jensen–Shannon loss. 0 trains on one view instead of three.
  loss: null              # Your own, as +training.loss._target_=: from (logits, labels) to the mean loss.
  transform: null         # Your own augmentation, as +training.transform._target_=: from a batch of pixels to another.

corruption:  # For all that corruption= selects.
  severities: null         # Such as [1,5]. null is each selection's own.
  limit: null              # Corrupt only this many of the test images.
  root: null               # Read CIFAR-10-C, CIFAR-100-C or ImageNet-C from here, and generate nothing.
  seed: 0
  constants: auto          # cifar or imagenet. auto is cifar up to a short side of 84 pixels.
  frost_photographs: null  # A folder of them. null draws a texture.

attack:  # For all that attack= selects.
  budgets: null         # In pixel units of [0, 1], such as [2/255,8/255]. null is each attack's own.
  limit: null           # Attack this many of the test images. null is each attack's own.
  threats: [white_box]  # Also transfer, one_member and fresh_draws.
  transfer_from: null   # The run folder that transfer attacks are made on. null is this run's baseline.
  batch_size: 100
  seed: 0

uncertainty_scores: []  # Scores of the logits to record beside the others: energy and max_logit.

abstention:  # Fitted on data.holdout, and promised only for images like those.
  risk: 0.05            # The error allowed among accepted answers,
  confidence: 0.95      # and how sure to be of it.
  score: one_minus_confidence  # Or entropy, mutual_information, spread or vacuity, where a predictor has it.
  set_coverage: 0.9     # The share of prediction sets that must hold the right class,
  set_confidence: 0.95  # and how sure to be of it. null promises it only on average over holdout splits.

explain:  # For task=explain.
  predictor: null  # null is the method's own.
  images: 6
  layer: null      # The module whose output is mapped. null finds it in CNNs and ViTs.
  budget: 4/255    # Of the PGD attack that is shown beside the clean images.
  steps: 10

report:
  resamples: 1000    # Of the bootstrap. 0 leaves the intervals out.
  corruptions: null  # Those that get a reliability diagram of their own. null is the worst calibrated.
  baseline: null     # The predictor that a comparison takes differences from. null is sgd or adam, trained alike.
  figures: true      # false leaves the figures out, which is most of a report's time.
  formats: [png, pdf]  # Of the files under figures/. Also svg.
  style: []          # matplotlib styles, by name or file. They go on top of your matplotlibrc.

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${or:${out},outputs}
    subdir: .
  callbacks:
    sweep:
      _target_: calib_lightning.launch.sweep.Sweep
  job:
    chdir: false
  help:
    app_name: calib_lightning
    template: |
      Train an image classifier with SWAG, SWAGBM, ensembles, evidential learning or their rivals,
      and measure how well each is calibrated on clean, corrupted and attacked images.

        calib [task=study|train|evaluate|explain|ensemble|report|dashboard|score|predict|export]
              [group=option] [key=value] [+experiment=NAME]

      == Groups ==
      $APP_CONFIG_GROUPS
      == Settings ==
      $CONFIG
      --hydra-help lists Hydra's own flags, such as -m for sweeps and --config-dir for your own configs.
