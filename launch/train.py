"""For launchers: accelerate launch launch/train.py --config configs/imagenet_10pct.yaml [key=value ...]"""

import sys

from pivotalign_scale.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
