# STL-10 from 40 labels. For one GPU; never run to its end.
#   pivotalign prepare stl10 --keep-duplicates && pivotalign train --config stl10_40
base: stl10_1000
data: {labels: 40}
