"""Generated input for each parser: it is read rightly, or refused with the documented error."""

import copy
import itertools
import json
import math
import os
import shutil
import time
from fractions import Fraction
from unittest import mock

import fed
import numpy as np
import paddle
import profiles
import pytest
import safetensors.numpy
import xxhash
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jobs.checkpoints.checkpoints_ranks import DILOCO, load, save
from training import ALONE, Training

from paddle_collective.ops.cluster import Cluster
from paddle_collective.ops.cost_model import CostModel
from paddle_collective.ops.profile import Profile
from paddle_collective.tools import units
from paddle_collective.transpiler import CheckpointError, OneBit, PowerSGD, ShardedOptimizer
from paddle_collective.transpiler.runtime.checkpoint.generator import generator_state

pytestmark = [pytest.mark.xdist_group("fuzz"), pytest.mark.filterwarnings("ignore::UserWarning")]

# FUZZ_EXAMPLES=5000 searches further.
fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "50")))

NUMBERS = [0, 1, 2, 3, -1, 0.5, 1e-12, 1e6, 4096, 2**48, 2**64, 10**400, math.inf, math.nan]
OTHERS = [None, True, "", "x", "..", "../x", "\0", "\ud800", [], [[]], [[7]], {}, {"x": 1}]
TEXT = st.text(st.characters(exclude_characters="\0", codec="utf-8"), max_size=8)


def slots(holder):
    """Each container in a JSON document, with each of its keys."""
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from slots(holder[key])


def mutate(document, random):
    """Hypothesis favours a list's first entries, so all choices come from a plain generator."""
    places = list(slots(document))
    (holder, key), (other, other_key) = random.choices(places, k=2)
    value = random.choice([*random.choices(NUMBERS + OTHERS, k=3), other[other_key]])
    if random.random() < 0.7:
        holder[key] = copy.deepcopy(value)
    elif isinstance(holder, dict) and random.random() < 0.4:
        holder[misspelt(key, random)] = holder.pop(key)
    else:
        del holder[key]


def misspelt(key, random):
    words = key.split("/")
    choices = "", "x", "0", "1", "-1", "99", "9" * 5000, "shard", "accumulated", "weight_1", "a/b"
    words[random.randrange(len(words))] = random.choice(choices)
    return "/".join(words)


def garbled(data, random, within):
    at = random.randrange(within)
    piece = bytes([random.choice([random.randrange(256), *b'019"[,-'])])
    return random.choice([data[:at], *(data[:at] + piece + data[at + n :] for n in (0, 1, 1))])


RANDOM = st.randoms(use_true_random=True)

# What each address reads as, or None if it is to be refused.
ADDRESSES = {
    "127.0.0.1": "127.0.0.1",
    "LocalHost": "127.0.0.1",
    "[0:0::1]": "[::1]",
    "Node-1.example": "node-1.example",
    **dict.fromkeys(["", "::1", "[::]", "[node]", "127.1", "127.0.0.01", "a b", "."]),
    **dict.fromkeys(["a..b", ".a", "a" * 300, "[fe80::1%\n]"]),
}
PORTS = {"1": 1, "06170": 6170, "65535": 65535} | dict.fromkeys(["", "0", "65536", "-1", "\u0661"])


def mostly_good(readings):
    good = [typed for typed, reading in readings.items() if reading]
    return st.sampled_from(good * len(readings) + list(readings))


@settings(fuzz, max_examples=3 * fuzz.max_examples)
@given(
    st.lists(st.tuples(mostly_good(ADDRESSES), mostly_good(PORTS)), min_size=1, max_size=3),
    st.integers(0, 2),
    st.sets(st.sampled_from(["TRAINER_ID", "TRAINERS_NUM", "CURRENT_ENDPOINT"])),
    st.none() | TEXT | st.just("9" * 5000),
)
@example([("a..b", "1")], 0, set(), None)
def test_the_launchers_environment_gives_the_job_or_names_its_fault(pairs, rank, named, noise):
    typed = [f"{address}:{port}" for address, port in pairs]
    stated = {"TRAINER_ID": rank, "TRAINERS_NUM": len(typed)}
    stated["CURRENT_ENDPOINT"] = [*typed, "elsewhere:1", "elsewhere:1"][rank]
    env = {f"PADDLE_{name}": str(stated[name]) for name in sorted(named)}
    if is_noisy := bool(env and noise is not None):
        env[list(env)[rank % len(env)]] = f"{noise}x"
    endpoints = tuple(f"{ADDRESSES[address]}:{PORTS[port]}" for address, port in pairs)
    is_good = "None" not in str(endpoints) and len(set(endpoints)) == len(endpoints)
    says_rank = bool(named - {"TRAINERS_NUM"})
    is_good &= not is_noisy and (rank < len(typed) if says_rank else len(typed) == 1)
    with mock.patch.dict(os.environ, env, PADDLE_TRAINER_ENDPOINTS=" , ".join(typed)):
        if is_good:
            assert Cluster.describe() == Cluster(rank if says_rank else 0, endpoints)
        # A job of one rank does not ask which this is.
        elif len(typed) > 1 or "None" in endpoints[0] or not says_rank:
            with pytest.raises(ValueError, match=r"endpoint|rank|PADDLE_TRAINERS_NUM"):
                Cluster.describe()


@pytest.fixture(scope="module")
def profile_file(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "profile.json"


@settings(fuzz, max_examples=3 * fuzz.max_examples)
@given(RANDOM)
def test_a_profile_is_refused_or_predicts_finite_rising_times(profile_file, random):
    profiles.linear(ranks=4, hosts=random.choice([1, 2, 4])).save(profile_file)
    document = json.loads(profile_file.read_text())
    for _ in range(random.randrange(3)):
        mutate(document, random)
    data = json.dumps(document).encode()
    profile_file.write_bytes(garbled(data, random, len(data)) if random.random() < 0.3 else data)
    try:
        profile = Profile.load(profile_file)
    except ValueError as refused:
        assert str(refused).startswith(f"cannot use the profile {profile_file}: ")
        assert len(str(refused)) < 400
        return
    for name, members in itertools.product(profile.collectives, (None, 2, 4096)):
        times = [CostModel(profile).seconds(name, size, members) for size in (0, 1000, 2**50)]
        assert 0 < times[0] <= times[1] <= times[2] < math.inf
    profile.save(profile_file)
    assert Profile.load(profile_file) == profile


# Each reader, its range, and what some of its units are worth.
QUANTITIES = [
    (lambda *given: units.size(*given, 0, 2**40), 0, 2**40, {"": 1, "kB": 1000, "MiB": 2**20}),
    (units.seconds, 0, 60, {"s": 1, "MS": Fraction(1, 1000), "\u00b5s": Fraction(1, 10**6)}),
    (units.rate, 1, 1e15, {"Gb/s": 125e6, "GB/s": 1e9, "GB/S": 1e9, "kbps": 125, "MBps": 1e6}),
]
DIGITS = st.builds(
    "{}{}{}".format,
    st.integers(0, 5000),
    st.sampled_from(["", "", ".5", ".001"]),
    st.sampled_from(["", "", "e3", "E-3", "e+300"]),
)


@fuzz
@given(DIGITS, st.sampled_from(["", " ", "\t"]))
def test_a_quantity_is_its_number_times_its_unit(digits, gap):
    for read, low, high, worths in QUANTITIES:
        for unit, worth in worths.items():
            typed, value = f"{gap}{digits}{gap}{unit}{gap}", Fraction(digits) * Fraction(worth)
            if low <= value <= high:
                rounding = 0.5 if high == 2**40 else 0
                assert read("--x", typed) == pytest.approx(float(value), rel=1e-9, abs=rounding)
            else:
                with pytest.raises(ValueError, match="--x must be from"):
                    read("--x", typed)


@fuzz
@given(st.lists(st.tuples(st.sampled_from("19.e-+ kbs") | TEXT, st.sampled_from([1, 1, 5000]))))
@example([("1", 1000), (" x y", 1)])
@example([("1", 1), (" ", 50000), ("x y", 1)])
def test_any_text_is_soon_refused_or_read_as_a_quantity_in_range(runs):
    typed, began = "".join(text * count for text, count in runs), time.process_time()
    for read, low, high, _ in QUANTITIES:
        try:
            assert low <= read("--x", typed) <= high
        except ValueError as refused:
            assert str(refused).startswith("--x must be")
    assert time.process_time() - began < 2


SHAPES = (30, 20), (4,)
JOBS = {
    "onebit": {"compression": OneBit(1), "accumulate_steps": 2},
    "powersgd": {"compression": PowerSGD(1, 2)},
    "sharded": {"rewriter": ShardedOptimizer, "accumulate_steps": 2},
    "local": DILOCO,
}


class Resumable:
    """A job of one rank, an `early` checkpoint to spoil, and a `late` one to come back to."""

    def __init__(self, folder, options):
        def optimizer():
            rate = paddle.optimizer.lr.StepDecay(0.5, 2, 0.5)
            return paddle.optimizer.Momentum(paddle.optimizer.lr.LinearWarmup(rate, 2, 0.1, 0.5))

        self.folder = folder
        self.training = Training(fed.model(SHAPES), optimizer).transpile(ALONE, **options).start()
        self.states = {}
        for name in ("early", "late"):
            for run in range(7):
                self.step(run)
            paddle.seed(len(name))
            save(self.training, folder / name, {"name": name})
            self.states[name] = self.state()

    def step(self, run=0):
        self.training.run(fed.feed_for(fed.gradients(run, 0, SHAPES)))
        self.training.main.lr_scheduler.step()

    def state(self):
        state = {"scheduler": self.training.main.lr_scheduler.state_dict()}
        state["generator"] = generator_state().tobytes()
        for variable in self.training.plan.spec.state.variables:
            # A shard's variable has a mark behind its values.
            values = self.training.get(variable.name).reshape(-1)
            values = values[: variable.type.elements] if values.dtype == "int32" else values
            state[variable.name] = values.dtype, values.size, values.tobytes()
        return state

    def load_spoilt(self, spoil, random):
        """`spoil` changes the manifest's content or the files, and the checksums then follow."""
        folder = self.folder / "spoilt"
        shutil.copytree(self.folder / "early/checkpoint-000001", folder, dirs_exist_ok=True)
        manifest = json.loads((folder / "manifest.json").read_text())
        content = manifest["content"]
        if random.random() < 0.5:
            add_a_twin(folder, content)
        spoil(folder, content, random)
        manifest["xxh3"] = xxhash.xxh3_64_hexdigest(json.dumps(content).encode())
        (folder / "manifest.json").write_text(json.dumps(manifest))
        load(self.training, self.folder / "late")
        before = self.state()
        try:
            load(self.training, folder)
        except CheckpointError as refused:
            assert str(folder) in str(refused)
            assert self.state() == before
            return False
        weights = [name for name in before if name.startswith("weight")]
        after = self.state()
        assert [after[name] for name in weights] == [self.states["early"][name] for name in weights]
        for _ in range(2):
            self.step()
        return True


def add_a_twin(folder, content):
    """As if two equal replicas had saved, so that loading takes the ways for another number."""
    content["replicas"] = 2
    content["parts"]["replica-1"] = copy.deepcopy(content["parts"]["replica-0"])
    if content["codec"]:
        content["codec"]["workers"] = [[0], [1]]
        # Only one of them serves each value.
        for part in content["parts"]["replica-1"]:
            tensors = safetensors.numpy.load_file(folder / part["file"])
            tensors = {key: each for key, each in tensors.items() if "server_" not in key}
            part["file"] = part["file"].replace("replica-0", "replica-1")
            sizes = {key: each.size for key, each in tensors.items()}
            rewrite(folder, content, part["file"], safetensors.numpy.save(tensors), tensors=sizes)


def rewrite(folder, content, file, data, **more):
    (folder / file).write_bytes(data)
    for part in itertools.chain(*content["parts"].values()):
        if part["file"] == file:
            part.update(bytes=len(data), xxh3=xxhash.xxh3_64_hexdigest(data), **more)


def spoil_manifest(_, content, random):
    mutate(content, random)


def spoil_header(folder, content, random):
    file = random.choice(sorted(folder.glob("*.safetensors")))
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    if random.random() < 0.5:
        data = garbled(data, random, end)
    else:
        header = json.loads(data[8:end])
        random.choice(list(header.values()))["dtype"] = random.choice(["I32", "U32", "F8_E5M2"])
        text = json.dumps(header).encode()
        data = len(text).to_bytes(8, "little") + text + data[end:]
    rewrite(folder, content, file.name, data)


def spoil_tensor(folder, content, random):
    file = random.choice(sorted(folder.glob("*.safetensors")))
    tensors = safetensors.numpy.load_file(file)
    key = random.choice(sorted(tensors))
    values = tensors.pop(key)
    dtype = random.choice(["float16", "float64", "int8", "uint64", "bool"])
    flat = values.reshape(-1)
    changed = values.astype(dtype), flat[1:], np.tile(flat, 2), flat.reshape(-1, 1), flat[:0]
    tensors |= random.choice([{}, {misspelt(key, random): values}, *({key: v} for v in changed)])
    sizes = {name: each.size for name, each in tensors.items()}
    rewrite(folder, content, file.name, safetensors.numpy.save(tensors), tensors=sizes)


@pytest.fixture(scope="module", params=JOBS)
def job(request, tmp_path_factory):
    return Resumable(tmp_path_factory.mktemp("fuzz"), JOBS[request.param])


@settings(fuzz, max_examples=12)
@given(random=RANDOM)
def test_a_checkpoint_that_is_only_sealed_again_loads(job, random):
    assert job.load_spoilt(lambda *_: None, random)


@pytest.mark.filterwarnings("ignore:paddle-collective. the checkpoint's")
@fuzz
@given(random=RANDOM)
def test_a_checkpoint_with_right_checksums_loads_whole_or_changes_nothing(job, random):
    job.load_spoilt(random.choice([spoil_manifest, spoil_tensor] * 2 + [spoil_header]), random)
