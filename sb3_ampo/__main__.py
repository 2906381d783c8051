import sys

from sb3_ampo.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
