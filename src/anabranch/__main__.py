"""`python -m anabranch`."""

import sys

from anabranch._cli import main

if __name__ == "__main__":
    sys.exit(main())
