"""One rank of a test job: worker.py FOLDER MODULE.FUNCTION ARGUMENTS."""

import ast
import gc
import importlib
import os
import pickle
import signal
import sys
from pathlib import Path

TESTS = Path(__file__).parent.parent


def module_of(function):
    [path] = TESTS.rglob(f"{function.partition('.')[0]}_ranks.py")
    return path


if __name__ == "__main__":
    folder, function, arguments = sys.argv[1:]
    module = ".".join(module_of(function).relative_to(TESTS).with_suffix("").parts)
    sys.path.append(str(TESTS))
    # A test run in the background inherits an ignored SIGINT, which a user's terminal does not.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    part = getattr(importlib.import_module(module), function.partition(".")[2])
    if "paddle" in sys.modules:  # a Communicator on one host does without
        sys.modules["paddle"].enable_static()
    gc.freeze()  # searching what the imports have made would take a fifth of the suite's time
    result = part(**ast.literal_eval(arguments))
    Path(folder, f"result.{os.environ['PADDLE_TRAINER_ID']}").write_bytes(pickle.dumps(result))
