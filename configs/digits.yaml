# scikit-learn's handwritten digits from 20 labels. Results: docs/results.md.
#   pivotalign prepare digits && pivotalign train --config digits
data: {root: data/digits, labels: 20}
views: {size: 16, crop: padded, flip: false}
model: {backbone: small_cnn}
method: {class_prior: uniform}
train: {steps: 1500, batch_size: 32, unlabelled_ratio: 4, log_every: 100}
