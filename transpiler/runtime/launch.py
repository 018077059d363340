"""The job of a script that names none itself."""

import functools
import logging

from ...ops.cluster import ALONE, Cluster, under_launcher
from ..errors import checking_arguments


def say(text: str) -> None:
    logging.getLogger("paddle_collective").warning("paddle-collective: %s", text)


say_once = functools.cache(say)


def launched_cluster() -> Cluster:
    if under_launcher():
        with checking_arguments():
            return Cluster.describe()
    say_once(
        "no launcher started this process, so it trains as one rank. For more, start it with "
        "`paddle-collective run`."
    )
    return Cluster.describe(0, ALONE)
