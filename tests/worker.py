"""One rank of a test job: worker.py FOLDER MODULE.FUNCTION ARGUMENTS."""

import ast
import importlib
import os
import pickle
import signal
import sys
from pathlib import Path

if __name__ == "__main__":
    folder, function, arguments = sys.argv[1:]
    module, name = function.split(".")
    # A test run in the background inherits an ignored SIGINT, which a user's terminal does not.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    part = getattr(importlib.import_module(f"workers.{module}"), name)
    if "paddle" in sys.modules:  # a Communicator on one host does without
        sys.modules["paddle"].enable_static()
    result = part(**ast.literal_eval(arguments))
    Path(folder, f"result.{os.environ['PADDLE_TRAINER_ID']}").write_bytes(pickle.dumps(result))
