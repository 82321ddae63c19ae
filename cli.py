"""Run the command line from a checkout: python cli.py train --lambda 1 --iters 50"""

from bpfast.cli import main

if __name__ == "__main__":
    main()
