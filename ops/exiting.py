import multiprocessing.util

from ._core import leave_jobs


def leave_jobs_at_exit() -> None:
    """A child of `multiprocessing` may end in os._exit(), which peers would take for its death."""
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, leave_jobs, exitpriority=0)
