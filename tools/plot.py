"""A picture of a profile."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ..ops.cost_model import bus_factor
from ..ops.profile import Profile


def draw(profile: Profile, path: Path) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    time_axes, rate_axes = figure.subplots(1, 2)
    for name, curve in profile.collectives.items():
        sizes, seconds = np.array(curve.bytes), np.array(curve.seconds)
        time_axes.loglog(sizes, 1e6 * seconds, ".-", label=name)
        rate_axes.semilogx(sizes, sizes * bus_factor(name, profile.ranks) / seconds / 1e9, ".-")
    time_axes.set(xlabel="bytes", ylabel="time, \u00b5s")
    rate_axes.set(xlabel="bytes", ylabel="bus bandwidth, GB/s")
    time_axes.legend()
    for axes in (time_axes, rate_axes):
        axes.grid(alpha=0.3)
    figure.suptitle(f"{profile.ranks} ranks on {profile.backend}")
    figure.savefig(path)
