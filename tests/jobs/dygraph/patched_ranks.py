"""Unchanged dygraph scripts under patch_fleet(), beside one process on the whole batch."""

import contextlib
import functools
import itertools

import paddle
import paddle.distributed as dist
from dygraph import CLASSES, FEATURES, batch, begin, built, mlp, place, share, twins, weights
from paddle import nn, optimizer
from paddle.distributed import fleet, init_parallel_env
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients
from paddle.nn import functional
from training import Scenarios, bits, error, outcome

from paddle_collective.transpiler import TranspileError, patch_fleet

scenarios = Scenarios()
ROWS = 12
IS_OLD = paddle.__version__.startswith("2.")
SMALL_BUCKETS = {"comm_buffer_size": 1e-4}


def all_of():
    begin()
    patch_fleet()
    model = mlp()
    alone = outcome(lambda: train(model, 1))
    init_parallel_env()
    return scenarios() | {"alone": alone}


def own_loss(model, step):
    x, y = share(batch(step, ROWS))
    return functional.cross_entropy(model(x), y)


def whole_loss(model, step):
    x, y = batch(step, ROWS)
    return functional.cross_entropy(model(x), y)


def train(model, steps=4, backward=lambda model, step: own_loss(model, step).backward()):
    updater = optimizer.Momentum(0.1, parameters=model.parameters())
    for step in range(steps):
        backward(model, step)
        updater.step()
        updater.clear_grad(set_to_zero=step % 2 == 0)
    return weights(model)


def alone(model):
    for each in model.parameters():
        each.no_sync = True
    return model


def beside_one_process(make=mlp, wrap=paddle.DataParallel, backward=None, loss=whole_loss):
    own, oracle = twins(make)
    found = train(wrap(own), **{"backward": backward} if backward else {})
    expected = train(alone(oracle), backward=lambda model, step: loss(model, step).backward())
    return error(found, expected), bits(found)


def in_small_buckets(model):
    return paddle.DataParallel(model, **SMALL_BUCKETS)


class Branching(nn.Layer):
    def __init__(self):
        super().__init__()
        self.never, self.branches = nn.Linear(2, 2), nn.LayerList([mlp(), mlp(), mlp()])

    def forward(self, x, which):
        return self.branches[which % 3](x)


class Recomputing(nn.Layer):
    """One layer is used inside and outside what is computed anew."""

    def __init__(self):
        super().__init__()
        self.first, self.twice = nn.Linear(FEATURES, 6), nn.Linear(6, 6)
        self.last = nn.Linear(6, CLASSES)

    def forward(self, x):
        return self.last(self.twice(recompute(self.twice, self.first(x), preserve_rng_state=False)))


class Looking(nn.Layer):
    def __init__(self, sparse, is_tied=False):
        super().__init__()
        self.table, self.inner = nn.Embedding(5000, FEATURES, sparse=sparse), mlp()
        self.is_tied = is_tied

    def forward(self, x):
        x = x + self.table((x[:, 0].abs() * 997).astype("int64") % 5000)
        return self.inner(x @ self.table.weight[:FEATURES] if self.is_tied else x)


@scenarios.add
def models():
    def accumulating(model, step):
        for part, within in enumerate((model.no_sync, contextlib.nullcontext)):
            x, y = (each[part::2] for each in share(batch(step, ROWS)))
            with within():
                (functional.cross_entropy(model(x), y) / 2).backward()

    def two_passes(model, step):
        for loss in [own_loss(model, step) / 2 for _ in range(2)]:
            loss.backward()

    def by_function(model, step):
        with model.no_sync():
            own_loss(model, step).backward()
        fused_allreduce_gradients(list(model.parameters()), None)

    def by_function_alone(model, step):
        own_loss(model, step).backward()
        fused_allreduce_gradients(model.parameters(), None)

    def by_hand(model, step):
        own_loss(model, step).backward()
        for each in model.parameters():
            dist.all_reduce(each.grad)
            each.grad.detach().scale_(1 / place()[1])

    def broadcast(model):
        for each in model.parameters():
            dist.broadcast(each, 0)
        return model

    def branch(model, step, rank=None):
        rank, size = place()[0] if rank is None else rank, place()[1]
        x, y = (each[rank::size] for each in batch(step, ROWS))
        return functional.cross_entropy(model(x, step + rank), y)

    def all_branches(model, step):
        return sum(branch(model, step, rank) for rank in range(place()[1])) / place()[1]

    def twice(loss):
        return lambda model, step: [loss(model, step + 4 * part).backward() for part in range(2)]

    def thawing(loss):
        def changed(model, step):
            model.parameters()[0].stop_gradient = step in (0, 2)
            return loss(model, step)

        return changed

    def frozen_at_first():
        (model := mlp())[0].weight.stop_gradient = True
        return model

    def in_two_wrappers(model):
        return nn.Sequential(
            *(in_small_buckets(each) if each.parameters() else each for each in model)
        )

    class Tasks(nn.Layer):
        """Two wrappers share the trunk, and take turns."""

        def __init__(self, wrap=lambda layer: layer, layers=None):
            super().__init__()
            self.layers = layers or nn.LayerList([mlp(), nn.Linear(4, 4), nn.Linear(4, 4)])
            tasks = [wrap(nn.Sequential(self.layers[0], head)) for head in self.layers[1:]]
            self.turns = itertools.cycle(tasks)

        def forward(self, x):
            return next(self.turns)(x)

    def on_dense_table(model, step):
        model.table._sparse = False
        return whole_loss(model, step)

    def backward_of(loss):
        return lambda model, step: loss(model, step).backward()

    cases = {
        "plain": {},
        "small buckets": {"wrap": in_small_buckets},
        "no_sync": {"wrap": in_small_buckets, "backward": accumulating},
        "two passes": {"wrap": in_small_buckets, "backward": two_passes},
        "fused": {"backward": by_function},
        "fused, with no wrapper": {"wrap": broadcast, "backward": by_function_alone},
        "by hand": {"wrap": broadcast, "backward": by_hand},
        "two wrappers": {"wrap": in_two_wrappers},
        "shared trunk": {"make": Tasks, "wrap": lambda own: Tasks(paddle.DataParallel, own.layers)},
        "unused": {
            "make": Branching,
            "wrap": in_small_buckets,
            "backward": backward_of(branch),
            "loss": all_branches,
        },
        "unused, accumulated": {
            "make": Branching,
            "backward": twice(branch),
            "loss": lambda model, step: all_branches(model, step) + all_branches(model, step + 4),
        },
        "thawing": {
            "make": frozen_at_first,
            "backward": backward_of(thawing(own_loss)),
            "loss": thawing(whole_loss),
        },
        "recompute": {"make": Recomputing, "wrap": in_small_buckets},
        "rows": {"make": functools.partial(Looking, False), "wrap": in_small_buckets},
        # Paddle's own Momentum misreads a sparse gradient, so the oracle has a dense one.
        "sparse": {"make": functools.partial(Looking, True), "loss": on_dense_table},
        "tied": {"make": functools.partial(Looking, False, True)},
    }
    return {name: beside_one_process(**each) for name, each in cases.items()}


@scenarios.add
def sparse_adam():
    own, oracle = twins(functools.partial(Looking, True))

    def with_last_row(model, step):
        return whole_loss(model, step) + 0 * model.table(paddle.to_tensor([4999, 4999])).sum()

    for model, loss in (paddle.DataParallel(own), own_loss), (alone(oracle), with_last_row):
        updater = optimizer.Adam(0.01, parameters=model.parameters())
        for step in range(20):
            loss(model, step).backward()
            updater.step()
            updater.clear_grad()
    return error(weights(own), weights(oracle)), bits(weights(own))


@scenarios.add
def with_to_static():
    class Around(nn.Sequential):
        def forward(self, x):
            return self[0](x) + 0

    def inside(**options):
        return lambda model: in_small_buckets(paddle.jit.to_static(model, **options))

    def outside(**options):
        return lambda model: paddle.jit.to_static(Around(in_small_buckets(model)), **options)

    wraps = {"inside": inside(full_graph=True), "outside": outside(full_graph=True)}
    if not IS_OLD:
        wraps |= {"symbolic, inside": inside(), "symbolic, outside": outside()}
    return {name: beside_one_process(wrap=each) for name, each in wraps.items()}


@scenarios.add
def through_fleet():
    strategy = fleet.DistributedStrategy()
    strategy.find_unused_parameters = True
    fleet.init(is_collective=True, strategy=strategy)
    own, oracle = twins()
    model = fleet.distributed_model(own)
    clip = nn.ClipGradByGlobalNorm(0.1)
    updaters = [optimizer.SGD(0.5, m.parameters(), grad_clip=clip) for m in (own, alone(oracle))]
    updaters[0] = fleet.distributed_optimizer(updaters[0])
    for step in range(3):
        own_loss(model, step).backward()
        whole_loss(oracle, step).backward()
        for each in updaters:
            each.step()
            each.clear_grad()
    refused = {}
    for field in ("gradient_merge", "localsgd", "lamb", "amp", "fp16_allreduce", "sharding"):
        setattr(strategy := fleet.DistributedStrategy(), field, True)
        give = functools.partial(fleet.distributed_optimizer, updaters[1], strategy)
        refused[field] = outcome(give, TranspileError)
    fleet.barrier_worker()
    return error(weights(own), weights(oracle)), refused, fleet.util.all_reduce(1).tolist()


@scenarios.add
def high_level_model():
    x, y = (each.numpy() for each in batch(0, 24))
    own, oracle = twins()
    model = paddle.Model(own)
    model.prepare(
        optimizer.SGD(0.1, own.parameters()), nn.CrossEntropyLoss(), paddle.metric.Accuracy()
    )
    data = paddle.io.TensorDataset([paddle.to_tensor(x), paddle.to_tensor(y[:, None])])
    model.fit(data, batch_size=ROWS // place()[1], shuffle=False, verbose=0)
    updater = optimizer.SGD(0.1, alone(oracle).parameters())
    for rows in (slice(ROWS), slice(ROWS, None)):
        functional.cross_entropy(
            oracle(paddle.to_tensor(x[rows])), paddle.to_tensor(y[rows])
        ).backward()
        updater.step()
        updater.clear_grad()
    model.save("saved")
    model.load("saved")
    accuracy = (oracle(paddle.to_tensor(x)).numpy().argmax(1) == y).mean()
    return error(weights(own), weights(oracle)), model.evaluate(data, 5, verbose=0)["acc"], accuracy


@scenarios.add
def collectives():
    rank, size = place()

    def own(count=2):
        return paddle.arange(count, dtype="float32") + 10 * rank

    def written(call, tensor):
        if task := call(tensor):
            task.wait()
        return tensor.tolist()

    def listed(call):
        call(result := [])
        return [each.tolist() if hasattr(each, "tolist") else each for each in result]

    parts = [own() + 100 * each for each in range(size)]
    found = {
        name: written(
            functools.partial(dist.all_reduce, op=getattr(dist.ReduceOp, name)), own() + 1
        )
        for name in ("SUM", "MAX", "MIN", "PROD", "AVG")[: 4 if IS_OLD else 5]
    }
    gaps = own(4)
    dist.all_reduce(gaps[::2])
    dist.wait(gaps)
    dist.barrier()
    found |= {
        "gaps": gaps.tolist(),
        "async": written(lambda t: dist.all_reduce(t, sync_op=False), own()),
        "reduce": written(lambda t: dist.reduce(t, 1), own()),
        "broadcast": written(lambda t: dist.broadcast(t, 1), own()),
        "scatter": written(lambda t: dist.scatter(t, parts if rank == 1 else None, 1), own()),
        "reduce_scatter": written(lambda t: dist.reduce_scatter(t, parts), own()),
        "all_gather": listed(lambda out: dist.all_gather(out, own()[0])),
        "into a tensor": written(lambda t: dist.stream.all_gather(t, own()), own(2 * size)),
        "gather": listed(lambda out: dist.gather(own(), out if rank == 1 else None, 1)),
        "alltoall": listed(lambda out: dist.alltoall(out_tensor_list=out, in_tensor_list=parts)),
        "single": written(lambda t: dist.stream.alltoall_single(t, own(size)), own(size)),
        "objects": listed(lambda out: dist.all_gather_object(out, {"rank": "x" * rank})),
        "scattered": listed(
            lambda out: dist.scatter_object_list(out, ["a", "bb", "ccc"][:size], 0)
        ),
    }
    dist.broadcast_object_list(objects := [rank, None], 1)
    ring = [dist.P2POp(dist.isend, own(), (rank + 1) % size)]
    ring.append(dist.P2POp(dist.irecv, came := own(), (rank - 1) % size))
    for each in ring:
        each.task = each.op(each.tensor, each.peer)
    for each in ring:
        each.task.wait()
    ends = dist.new_group([0, size - 1])
    found["group"] = written(lambda t: dist.broadcast(t, size - 1, ends), own())
    found["device"] = dist.ParallelEnv().device_id
    return found | {"broadcast objects": objects, "ring": came.tolist()}


@scenarios.add
def mistakes():
    rank, found = place()[0], {}
    model = paddle.DataParallel(built(mlp))
    train(model, 2)
    if rank == 1:
        model.set_state_dict(built(mlp, 3).state_dict())
    before = bits(weights(model))
    found["drift"] = outcome(lambda: train(model, 1)), bits(weights(model)) == before
    for each in model.parameters():
        dist.broadcast(each, 1)
    model.clear_gradients()
    found["mended"] = bits(train(model, 2))
    found["bypassed"] = outcome(lambda: train(model._layers, 1))
    with model.no_sync():
        found["no_sync"] = outcome(lambda: train(model, 1))
    found["outside"] = outcome(lambda: train(nn.Sequential(model, nn.Linear(CLASSES, CLASSES)), 1))
    return found


def fewer_batches():
    begin()
    patch_fleet()
    init_parallel_env()
    model = in_small_buckets(built(mlp))
    return outcome(lambda: (train(model, 3 + place()[0]), dist.barrier()))
