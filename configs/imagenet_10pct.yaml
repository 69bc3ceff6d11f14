# ImageNet from 10% of its labels with ResNet-50, from CoMatch's values. For 1 to 64 GPUs; never run to its end.
#   pivotalign prepare IMAGENET data/imagenet --keep-duplicates
#   accelerate launch launch/train.py --config configs/imagenet_10pct.yaml data.labels=10percent.txt
# Only SimCLR's list (10percent.txt) compares with published results. Without it, the 10% is a seeded sample of our own.
base: imagenet_1pct
data: {labels: 10%}
method: {threshold: 0.5, lambda_c: 2}
