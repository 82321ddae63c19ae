"""python -m bpfast"""

from bpfast.cli import main

main()
