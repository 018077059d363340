"""A dygraph parameter's gradient, which for a sparse embedding holds only some rows."""

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray


def rows_of(gradient: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """The ids, among which one may come twice, and their rows."""
    held = gradient.value().get_selected_rows()
    return np.array(held.rows(), "int64"), np.array(held.get_tensor())


def dense_gradient(parameter: Any) -> Any:
    """None if it has none."""
    gradient = parameter._grad_ivar()
    if gradient is None or not gradient.is_selected_rows():
        return gradient
    ids, rows = rows_of(gradient)
    np.add.at(whole := np.zeros(parameter.shape, rows.dtype), ids, rows)
    return paddle.to_tensor(whole)


def set_rows(parameter: Any, ids: NDArray[Any], rows: NDArray[Any]) -> None:
    """Only a backward pass can make such a gradient."""
    parameter.clear_gradient(False)
    with paddle.set_grad_enabled(True):
        looked_up = paddle.nn.functional.embedding(paddle.to_tensor(ids), parameter, sparse=True)
        paddle.autograd.backward([looked_up], [paddle.to_tensor(rows)])
