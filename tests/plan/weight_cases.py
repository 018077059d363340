"""Losses, with the weight found in each, or with what keeps it from one process's result."""

import paddle
from paddle import nn
from splits import features, floats, ignoring, masked, token_losses

from paddle_collective.transpiler import static

SIZE, COUNT = "the size of the loss's mean", "the count that divides the loss"
OWN = "1 for every run, as this loss needs"


def over(guard):
    def loss():
        mask = floats("mask", 4)
        return (token_losses() * mask).sum() / guard(mask.sum())

    return loss


def with_mask(combine):
    return lambda: combine(token_losses(), floats("mask", 4))


def fed():
    return paddle.static.data("factor", [], "float32")


def learned():
    return paddle.create_parameter([], "float32")


def penalised():
    rows = floats("x", 8)
    rows.stop_gradient = False
    scores = nn.Linear(8, 1)(rows).tanh()
    [slopes] = paddle.static.gradients(scores, rows)
    return scores.mean() + (slopes * slopes).mean()


def two_batches():
    layer = nn.Linear(8, 1)
    return layer(floats("x", 8)).tanh().mean() + layer(floats("other", 8)).tanh().mean()


def two_heads():
    hidden = features()
    return 0.3 * token_losses(hidden).mean() + nn.Linear(4, 1)(hidden).tanh().sum(1).mean()


def tokens_and_rows():
    hidden = nn.Linear(3, 3)(paddle.static.data("sequence", [-1, -1, 3]))
    return hidden.tanh().mean() + hidden.sum(1).tanh().mean()


def sequence(name="sequence"):
    return nn.Linear(3, 3)(paddle.static.data(name, [-1, -1, 3]))


def indices(name, *shape):
    return paddle.static.data(name, shape, "int64")


def translated():
    source, target = sequence("source"), sequence("target")
    attended = paddle.matmul(paddle.matmul(target, source, transpose_y=True).exp(), source)
    return attended.tanh().mean() + source.tanh().mean()


def regions():
    maps = nn.Conv2D(2, 2, 1)(floats("image", 2, 6, 6))
    counts = paddle.static.data("counts", [-1], "int32")
    return (
        maps.tanh().mean() + paddle.vision.ops.roi_align(maps, floats("boxes", 4), counts, 2).mean()
    )


def segments():
    nodes = features()
    return (
        nodes.tanh().mean() + paddle.geometric.segment_sum(nodes, indices("of", -1)).tanh().mean()
    )


def picked():
    hidden = sequence()
    chosen = paddle.take_along_axis(hidden, indices("places", -1, -1, 3), 1, broadcast=False)
    return hidden.tanh().mean() + chosen.tanh().mean()


def guarded(total, count, least):
    return paddle.where(count > least, total / count, paddle.zeros_like(total))


def labelled_twice():
    rows, given, mask, loss = features(), indices("y", -1), floats("mask"), 0
    for _ in range(2):
        labels = paddle.where(mask > 0, given, paddle.zeros_like(given))
        loss += nn.functional.cross_entropy(nn.Linear(4, 4)(rows), labels, ignore_index=0)
    return loss


def of_rows(function):
    return lambda: function(features())


def gathered(rows):
    return static.all_gather(rows).reshape([-1, 4])


def against_all(rows):
    return paddle.matmul(gathered(rows), rows, transpose_y=True).exp()


FOUND = {
    "a mean": (lambda: token_losses().mean(), SIZE),
    "a mean of sums": (lambda: token_losses().sum(1).mean(), SIZE),
    "a sum of means": (lambda: token_losses().mean(0).sum(), SIZE),
    "each row over its own count": (
        with_mask(lambda x, m: ((x * m).sum(1) / m.sum(1)).mean()),
        SIZE,
    ),
    "constant and learned factors": (
        lambda: -2 * token_losses().mean() * learned().exp() + learned(),
        SIZE,
    ),
    "two heads": (two_heads, SIZE),
    "a gradient penalty": (penalised, SIZE),
    "over the rows": (with_mask(lambda x, _: x.sum() / paddle.shape(x)[0].astype(x.dtype)), COUNT),
    "over the values": (with_mask(lambda x, _: x.sum() / x.numel().astype(x.dtype)), COUNT),
    "a mask": (masked, COUNT),
    "ignored labels": (ignoring, COUNT),
    "plus a test": (over(lambda c: c + (c == 0).astype(c.dtype)), COUNT),
    "plus epsilon": (over(lambda c: c + 1e-8), COUNT),
    "clipped": (over(lambda c: c.clip(min=1)), COUNT),
    "a maximum with 1": (over(lambda c: paddle.maximum(c, paddle.ones([]))), COUNT),
    "where": (over(lambda c: paddle.where(c > 0, c, paddle.ones([]))), COUNT),
    "a reciprocal": (with_mask(lambda x, m: (x * m).sum() * (1 / m.sum())), COUNT),
    "a power": (with_mask(lambda x, m: (x * m).sum() * m.sum() ** -1), COUNT),
    "a mean over a mean": (with_mask(lambda x, m: (x * m).mean() / m.mean()), COUNT),
    "divided first": (with_mask(lambda x, m: (x * m / m.sum()).sum()), COUNT),
    "one mask twice": (
        with_mask(lambda x, m: (x * m).sum() / m.sum() + (x.tanh() * m).sum() / m.sum()),
        COUNT,
    ),
    "a guarded quotient": (with_mask(lambda x, m: guarded((x * m).sum(), m.sum(), 0)), COUNT),
    "shares of a mask": (with_mask(lambda x, m: (x * (m / m.sum())).sum()), COUNT),
    "labels built twice": (labelled_twice, COUNT),
    "a shifted mask": (with_mask(lambda x, m: (x[:, 1:] * m[:, 1:]).sum() / m[:, 1:].sum()), COUNT),
    "selected": (with_mask(lambda x, m: x.masked_select(m > 0).sum() / m.sum()), COUNT),
    "zeroed": (with_mask(lambda x, m: paddle.where(m > 0, x, x * 0).sum() / m.sum()), COUNT),
    "time first": (lambda: sequence().transpose([1, 0, 2]).sum(0).tanh().mean(), SIZE),
    "a recurrent layer": (lambda: paddle.mean(nn.GRU(3, 3)(sequence())[0][:, -1]), SIZE),
    "attention": (lambda: nn.MultiHeadAttention(3, 1)(sequence()).mean(), SIZE),
    "a fixed shape": (with_mask(lambda x, m: (x * m).reshape([8, 4]).sum() / m.sum()), COUNT),
    "negatives": (of_rows(lambda x: against_all(x).sum(0).log().mean()), SIZE),
    "the recipe": (over(lambda c: static.all_reduce(c, "mean").clip(min=1)), OWN),
    "all rows": (of_rows(lambda x: gathered(x).exp().sum().log()), OWN),
}
NOT_FOUND = {
    "a threshold": (with_mask(lambda x, m: guarded((x * m).sum(), m.sum(), 5)), "weight="),
    "a summed count": (over(static.all_reduce), "a plain sum"),
    "means compared": (of_rows(lambda x: x.mean(0).square().mean()), "`mean` sees"),
    "a Gram matrix": (
        of_rows(lambda x: paddle.matmul(x, x, True).square().mean()),
        "`matmul` sees",
    ),
    "the hardest rows": (of_rows(lambda x: x.sum(1).topk(3)[0].mean()), "sees only"),
    "two lengths": (translated, "static.all_reduce"),
    "images and regions": (regions, "static.all_reduce"),
    "nodes and graphs": (segments, "static.all_reduce"),
    "some places": (picked, "static.all_reduce"),
    "a sum": (lambda: token_losses().sum(), "a plain sum"),
    "a sum of each row's mean": (lambda: token_losses().mean(1).sum(), "a plain sum"),
    "a fed factor": (lambda: token_losses().mean() * fed(), "the feed `factor`"),
    "a fed factor inside": (with_mask(lambda x, _: (x * fed()).mean()), "the feed `factor`"),
    "over a maximum": (with_mask(lambda x, m: x.sum() / m.max()), "`max`"),
    "a root": (lambda: token_losses().mean().sqrt(), "`sqrt`"),
    "two counts": (with_mask(lambda x, m: x.mean() + (x * m).sum() / m.sum()), "static.all_reduce"),
    "a count for each class": (
        with_mask(lambda x, m: ((x * m).sum(0) / m.sum(0)).mean()),
        "`divide`",
    ),
    "two batches": (two_batches, "static.all_reduce"),
    "tokens and rows": (tokens_and_rows, "static.all_reduce"),
}
MEETINGS = {
    "centred": (lambda: token_losses((rows := features()) - rows.mean(0)).mean(), "`mean` sees"),
    "a softmax over rows": (lambda: nn.functional.softmax(features(), 0).log().mean(), "`softmax`"),
    "pairs": (lambda: paddle.matmul(rows := features(), rows.T).exp().mean(), "`matmul` sees"),
    "BatchNorm": (lambda: token_losses(nn.BatchNorm1D(4)(features())).mean(), "sync_batch_norm"),
    "differences": (of_rows(lambda x: (x[:, None] - x[None]).exp().mean()), "`subtract` sees"),
    "neighbours": (of_rows(lambda x: (x[1:] - x[:-1]).exp().mean()), "slice` sees"),
    "rolled": (of_rows(lambda x: (x * x.roll(1, 0)).mean()), "`roll` sees"),
    "einsum": (of_rows(lambda x: paddle.einsum("id,jd->ij", x, x).exp().mean()), "`einsum` sees"),
    "time first": (
        lambda: nn.functional.softmax(paddle.static.data("s", [5, -1]) * learned(), 1).log().mean(),
        "`softmax` sees",
    ),
    "the wrong side": (of_rows(lambda x: against_all(x).sum(1).log().mean()), "`sum` sees"),
    "BatchNorm behind a gather": (
        of_rows(lambda x: nn.BatchNorm1D(4)(x - gathered(x).mean(0)).exp().mean()),
        "sync_batch_norm",
    ),
    "a count plus 1": (over(lambda c: c + 1), "changes each replica's count"),
    "a count with a limit": (over(lambda c: c.clip(1, 50)), "`clip` changes"),
}
