# Your own images on a frozen DINOv2: a classifier in minutes, without a GPU. Results: docs/results.md.
#   pivotalign prepare IMAGES data/mine && pivotalign train --config frozen data.root=data/mine
views: {size: 112, min_area: 0.5, interpolation: bicubic}
model:
  backbone: vit_small_patch14_dinov2.lvd142m
  pretrained: true
  freeze: true
  projector: linear
method: {late_alpha: 0.5}
optimizer: {weight_decay: 5e-3}
train: {batch_size: 32, unlabelled_ratio: 4, log_every: 100}
