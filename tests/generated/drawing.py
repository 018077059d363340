"""A script as plain data: a model, an optimizer, a rewriter, and what then happens."""

import random
from typing import NamedTuple

import numpy as np

FEATURES, OUTPUTS, TABLE_ROWS, ROWS = 5, 3, 9, 4


class Script(NamedTuple):
    seed: int
    hidden: tuple[int, ...]  # the widths of the layers with tanh
    table: str | None  # "dense" or "sparse", if an embedding is added to the input
    freezes_first_bias: bool
    optimizer: str
    schedule: str | None
    rewriter: str
    options: dict
    events: tuple[tuple, ...]  # each is the name of a method of `Performer`, and its arguments
    shares: str  # "equal", "unequal" or "masked"
    front_end: str = "static"  # or "compiled", or "wrapped" in a patched DataParallel


def draw(seed, ranks, can_compile):
    script = _draw_static(seed, ranks)
    front_end = random.Random(str(seed)).choice(["static", "static", "compiled", "wrapped"])
    if front_end == "compiled" and can_compile and script.rewriter != "MultiThread":
        events = tuple(each for each in script.events if each[0] != "add_average")
        return script._replace(front_end=front_end, events=events)
    if front_end == "wrapped" and script.rewriter == "GradAllReduce":
        # It takes a plain mean, and has no plan to save or to join.
        options = script.options | {"backend": "auto"}
        options.pop("compression", None)
        events = [each for each in script.events if each[0] in ("steps", "set_on_all")]
        events += [(*e[:-1], "steps") for e in script.events if e[0] == "set_on_one"]
        events = (*events, ("steps", 3))
        return script._replace(front_end=front_end, options=options, events=events, shares="equal")
    return script


def _draw_static(seed, ranks):
    choices = random.Random(seed)
    pick, chance = choices.choice, lambda share: choices.random() < share
    rewriter = pick(
        [*["GradAllReduce", "LocalSGD"] * 4, *["ShardedOptimizer"] * 2, "OneBitAdam", "MultiThread"]
    )
    optimizer = "adam" if rewriter == "OneBitAdam" else pick(["sgd", "momentum", "adam", "clipped"])
    options = _options(choices, rewriter)
    # Paddle's Adam puts epsilon elsewhere for a sparse gradient.
    tables = ["dense", "sparse"] if optimizer in ("sgd", "momentum") else ["dense"]
    return Script(
        seed,
        tuple(choices.randint(2, 40) for _ in range(choices.randint(0, 2))),
        pick(tables) if chance(0.4) else None,
        chance(0.2),
        optimizer,
        pick([None, "steps", "own"]),
        rewriter,
        options,
        tuple(_events(choices, ranks)),
        pick(["equal", "unequal", "unequal", "masked", "masked"]),
    )


def _options(choices, rewriter):
    pick = choices.choice
    options = {"backend": pick(["auto", "auto", "auto", "gloo"])}
    if rewriter in ("GradAllReduce", "ShardedOptimizer"):
        options["accumulate_steps"] = pick([1, 1, 2, 3])
    if rewriter == "GradAllReduce":
        options["bucket_bytes"] = pick([1, 400, 1 << 20])
    if rewriter == "LocalSGD":
        options |= {"k_steps": pick([1, 2, 3, 5]), "begin_step": pick([0, 0, 2])}
        options |= {"outer_lr": pick([1, 0.75]), "outer_momentum": pick([0, 0.5])}
    if rewriter == "OneBitAdam":
        options["freeze_step"] = pick([1, 3, 6])
    if rewriter == "MultiThread":
        options["threads"] = 2
    if rewriter in ("GradAllReduce", "LocalSGD"):
        if (kind := choices.random()) < 0.25:
            options["compression"] = pick(["fp16", "int8", "onebit", "topk", "powersgd"])
        elif kind < 0.4:
            options["backend"] = "paddle"
    return options


def _events(choices, ranks):
    pick, number = choices.choice, choices.randint

    def save():
        return "save", pick([1, 1, 2, 3])

    def weights():
        return number(0, 2**30), pick(["all", "last"])

    kinds = [
        (5, lambda: [("steps", number(1, 7))]),
        (3, lambda: [("join", tuple(pick([0, number(1, 6), number(1, 6)]) for _ in range(ranks)))]),
        (3, lambda: [save()]),
        (4, lambda: [save(), ("steps", number(0, 3)), ("resume", pick(["same", "other", "here"]))]),
        (1, lambda: [("start_afresh",), save(), save()]),
        (1, lambda: [("save_ahead", number(0, ranks - 1))]),
        (2, lambda: [("set_on_all", *weights())]),
        (
            2,
            lambda: [
                (
                    "set_on_one",
                    *weights(),
                    number(0, ranks - 1),
                    number(0, ranks - 1),
                    pick(NOTICED_BY),
                )
            ],
        ),
        (1, lambda: [("synchronize",)]),
        (1, lambda: [("add_average",)]),
        (
            1,
            lambda: [
                save(),
                ("nan", number(0, ranks - 1)),
                ("steps", number(0, 5)),
                save(),
                save(),
                ("recover",),
            ],
        ),
    ]
    shares, makers = zip(*kinds, strict=True)
    for make in choices.choices(makers, shares, k=number(3, 7)):
        yield from make()
    yield "steps", 5


# What a script goes on to do after it has set weights on one rank, before it broadcasts.
NOTICED_BY = ("nothing", "steps", "steps", "save", "join", "synchronize")


def batch(script, run, rank):
    values = np.random.default_rng([script.seed, run, rank])
    rows = ROWS if script.shares == "equal" else values.integers(2, 2 * ROWS)
    mask = np.ones((rows, OUTPUTS))
    if script.shares == "masked":
        mask *= values.random(mask.shape) < values.choice([0, 0.3, 0.6, 0.9, 0.9])
        # A replica that updates alone needs a token, and so does every step of the others.
        mask[0, 0] = mask[0, 0] or rank == 0 or script.rewriter == "LocalSGD"
    return {
        "x": values.normal(size=(rows, FEATURES)),
        "ids": values.integers(TABLE_ROWS, size=rows),
        "y": values.normal(size=(rows, OUTPUTS)),
        "mask": mask,
    }


def new_weights(seed, which, like):
    names = sorted(like) if which == "all" else [f"w{sum(name[0] == 'w' for name in like) - 1}"]
    values = np.random.default_rng(seed)
    return {name: values.normal(scale=0.4, size=like[name].shape) for name in names}
