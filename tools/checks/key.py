"""Whether this machine has a key that a job would take. `peers` compares it with the others'."""

from ...ops import key
from .finding import Finding, failure


def check() -> Finding:
    try:
        found = key.find()
    except ValueError as error:
        return failure("key", error)
    if not found:
        return Finding("key", "none in the configuration folder; the first job makes one")
    return Finding("key", f"from {found.origin}")
