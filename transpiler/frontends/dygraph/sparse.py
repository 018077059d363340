"""The mean of a sparse embedding's gradient, which stays sparse for the optimizer."""

from typing import Any

import numpy as np
import paddle

from ....ops import Communicator
from ...ir.sparse import dense_gradient, rows_of, set_rows


def average_rows(parameter: Any, ranks: Communicator) -> None:
    gradient = parameter._grad_ivar()
    is_dense = gradient is not None and not gradient.is_selected_rows()  # as with tied weights
    ids, rows = np.empty(0, "int64"), parameter.detach()[:1].numpy()[:0]
    if gradient is not None and not is_dense:
        ids, rows = rows_of(gradient)
    counts = ranks.all_gather(np.array(-1 if is_dense else len(ids)))
    if counts.min() < 0:
        own = paddle.zeros_like(parameter) if gradient is None else dense_gradient(parameter)
        mean = ranks.all_reduce(own.clone().contiguous(), "mean")
        parameter.clear_gradient(False)
        parameter.grad = mean
    elif counts.any():
        padding = counts.max() - len(ids)
        is_row = np.arange(counts.max()) < counts[:, None]
        all_ids = ranks.all_gather(np.pad(ids, (0, padding)))[is_row]
        all_rows = ranks.all_gather(np.pad(rows, ((0, padding), (0, 0))))[is_row]
        ids, places = np.unique(all_ids, return_inverse=True)
        np.add.at(sums := np.zeros((len(ids), rows.shape[1]), rows.dtype), places, all_rows)
        set_rows(parameter, ids, sums / ranks.size)


def add_last_rows(optimizer: Any, pairs: list[tuple[Any, Any]]) -> None:
    """Paddle's Adam, unless it is lazy, reads past the end of a gradient that lacks that row.

    What it finds there differs between ranks.
    """
    if getattr(optimizer, "_lazy_mode", True):
        return
    for at, (parameter, gradient) in enumerate(pairs):
        if gradient.is_selected_rows():
            ids, rows = rows_of(gradient)
            last = np.full(2, parameter.shape[0] - 1)  # twice, so that Paddle sorts them
            set_rows(parameter, np.append(ids, last), np.pad(rows, ((0, 2), (0, 0))))
            pairs[at] = parameter, parameter._grad_ivar()
