import os
import sys

if sys.path[0] == os.getcwd():  # as the mpsearch command has it, so that no file there stands in for a library
    del sys.path[0]

from mpsearch.cli.commands import main

main()
