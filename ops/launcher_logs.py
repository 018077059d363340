"""fleetrun writes its whole environment to files in --log_dir, and cannot be told not to."""

import contextlib
import json
import os
import re
import sys
from pathlib import Path


def blank_out(variable: str) -> None:
    """Overwrite a secret's value in those files, and any that it had in an earlier job."""
    folder, value = os.environ.get("PADDLE_LOG_DIR"), os.environ.get(variable)
    if not folder or "POD_NAME" not in os.environ or value is None:
        return
    # Other variables may hold it too, but a short value would match by chance.
    forms = (value, repr(value)[1:-1], json.dumps(value)[1:-1]) if len(value) >= 16 else ()
    # Python's pprint breaks a long string over lines.
    quoted = (rf"""(?<={variable}['"]: {q})(?:\\.|[^{q}\\]|{q}\n +{q})+""" for q in "'\"")
    patterns = (*map(re.escape, forms), *quoted, f"(?<=^{variable}=).+")
    spelled = re.compile(os.fsencode("|".join(patterns)), re.MULTILINE)
    was_there = False
    for pattern in ("envlog.*", "backup_env.*.json", "*.??????.log"):  # a pod has six letters
        for path in Path(folder).glob(pattern):
            # In place and at the same length, because other ranks read them meanwhile.
            with contextlib.suppress(OSError), path.open("r+b", buffering=0) as file:
                for found in spelled.finditer(file.read()):
                    was_there |= bool(found[0].strip(b"*"))
                    os.pwrite(file.fileno(), b"*" * len(found[0]), found.start())
    if was_there:
        print(
            f"paddle-collective: fleetrun wrote {variable} to files in {folder}, where it has now "
            "been overwritten. If other users can read that folder, use a key file instead.",
            file=sys.stderr,
        )
