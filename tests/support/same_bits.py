"""Shows that a change moves no bit of any result: same_bits.py FILE, before it and again after.

The first call records the parameters after 20 steps of every rewriter and codec, on every IR,
backend and layout of hosts. Paddle's kernels depend on the processor, so make both on one machine.
"""

import json
import sys
import tempfile
from pathlib import Path

from harness import EVERY_IR, run

JOBS = [
    *((paddle, "auto", (1, 1)) for paddle in EVERY_IR),
    *((paddle, "paddle", (1, 1)) for paddle in EVERY_IR),
    *(("pir", "auto", hosts) for hosts in [(1,), (1, 2), (1, 2, 1)]),
    *(("pir", "nccl", hosts) for hosts in [(1, 1), (1, 2, 1)]),
    ("2.6", "auto", (1, 2, 1)),
    ("2.6", "nccl", (1, 1)),
]


def record():
    found = {}
    for paddle, backend, hosts in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            env = {"TMPDIR": folder, "XDG_CONFIG_HOME": folder}
            ranks = run(folder, "bits.hashes", hosts, paddle=paddle, env=env, backend=backend)
        for case in ranks[0]:
            found[f"{paddle} {backend} {hosts} {case}"] = [rank[case] for rank in ranks]
    return found


if __name__ == "__main__":
    file, found = Path(sys.argv[1]), record()
    if not file.exists():
        file.write_text(json.dumps(found, indent=1))
    before = json.loads(file.read_text())
    changed = [case for case in before if found.get(case) != before[case]]
    print(*changed, f"{len(before) - len(changed)} of {len(before)} cases are the same", sep="\n")
    sys.exit(bool(changed))
