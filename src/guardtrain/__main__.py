import os
import sys

# `python -m` puts the working folder first, where a user's tokenize.py would take the place of Python's.
if sys.path[0] == os.getcwd():
    del sys.path[0]

from guardtrain.cli.main import main

main()
