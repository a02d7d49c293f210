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

task: study    # What to do: study, train, evaluate, explain, distill, ensemble, report, dashboard, score, predict, monitor, export, calibrate or cache.
seed: 0        # Decides initial weights, shuffling, augmentation and posterior draws. Splits have data.split_seed.
name: null     # What the run's own predictor is called in tables, figures and bundles. It can change later.
out: null      # The run folder; under -m, the parent of run folders. null names one in outputs/.
run: null      # An existing run folder, which supplies the data, model and method.
runs: null     # For task=report and task=ensemble: a run folder, a folder of them, or a list.
bundles: true  # Save each predictor under bundles/, to load or to ship.
dry_run: auto  # true only tries every stage briefly, and says what each will take. auto does so first if a study needs over an hour.
test_sets: {}  # Further labelled test sets, each as +test_sets.NAME=PATH: class folders, a table or Parquet.

members: 5       # For task=ensemble: how many of the runs to take.
selection: best  # For task=ensemble: best takes them by validation NLL, and greedy whichever lowers the ensemble's most.

bundle: null       # For task=predict, monitor, export and calibrate: a folder under a run's bundles/, or an exported one.
input: null        # For task=predict, monitor and explain: an image, or a folder or table of them. For task=calibrate: labelled images. For export.quantize: either.
threshold: null    # For task=predict and export: abstain above this uncertainty. null is the bundle's own, which has a guarantee.
trust_code: false  # Allow a bundle, or a run folder that you did not make here, to import and call the code that it names.
clear: false       # For task=cache: remove all that can be made again.
unknown_rate: 0.05  # For task=predict, monitor and export: the share of images like the holdout's that may be marked unknown.
export:  # For task=export, with an out= that ends in .onnx or .pt2.
  outputs: basic  # basic is probabilities, uncertainty and abstain, and answer under a decision. all adds answer, unknown and set.
  quantize: null  # int8 makes an ONNX file about a quarter of the size, and tries it on input=. Only labelled images give it a promise.
monitor:  # For task=monitor.
  false_alarm_rate: 0.05  # The chance of finding drift in images like those that the guarantee was made on: in a batch, and in a stream.
  to_label: null          # How many random images to list for labelling. null is enough for the bundle's risk.

file: null    # For task=score: CSV, Excel, Parquet, JSON lines, .npz, .npy or .pt.
labels: null  # For task=score: a second file, if the true labels are not in the first.
score:  # How task=score reads its file.
  values: auto                # What the numbers are: auto, logits, probabilities or percent.
  columns: null               # One for each class, such as [cat,dog] or 'p_*'; or the positive class's alone. null finds them.
  label: null                 # The column of true labels. Or several 0/1 labels, such as [a,b,c] or 'label_*'.
  blank: null                 # What an empty cell means among several labels: 0, 1, or skip to leave it out.
  uncertain: null             # What -1 means among several labels: 0, 1 or skip.
  predicted: null             # The column of predicted labels.
  confidence: null            # The column of the predicted labels' confidence.
  id: null                    # The column of the ids that join two files.
  group: null                 # The column of groups. null takes one such as patient whose values repeat, and false none.
  by_row: false               # Match two files row by row, whatever ids they have.
  header: null                # Whether a first line of numbers is a header. null lets the files' lengths show it.
  sheet: null                 # Which sheet of a workbook that has several.
  encoding: null              # Of a text file, such as cp1251. null takes UTF-8 or UTF-16, and failing those a western one.
  member_axis: null           # Which of an array's three axes counts the members. null lets the labels show it.
  classes: null               # The names of classes 0, 1, 2 and so on, as a list or a file. A name in a header stays its column's.
  label_offset: null          # Is taken off every true label: 1 if they count from 1 and the predictions from 0.
  positive: null              # The class that a single column is about.
  calibration: 0              # The share of rows kept for fitting calibrators and thresholds, such as 0.3.
  calibrators: [temperature]  # Fitted on those rows: temperature, vector or dirichlet.

trainer:  # Any other argument of Lightning's Trainer is added as +trainer.x=
  max_epochs: 20     # Passes over the training images.
  accelerator: auto  # auto, cpu, gpu or mps.
  devices: 1         # How many to use on each node. data.batch_size is split over all of them.
  num_nodes: 1       # Machines that share one job.
  precision: auto    # auto is bf16-mixed where the hardware has bfloat16. 32-true is float32, for evaluation too.

speed:  # These can change without training again.
  eval_precision: null      # auto, bf16-mixed or 32-true. null follows trainer.precision. Attacks are always in float32.
  graphs: auto              # Replay training steps on a GPU as CUDA graphs. auto leaves out timm and your own models and methods.
  compile: false            # torch.compile the network for training.
  compile_evaluation: auto  # The same for our own architectures on clean and shifted images. auto does from 3 million passes on a CPU.
  fused_attention: true     # false trains with plain attention, which is faster for small images on a CPU with bfloat16.

training:  # Options that go with any method.
  pgd_budget: 0           # Above 0, train on images attacked by L∞ PGD within this budget, such as 8/255.
  pgd_steps: 7            # The steps of that attack.
  label_smoothing: 0      # The share of each label that is spread over all classes, such as 0.1.
  focal_gamma: 0          # Above 0, train with the focal loss of this exponent, such as 3.
  mixup_alpha: 0          # Above 0, blend pairs of images by a weight from Beta(α, α), such as 0.2.
  augmix: false           # Augment with AugMix.
  augmix_consistency: 12  # The weight of AugMix's Jensen–Shannon loss. 0 trains on one view instead of three.
  prime: 0                # The share of images that PRIME augments with random filters, warps and colour curves, such as 0.5.
  class_weights: null     # For class imbalance: balanced, or a weight for each class. They become decision.costs, and leave the probabilities true.
  patience: null          # Stop after this many epochs with no better validation NLL, and keep the best epoch.
  loss: null              # Your own loss, as +training.loss._target_=, from (logits, labels) to their mean.
  transform: null         # Your own augmentation of a batch of pixels, as +training.transform._target_=

corruption:  # For all that corruption= selects.
  severities: null         # From 1 to 5, such as [1,5]. null is each selection's own.
  limit: null              # Corrupt only this many of the test images. auto keeps them to a third of the data.
  root: null               # Read CIFAR-10-C, CIFAR-100-C or ImageNet-C from here, and generate nothing.
  seed: 0                  # Decides the noise of each corrupted image.
  constants: auto          # Whose strengths to use: cifar's or imagenet's. auto is cifar up to a short side of 84 pixels.
  frost_photographs: null  # A folder of photographs of frost. null draws a texture.

attack:  # For all that attack= selects.
  budgets: null         # In pixel units of [0, 1], such as [2/255,8/255]. null is each attack's own.
  limit: null           # Attack this many of the test images. null is each attack's own, and auto few enough to be quick.
  threats: [white_box]  # What the attacker knows: white_box, transfer, one_member or fresh_draws.
  transfer_from: null   # The run folder that transfer attacks are made on. null is this run's baseline.
  batch_size: 100       # Images attacked at once. Fewer go through the model at a time where memory is short.
  seed: 0               # Decides the random starts.

tta: null               # flip adds predictors that average each image with its mirror image.
adapt: false            # Add predictors that adapt to each set of test images, with no labels. Under task=predict, adapt to input=.
uncertainty_scores: []  # Scores to record beside the others: energy, max_logit, max_logit_pnorm, mahalanobis and novelty.

scores: {}   # Uncertainty scores of your own, each as +scores.NAME._target_=
metrics: {}  # Metrics of your own, each as +metrics.NAME._target_=
abstention:  # Fitted on data.holdout, and promised only for images like those.
  risk: 0.05                   # The error allowed among accepted answers.
  confidence: 0.95             # How sure to be that the risk holds.
  score: one_minus_confidence  # The uncertainty to abstain by. Also entropy, mutual_information, spread, vacuity, any of uncertainty_scores, or one of scores.
  set_coverage: 0.9            # The share of prediction sets that must hold the right class.
  set_confidence: 0.95         # How sure to be of that coverage. null promises it only on average over holdout splits.
  per_class: false             # Promise that coverage for the images of each class, and not only for all together.

decision:  # How probabilities become answers. By default the answer is the most probable class.
  positive: null     # The class to find, or a list of them. Of two classes, null is the rarer one.
  sensitivity: null  # Promise, with abstention.confidence, to flag this share of the positive images, such as 0.95.
  specificity: null  # Or promise to pass this share of the others.
  precision: null    # Or promise that this share of the flagged images is positive.
  costs: null        # The cost of missing each class, such as {crack:10}. Others cost 1. null takes training.class_weights, and false none.
  prevalence: null   # The positive class's share of the images in use, or {NAME:share}. It moves the probabilities and the precision.
explain:  # For task=explain.
  predictor: null  # Whose saliency maps to draw. null is the method's own.
  images: 6        # How many to map, of input= or else of the test images. The worst mistakes come first.
  layer: null      # The module whose output is mapped. null finds it in CNNs and ViTs.
  budget: 4/255    # The budget of the PGD attack that is shown beside the clean images.
  steps: 10        # The steps of that attack.

distill:  # For task=distill.
  predictor: null  # The teacher. null is the method's own.
  epochs: null     # The student's. null is three times the run's.
  mixup_alpha: 1   # Teacher and student see pairs of images, blended by a weight from Beta(α, α). 0 blends none.

report:  # For reports and comparisons.
  resamples: 1000      # Bootstrap resamples for the intervals. 0 leaves them out.
  corruptions: null    # Those that get a reliability diagram of their own. null is the worst calibrated.
  baseline: null       # The predictor that a comparison takes differences from. null is sgd or adam, trained alike.
  predictors: null     # The rows of a comparison, in order, by name or label. null is all.
  metrics: null        # Its columns, such as [nll,brier]. null is accuracy, nll, ece, any for screening and your own.
  better: {}           # Which way each of your own metrics is better, as in +report.better.f1=higher.
  correction: none     # holm corrects its stars, bold type and p-values for the number of comparisons.
  percent: false       # true shows accuracy, ECE and other shares in per cent, in its tables.
  tables: {}           # Tables of your own layout, as in '+report.tables.t={rows:corruption,columns:[predictor,metric]}'.
  figures: true        # false leaves the figures out, which is most of a report's time.
  images: true         # false leaves every image of the data out of the page and the figures. A run remembers it.
  formats: null        # Of the files under figures/: png, pdf or svg. null is png, with pdf for a comparison, and any that are there.
  style: []            # matplotlib styles, by name or file. They go on top of your matplotlibrc.

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${or:${out},outputs}
    subdir: .
  callbacks:
    sweep:
      _target_: calib_lightning.cli.sweep.Sweep
  job:
    chdir: false
  help:
    app_name: calib_lightning
    template: |
      Train an image classifier with SWAG, SWAGBM, ensembles, evidential learning or their rivals,
      and measure how well each is calibrated on clean, corrupted and attacked images.

        calib [task=study|train|evaluate|explain|distill|ensemble|report|dashboard|score|predict|monitor|export|calibrate|cache]
              [group=option] [key=value] [+experiment=NAME]

      Add options to see their settings, as in `calib method=laplace attack=cw --help`.

      == Groups ==
      $APP_CONFIG_GROUPS
      == Settings ==
      ${described:}

      --hydra-help lists Hydra's own flags, such as -m for sweeps and --config-dir for your own configs.
