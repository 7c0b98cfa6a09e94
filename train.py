"""`python train.py [CONFIG] [key=value ...]`, the same as `jax-mlm train`.

The command line ends in `jax_mlm/training/train.py`. To read the code, start there.
"""

import sys

from jax_mlm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
