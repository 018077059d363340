"""What each codec costs in accuracy or loss, with the uncompressed run's settings and steps."""

import json
import os
import re
import tempfile
from pathlib import Path
from statistics import mean
from unittest import mock

from pair import Pair, verdict

from paddle_collective.tools.timeline.traces import Channel, find_runs, read_trace
from paddle_collective.transpiler.codecs import OneBit
from paddle_collective.transpiler.codecs.packing import packed_bytes
from paddle_collective.transpiler.ir.graph import TensorType

SEEDS = (0, 1, 2)
CODECS = ("fp16", "bf16", "int8", "onebit", "topk", "powersgd")
# By how many percent the language model's loss may rise.
ALLOWED = dict.fromkeys(CODECS, 8) | dict.fromkeys(("fp16", "bf16", "int8", "OneBitAdam"), 3)


def _scores(pair: Pair, task: str, settings) -> dict[str, float]:
    means = {}
    for setting in ("none", *settings):
        scores = [pair.ask("learn", task, setting, seed, 0)[0][-1][1] for seed in SEEDS]
        means[setting] = mean(scores)
        each = " ".join(f"{score:7.3f}" for score in scores)
        print(f"  {task:14}{setting:12}{means[setting]:8.3f}   by seed: {each}", flush=True)
    return means


def _times_fewer_bytes(channel: Channel) -> float:
    """Than without a codec, in a run's steps after the warm-up. Exact transfers count in full."""
    shapes = re.findall(r"float32(\[.*\]) \(trained\)", "\n".join(channel.terms))
    types = [TensorType("float32", tuple(json.loads(shape))) for shape in shapes]
    share = packed_bytes(OneBit(), types) / sum(each.nbytes for each in types)
    signs = [each for each in channel.collectives if each.name == "compressed_all_reduce"]
    exact = [each for each in channel.collectives if each.name == "all_reduce"]
    # A stale tensor may go before the first signs, so the warm-up ends where their step begins.
    since = max(step.begin for step in channel.steps if step.begin <= signs[0].begin)
    whole = sum(each.nbytes for each in signs)
    return whole / (share * whole + sum(each.nbytes for each in exact if each.begin >= since))


def _traffic_of_one_bit_adam() -> float:
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, PADDLE_COLLECTIVE_TIMELINE=folder), Pair("ours") as pair:
            pair.ask("learn", "language", "OneBitAdam", SEEDS[0], 0)
        [files] = find_runs(Path(folder)).values()
        [channel] = read_trace(0, files[0], 10**6)[0].channels.values()
    return _times_fewer_bytes(channel)


def measure(_rounds: int) -> None:
    with Pair("ours") as pair:
        print("\nheld-out accuracy, percent")
        for task, settings in (("digits", CODECS), ("digits, Adam", ["OneBitAdam"])):
            accuracy = _scores(pair, task, settings)
            for name in settings:
                change = accuracy[name] - accuracy["none"]
                verdict(f"{name} within 1 point: {change:+.2f}", change >= -1)
        print("\nheld-out loss, bits a byte")
        loss = _scores(pair, "language", ALLOWED)
    for name, allowed in ALLOWED.items():
        rise = 100 * (loss[name] / loss["none"] - 1)
        verdict(f"{name} within {allowed}%: {rise:+.1f}%", rise <= allowed)
    fewer = _traffic_of_one_bit_adam()
    verdict(f"OneBitAdam sends 20 times fewer bytes after its warm-up: {fewer:.1f}", fewer >= 20)
