import os
import sys

# `python -m` puts the current directory first, where a file such as libtpu.py would run when a library imports it.
if not sys.flags.safe_path and sys.path[0] == os.getcwd():
    del sys.path[0]

from transformer.cli.main import main

main()
