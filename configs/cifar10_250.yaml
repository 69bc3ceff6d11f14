# CIFAR-10 from 250 labels. For one GPU; never run to its end.
#   pivotalign prepare cifar10 && pivotalign train --config cifar10_250
base: cifar10_40
data: {labels: 250}
