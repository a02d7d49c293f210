format: 2
seed: 0
name: null
data:
  name: folder
  root: images
  image_column: null
  label_column: null
  split_column: null
  group_column: null
  slice_columns: []
  sheet: null
  image_folder: null
  layout: auto
  train_folder: null
  test_folder: null
  image_size: 8
  limit_train: null
  limit_test: null
  validation: 0.1
  holdout: 0.05
  holdout_range: null
  test: 0.2
  split_seed: 0
  batch_size: 64
  eval_batch_size: null
  flip: true
  shift: 4
  min_crop_area: null
  resident_gb: 2.0
  workers: null
  classes: null
  calibration: null
  skip_damaged: false
  resize: crop
  pixel_range: auto
model:
  kind: cnn
  image_size: null
  widths:
  - 4
method:
  name: sgd
  predictors: null
  calibrators:
  - temperature
  tune_on: clean
optimizer:
  name: sgd
  lr: 0.05
  head_lr_factor: 1.0
  weight_decay: 0.0005
  momentum: 0.9
  nesterov: false
scheduler:
  warmup: 0.0
  name: swag
training:
  pgd_budget: 0.0
  pgd_steps: 7
  label_smoothing: 0.0
  focal_gamma: 0.0
  mixup_alpha: 0.0
  augmix: false
  augmix_consistency: 12.0
  prime: 0.0
  class_weights: null
  loss: null
  transform: null
trainer:
  max_epochs: 20
  accelerator: cpu
  devices: 1
  num_nodes: 1
  precision: 32-true
speed:
  eval_precision: null
  graphs: auto
  compile: false
  compile_evaluation: auto
  fused_attention: true
corruption:
  severities: null
  limit: null
  root: null
  seed: 0
  constants: auto
  frost_photographs: null
attack:
  budgets: null
  limit: null
  threats:
  - white_box
  transfer_from: null
  batch_size: 100
  seed: 0
ood: {}
test_sets: {}
tta: null
adapt: false
uncertainty_scores: []
abstention:
  risk: 0.05
  confidence: 0.95
  score: one_minus_confidence
  set_coverage: 0.9
  set_confidence: 0.95
  per_class: false
logger:
  name: csv
report:
  resamples: 20
  corruptions: null
  baseline: null
  figures: false
  images: true
  formats:
  - png
  - pdf
  style: []
training_images: ceec1ffb40d302e4
