format: 1
seed: 0
data:
  name: digits
  root: null
  image_column: null
  label_column: null
  image_size: null
  limit_train: 200
  limit_test: 30
  validation: 0.2
  holdout: 0.1
  test: 0.2
  split_seed: 0
  batch_size: 16
  eval_batch_size: null
  flip: false
  shift: 2
  min_crop_area: null
  resident_gb: 2.0
  workers: null
  classes: null
  calibration: null
  skip_damaged: false
model:
  kind: cnn
  image_size: null
  widths:
  - 4
method:
  name: evidential
  predictors: null
  calibrators: []
  tune_on: clean
  evidence: exp
  kl_weight: 0.0
  kl_epochs: 10
optimizer:
  name: sgd
  lr: 0.2
  head_lr_factor: 1.0
  weight_decay: 0.0005
  momentum: 0.9
  nesterov: false
training:
  pgd_budget: 0.0
  pgd_steps: 7
  label_smoothing: 0.0
  focal_gamma: 0.0
  mixup_alpha: 0.0
  augmix: false
  augmix_consistency: 12.0
trainer:
  max_epochs: 4
  accelerator: cpu
  devices: 1
  num_nodes: 1
  precision: 32-true
speed:
  eval_precision: null
  graphs: auto
  compile: false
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
abstention:
  risk: 0.05
  confidence: 0.95
  score: one_minus_confidence
  set_coverage: 0.9
  set_confidence: 0.95
logger:
  name: csv
report:
  resamples: 20
  corruptions: null
training_images: 82bb9e9f5353201b
