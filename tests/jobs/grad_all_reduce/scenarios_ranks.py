"""Things that users do to a running job. Each function is one rank's part."""

import contextlib

import models
import numpy as np
import paddle
from paddle import nn
from training import Scenarios, Training, bits, outcome, own_rank

from paddle_collective.transpiler import GradAllReduce, broadcast_parameters

WEIGHT = "linear_1.w_0"


all_of = Scenarios()
scenario = all_of.add


def started(backend, *model, **options):
    return Training(*model).transpile(backend=backend, **options).start()


@scenario
def startup_runs_at_any_time(backend, **_):
    training = Training("batch_norm", "adam")
    training.rank = own_rank()
    before = training.start().parameters()
    training.transpile(backend=backend)
    try:
        training.train([0])
    except ValueError as raised:
        too_early = str(raised)
    snapshots = [training.start().parameters(), training.train([0]).start().parameters()]
    training.exe = paddle.static.Executor(paddle.CPUPlace())
    snapshots.append(training.start().parameters())
    training.train([0])
    return before, too_early, snapshots


@scenario
def resumes(backend, **_):
    first = started(backend, "mlp", "adam", "float64").train(range(10))
    if first.rank == 0:
        first.save("halfway")
    # Also the barrier after which the file is there.
    first.train(range(10, 20))
    second = Training("mlp", "adam", "float64", seed=5).transpile(backend=backend).start()
    second.load("halfway")
    return first.parameters(), second.train(range(10, 20)).parameters()


@scenario
def loads_an_untranspiled_file(backend, saved):
    training = started(backend, "mlp", "adam", "float64")
    training.load(saved)
    return training.train(range(10, 20)).parameters()


@scenario
def one_rank_loads(backend, saved):
    training = started(backend, "mlp", "adam", "float64")
    if training.rank == 1:
        training.load(saved)
    errors = [outcome(lambda: training.train([10])) for _ in range(2)]
    broadcast_parameters(training.plan, root=1, scope=training.scope)
    return errors, training.train(range(10, 20)).parameters()


@scenario
def one_value_changes_late(backend, **_):
    training = started(backend).train(range(110))
    if training.rank == 1:
        weight = training.get(WEIGHT)
        weight[17, 3] += 0.01
        training.set(WEIGHT, weight)
    return outcome(lambda: training.train(range(100)))


@scenario
def one_tensor_changes_late(backend, **_):
    """Also the optimizer's state, which shows in the parameters one update later."""
    found = {}
    for name, options in {
        WEIGHT: {"bucket_bytes": 1},
        "learning_rate_0": {},
        "linear_0.b_0": {"accumulate_steps": 2},
        "linear_0.w_0": {"compression": "int8", "bucket_bytes": 1},
        f"{WEIGHT}_velocity_0": {},
    }.items():
        runs = options.get("accumulate_steps", 1)
        training, undisturbed = (
            started(backend, "mlp", "momentum", "float64", **options).train(range(9), runs=runs)
            for _ in range(2)
        )
        if training.rank == 1:
            training.set(name, training.get(name) * 1.001)
        before = training.parameters()
        message = outcome(lambda t=training, runs=runs: t.train(range(9, 11), runs=runs))
        is_unchanged = bits(before) == bits(training.parameters())
        broadcast_parameters(training.plan, scope=training.scope)
        both = [each.train(range(9, 12)).parameters() for each in (training, undisturbed)]
        found[name] = message, is_unchanged, both
    return found


@scenario
def one_rank_steps_its_scheduler(backend, **_):
    training = started(backend, "mlp", "everything")
    if training.rank == 0:
        training.main.lr_scheduler.step()
    return outcome(training.train)


@scenario
def rounding_differs(backend, **_):
    """Under Paddle's update. A fused one knows that the script has set the values."""
    training = started(backend, "mlp", "adagrad")
    for steps in (range(3), range(3, 7)):
        training.train(steps)
        if training.rank == 1:
            training.set(WEIGHT, np.nextafter(training.get(WEIGHT), np.float32(9)))
    return training.train(range(7, 10)).parameters()


@scenario
def fetches_gradients(backend, **_):
    training = started(backend, "mlp", "global_clip", "float64", bucket_bytes=300)
    gradients = [gradient for _, gradient in training.minimized[1]]
    fetched = []
    for step in range(150):
        # Two fetch lists, so that the executor switches between two forms of the program.
        wanted = gradients if step % 7 else gradients[:1]
        fetched.append(training.run(training.share(models.batch(step)), wanted))
    return fetched


@scenario
def gradient_shares_memory(backend, **_):
    training = Training(lambda: paddle.static.data("x", [-1, 8], "float32").mean(axis=0), None)
    with training.building():
        weight = models.weight_of([8], "float32")
        own = training.loss
        # What a branch passes through shares its memory with the result.
        pairs = [(weight, paddle.static.nn.cond(own.sum() < 1e9, lambda: own, lambda: own * 2))]
        paddle.optimizer.SGD(0.1).apply_gradients(pairs)
        own_after_update = own + 0 * weight
    training.transpile(backend=backend, params_grads=pairs).start()
    return training.run(training.share(models.batch(0)), [own_after_update, pairs[0][1]])


@scenario
def loads_the_programs_from_files(backend, **_):
    training = Training()
    for name in ("startup", "main"):
        path = f"{name}.{own_rank()}.json"
        paddle.base.core.serialize_pir_program(getattr(training, name), path)
        setattr(training, name, paddle.static.Program())
        paddle.base.core.deserialize_pir_program(path, getattr(training, name))
    return training.transpile(backend=backend).start().train().parameters()


@scenario
def catches_an_exception_among_the_updates(backend, **_):
    training = Training(optimizer=None)
    with training.building():
        *first, (last, gradient) = paddle.static.append_backward(training.loss)
        # Only rank 1's last update is out of range, so every transfer has finished by then.
        rows = paddle.arange(last.shape[0]) + 100 * own_rank()
        paddle.optimizer.SGD(0.1).apply_gradients([*first, (last, paddle.gather(gradient, rows))])
    training.transpile(backend=backend).start()
    with contextlib.suppress(IndexError, ValueError):
        training.train([0])
    return outcome(lambda: training.train([1]))


@scenario
def evaluates_on_rank_0(backend, **_):
    training = Training().transpile(backend=backend)
    evaluation = paddle.static.Program()
    with (
        paddle.static.program_guard(evaluation, training.startup),
        paddle.utils.unique_name.guard(),
    ):
        loss = models.mlp()
    training.start().train(range(10))
    value = None
    if training.rank == 0:
        feed = {"x": models.batch(99)["x"].astype("float32"), "y": models.batch(99)["y"]}
        [value] = training.exe.run(evaluation, feed, [loss], scope=training.scope)
    return value, training.train(range(10, 20)).parameters()


def with_metrics():
    x = paddle.static.data("x", [-1, 8], "float32")
    logits = nn.Linear(8, 2)(x)
    labels = paddle.static.data("y", [-1], "int64") % 2
    paddle.static.auc(nn.functional.softmax(logits), labels.unsqueeze(1))
    total = paddle.pir.core.create_persistable_value(
        "float32", [1], name="total", initializer=nn.initializer.Constant(0)
    )
    paddle.assign(total + x.sum(), total)
    return nn.functional.cross_entropy(logits, labels)


@scenario
def counts_locally(backend, **_):
    training = started(backend, with_metrics).train()
    return training.get("total"), training.parameters()


def with_own_table():
    table = nn.Linear(8, 8)
    table.weight.is_distributed = True
    logits = nn.Linear(8, models.CLASSES)(table(paddle.static.data("x", [-1, 8], "float32")))
    return nn.functional.cross_entropy(logits, paddle.static.data("y", [-1], "int64"))


@scenario
def leaves_distributed_alone(backend, **_):
    training = started(backend, with_own_table, "adam")
    return training.parameters(), training.train().parameters()


@scenario
def accumulating_runs_send_nothing(backend, **_):
    training = started(backend, "mlp", "adam", accumulate_steps=3)
    state = ("linear_0.w_0", "linear_0.w_0_moment1_0", "linear_0.w_0_beta1_pow_acc_0")
    before = {name: training.get(name) for name in state}
    # Rank 1 makes no run here, so anything that rank 0 sent would never be answered.
    if training.rank == 0:
        training.train(range(2))
    return before, {name: training.get(name) for name in state}


def train_gan(transpile):
    """Two programs with one startup program. Each trains one network through the other."""
    startup, scope = paddle.static.Program(), paddle.static.Scope()
    steps, rank, size = [], 0, 1
    for role in ("critic", "maker"):
        main = paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            with paddle.utils.unique_name.guard():
                nets = {"maker": nn.Linear(3, 8), "critic": nn.Linear(8, 1)}
            fake = nets["maker"](paddle.static.data("noise", [-1, 3], "float32"))
            real = paddle.static.data("x", [-1, 8], "float32")
            gap = nets["critic"](real).tanh().mean() - nets["critic"](fake).tanh().mean()
            loss = gap if role == "maker" else -gap
            with paddle.utils.unique_name.guard(role):
                paddle.optimizer.Momentum(0.05, parameters=nets[role].parameters()).minimize(loss)
        if transpile:
            plan = transpile(startup, main)
            rank, size = plan.rank, plan.size
        steps.append(main)
    exe = paddle.static.Executor(paddle.CPUPlace())
    paddle.seed(rank + 1)
    exe.run(startup, scope=scope)

    def parameters():
        names = (value.name for value in steps[0].global_block().all_parameters())
        return {name: np.array(scope.find_var(name).get_tensor()) for name in names}

    start = parameters()
    for step in range(20):
        batch = models.batch(step)
        whole = {"x": batch["x"] + 1, "noise": batch["sequence"][:, 0]}
        feed = {name: np.split(rows, size)[rank].astype("float32") for name, rows in whole.items()}
        for main in steps:
            exe.run(main, feed, scope=scope)
    return start, parameters()


@scenario
def trains_two_programs(backend, **_):
    return train_gan(GradAllReduce(backend=backend).transpile)[1]


def two_optimizers():
    """The second backward pass sees what the first optimizer has written."""
    x = paddle.static.data("x", [-1, 8], "float32")
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    paddle.optimizer.SGD(0.1, parameters=first.parameters()).minimize(first(x).square().mean())
    loss = (second(first(x).detach()) - x).square().mean()
    paddle.optimizer.SGD(0.1, parameters=second.parameters()).minimize(loss)
    return loss


@scenario
def trains_two_optimizers_in_one_program(backend, **_):
    return started(backend, two_optimizers, None).train().parameters()


@scenario
def models_differ(backend, **_):
    return outcome(lambda: started(backend, lambda: models.mlp(32 + own_rank())))


@scenario
def calls_differ(backend, **_):
    training = started(backend).train(range(2))
    if training.rank == 0:
        return outcome(lambda: training.train([2]))
    return outcome(lambda: broadcast_parameters(training.plan, scope=training.scope))


@scenario
def catches_an_exception(backend, **_):
    training = started(backend).train(range(2))
    batch = training.share(models.batch(2))
    if training.rank == 0:
        return outcome(lambda: training.run(batch)), training.start().train().parameters()
    try:
        training.run({**batch, "y": batch["y"] + 100})
    except IndexError:
        return outcome(lambda: training.run(batch)), training.start().train().parameters()


@scenario
def starts_again_after_an_exception(backend, **_):
    training = started(backend, timeout=20)
    batch = training.share(models.batch(0))
    message = None
    with contextlib.suppress(IndexError):
        message = outcome(lambda: training.run({**batch, "y": batch["y"] + 100 * training.rank}))
    return message, training.start().train().parameters()


@scenario
def distributed_shares_a_gradient(backend, **_):
    def model():
        shared, own = (models.weight_of([8, 8], "float32") for _ in range(2))
        own.is_distributed = True
        return (paddle.static.data("x", [-1, 8], "float32") @ paddle.add_n([shared, own])).mean()

    training = started(backend, model, "sgd")
    before, after = training.parameters(), training.train([0]).parameters()
    return [(before[name] - after[name])[:, 0] * 8 / 0.05 for name in sorted(before)]


@scenario
def saves_for_inference(backend, **_):
    seen = {}

    def model():
        seen["x"] = paddle.static.data("x", [-1, 8], "float32")
        seen["logits"] = nn.Linear(8, models.CLASSES)(seen["x"])
        return nn.functional.cross_entropy(seen["logits"], paddle.static.data("y", [-1], "int64"))

    training = started(backend, model, accumulate_steps=2).train()
    if training.rank == 0:
        with paddle.static.scope_guard(training.scope):
            paddle.static.save_inference_model(
                "inference/model",
                [seen["x"]],
                [seen["logits"]],
                training.exe,
                program=training.main,
            )
    return training.parameters()
