"""fleetrun writes its whole environment to files in --log_dir, and cannot be told not to."""

import contextlib
import glob
import json
import os
import re
import sys
from pathlib import Path


def blank_out(variable: str) -> None:
    """Overwrite a secret's value in those files."""
    folder, pod = os.environ.get("PADDLE_LOG_DIR"), os.environ.get("POD_NAME")
    if not folder or not pod:
        return
    value = os.environ[variable]
    forms = (value, repr(value)[1:-1], json.dumps(value)[1:-1])
    spelled = re.compile(b"|".join(re.escape(os.fsencode(form)) for form in forms))
    was_there = False
    for pattern in ("envlog.*", "backup_env.*.json", f"*.{glob.escape(pod)}.log"):
        for path in Path(folder).glob(pattern):
            # In place and at the same length, because other ranks read them meanwhile.
            with contextlib.suppress(OSError), path.open("r+b", buffering=0) as file:
                for found in spelled.finditer(file.read()):
                    was_there = True
                    os.pwrite(file.fileno(), b"*" * len(found[0]), found.start())
    if was_there:
        print(
            f"paddle-collective: fleetrun wrote {variable} to files in {folder}, where it has now "
            "been overwritten. If other users can read that folder, use a key file instead.",
            file=sys.stderr,
        )
