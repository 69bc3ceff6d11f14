# ImageNet from 1% of its labels with ResNet-50, from CoMatch's values. For 1 to 64 GPUs; never run to its end.
#   pivotalign prepare IMAGENET data/imagenet --keep-duplicates
#   accelerate launch launch/train.py --config configs/imagenet_1pct.yaml data.labels=1percent.txt
# Only SimCLR's list (1percent.txt) compares with published results. Without it, the 1% is a seeded sample of our own.
data: {root: data/imagenet, labels: 1%}
views: {size: 224, operations_per_view: 0, cutout: 0, jitter: 0.4, grey_chance: 0.2, eval_crop: 0.875}
model: {backbone: resnet50, embedding: 128}
method:
  class_prior: uniform
  threshold: 0.6
  temperature: 0.1
  bank_size: 30000
  cluster_slices: 16
  sinkhorn_iterations: 10
  align_window: 128
  teacher: true
  lambda_u: 10
  lambda_c: 10
optimizer: {lr: 0.1, weight_decay: 1e-4, warmup: 0.0125}
train:
  # 400 passes over the pool. CoMatch's 640 unlabelled images a step, but 128 labelled ones, so that 64 ranks divide it.
  steps: 800000
  batch_size: 128
  unlabelled_ratio: 5
  micro_batch: 32
  sync_batchnorm: true
  ema: 0.996
  log_every: 200
  eval_every: 20000
  checkpoint_every: 5000
