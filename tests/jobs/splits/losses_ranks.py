"""Every loss in `paddle.nn.functional`, on unequal shares."""

from functools import partial

import paddle
import splits
from paddle.nn import functional as F
from paddle.static import data
from splits import IGNORED, features, floats
from training import own_rank


def scores():
    return features(5)


def labels():
    return data("y", [-1], "int64")


def target():
    return floats("target", 4)


def flags():
    return floats("mask", 4)


def signs():
    return 2 * flags() - 1


def one_sign():
    return signs()[:, 0]


def chances():
    return F.sigmoid(features())


def by_class(classes=5):
    return paddle.arange(1, classes + 1, dtype="int64").astype(paddle.get_default_dtype())


def lengths(number):
    return labels() * 0 + number


def two_tokens():
    return (data("tokens", [-1, 4], "int64")[:, :2] % 3 + 1).astype("int32")


def cross_entropy(**options):
    return F.cross_entropy(scores(), labels(), **options)


def nll_loss(**options):
    """Never with `ignore_index`: for an ignored label, Paddle's kernel writes past its result."""
    return F.nll_loss(F.log_softmax(scores()), labels(), **options)


def soft(**options):
    return F.cross_entropy(features(), F.softmax(target()), soft_label=True, **options)


def hierarchical():
    weight = paddle.nn.Linear(4, 4).weight
    return F.hsigmoid_loss(features(), labels().unsqueeze(1), 5, weight).mean()


def ctc(**options):
    logits = features(24).reshape([-1, 6, 4]).transpose([1, 0, 2])
    return F.ctc_loss(logits, two_tokens(), lengths(6), lengths(2), **options)


def rnnt():
    logits = features(48).reshape([-1, 4, 3, 4])
    return F.rnnt_loss(logits, two_tokens(), lengths(4).astype("int32"), lengths(2).astype("int32"))


def focal():
    mask = flags()
    return F.sigmoid_focal_loss(features(), mask, mask.sum().clip(min=1).reshape([1]))


# Before a comma, the function's name.
LOSSES = {
    "cross_entropy": cross_entropy,
    "cross_entropy, weights": lambda: cross_entropy(weight=by_class()),
    "cross_entropy, ignoring": lambda: cross_entropy(ignore_index=IGNORED),
    "cross_entropy, both": lambda: cross_entropy(weight=by_class(), ignore_index=IGNORED),
    "nll_loss": nll_loss,
    "nll_loss, weights": lambda: nll_loss(weight=by_class()),
    "nll_loss, a weight of 0": lambda: nll_loss(weight=(by_class() - 1 - IGNORED).abs()),
    "cross_entropy, soft": soft,
    "cross_entropy, soft with weights": lambda: soft(weight=by_class(4)),
    "cross_entropy, smoothed": lambda: cross_entropy(label_smoothing=0.1),
    "cross_entropy, summed": lambda: cross_entropy(reduction="sum"),
    "binary_cross_entropy": lambda: F.binary_cross_entropy(chances(), flags()),
    "binary_cross_entropy, weights": lambda: F.binary_cross_entropy(
        chances(), flags(), by_class(4)
    ),
    "binary_cross_entropy_with_logits": lambda: F.binary_cross_entropy_with_logits(
        features(), flags()
    ),
    "binary_cross_entropy_with_logits, weights": lambda: F.binary_cross_entropy_with_logits(
        features(), flags(), by_class(4), pos_weight=by_class(4)
    ),
    "cosine_embedding_loss": lambda: F.cosine_embedding_loss(features(), target(), one_sign()),
    "ctc_loss": ctc,
    "dice_loss": lambda: F.dice_loss(F.softmax(scores()), labels().unsqueeze(1)),
    "gaussian_nll_loss": lambda: F.gaussian_nll_loss(features(), target(), chances() + 1),
    "hinge_embedding_loss": lambda: F.hinge_embedding_loss(features(), signs()),
    "hsigmoid_loss": hierarchical,
    "kl_div": lambda: F.kl_div(F.log_softmax(features()), F.softmax(target())),
    "kl_div, batchmean": lambda: F.kl_div(
        F.log_softmax(features()), F.softmax(target()), "batchmean"
    ),
    "l1_loss": lambda: F.l1_loss(features(), target()),
    "log_loss": lambda: F.log_loss(chances()[:, :1], flags()[:, :1]).mean(),
    "margin_cross_entropy": lambda: F.margin_cross_entropy(scores().tanh(), labels(), group=False),
    "margin_ranking_loss": lambda: F.margin_ranking_loss(features(), target(), signs()),
    "mse_loss": lambda: F.mse_loss(features(), target()),
    "multi_label_soft_margin_loss": lambda: F.multi_label_soft_margin_loss(
        features(), flags(), by_class(4)
    ),
    "multi_margin_loss": lambda: F.multi_margin_loss(scores(), labels()),
    "multi_margin_loss, weights": lambda: F.multi_margin_loss(
        scores(), labels(), weight=by_class()
    ),
    "poisson_nll_loss": lambda: F.poisson_nll_loss(features(), flags()),
    "rnnt_loss": rnnt,
    "sigmoid_focal_loss": focal,
    "sigmoid_focal_loss, mean": lambda: F.sigmoid_focal_loss(features(), flags(), reduction="mean"),
    "smooth_l1_loss": lambda: F.smooth_l1_loss(features(), target()),
    "soft_margin_loss": lambda: F.soft_margin_loss(features(), signs()),
    "softmax_with_cross_entropy": lambda: F.softmax_with_cross_entropy(
        scores(), labels().unsqueeze(1)
    ).mean(),
    "square_error_cost": lambda: F.square_error_cost(features(), target()).mean(),
    "triplet_margin_loss": lambda: F.triplet_margin_loss(features(), target(), flags()),
    "triplet_margin_with_distance_loss": lambda: F.triplet_margin_with_distance_loss(
        features(), target(), flags()
    ),
}


def adaptive(hidden, labels):
    head, down, up = (paddle.nn.Linear(*size).weight for size in ((4, 3), (4, 2), (2, 3)))
    return F.adaptive_log_softmax_with_loss(hidden, labels, head, [[down, up]], [2, 5])[1]


# These need the number of rows to be declared.
DECLARED = {
    "adaptive_log_softmax_with_loss": adaptive,
    "cross_entropy, declared": lambda hidden, labels: F.cross_entropy(hidden, labels % 4),
    "multi_label_margin_loss": lambda hidden, labels: F.multi_label_margin_loss(
        hidden, paddle.stack([labels % 4, *[labels * 0 - 1] * 3], axis=1)
    ),
    "npair_loss": lambda hidden, labels: F.npair_loss(
        hidden, hidden.tanh(), labels.astype(hidden.dtype)
    ),
}


def declared(loss, rows):
    hidden = paddle.nn.Linear(8, 4)(data("x", [rows, 8], paddle.get_default_dtype()))
    return loss(hidden, data("y", [rows], "int64"))


def _compare(model, whole, **options):
    """With the widest dtype in which Paddle trains it alone, or else Paddle's error."""
    for dtype in ("float64", "float32"):
        try:
            splits.one_process(whole, "sgd", [splits.batch(0, [])], dtype)
        except Exception as error:
            refusal = f"{type(error).__name__}: {error!s:.200}"
        else:
            return dtype, splits.compare(model, "sgd", dtype, whole=whole, **options)
    return refusal


def all_of():
    found = {name: _compare(model, model) for name, model in LOSSES.items()}
    for name, loss in DECLARED.items():
        own, whole = (partial(declared, loss, rows) for rows in ((17, 7)[own_rank()], splits.ROWS))
        found[name] = _compare(own, whole, cut=lambda *_: [17])
    return found, {name for name in F.__all__ if "loss" in name or "entropy" in name}
