"""What a Communicator takes as an array or an argument. One rank is enough to see that."""

import numpy as np
import paddle
import pytest

from paddle_collective.ops import Communicator

GRID = np.arange(12, dtype="float32").reshape(3, 4)


@pytest.fixture
def comm():
    with Communicator(0, "127.0.0.1:6170") as alone:
        yield alone


def read_only():
    return np.frombuffer(GRID.tobytes(), "float32")


def unaligned():
    return np.frombuffer(bytearray(b"x" + GRID.tobytes()), "float32", offset=1)


AWKWARD = {
    "read-only": read_only,
    "not contiguous": lambda: GRID.copy().T,
    "not aligned": unaligned,
    "byte order": lambda: GRID.astype(">f4"),
}


@pytest.mark.parametrize("fault", AWKWARD)
def test_an_awkward_array_is_read_rightly_and_never_written(comm, fault):
    array = AWKWARD[fault]()
    np.testing.assert_array_equal(comm.all_gather(array), [array])
    with pytest.raises(ValueError, match=f"a is written in place, but is .*{fault}"):
        comm.all_reduce(array)
    with pytest.raises(ValueError, match=f"out is written in place, but is .*{fault}"):
        comm.all_to_all(GRID, out=array)


def test_a_numpy_scalar_can_be_read(comm):
    assert comm.all_gather(np.float64(2.5)).tolist() == [2.5]
    with pytest.raises(ValueError, match="read-only"):
        comm.all_reduce(np.float64(2.5))


@pytest.mark.parametrize(
    "dtype", ["uint16", "int16", "uint64", "complex64", "object", "U1", "M8[s]"]
)
def test_other_dtypes_are_refused(comm, dtype):
    with pytest.raises(ValueError, match="Convert it to one of float16"):
        comm.all_gather(np.zeros(3, dtype))


@pytest.mark.parametrize("given", [[1.0], 1.0, None, b"1234", np.ma.masked_array([1.0], [True])])
def test_what_is_no_array_is_refused(comm, given):
    with pytest.raises(TypeError, match="a must be a NumPy array or a Paddle tensor"):
        comm.all_reduce(given)


def test_out_is_filled_and_returned_even_where_it_overlaps_the_input(comm):
    memory = np.arange(100_001.0)
    out = memory[1:]
    assert comm.all_to_all(memory[:-1], out=out) is out
    np.testing.assert_array_equal(out, np.arange(100_000))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.all_gather(GRID, out=GRID.copy()), r"shape \(1, 3, 4\), not .* \(3, 4\)"),
        (lambda c: c.all_to_all(GRID, out=GRID.astype("int32")), "must be float32 .* not int32"),
        (lambda c: c.all_reduce(GRID.astype("int32"), "mean"), "needs floats, not int32"),
        (lambda c: c.all_reduce(GRID.copy(), "avg"), "op must be one of sum, mean"),
        (lambda c: c.broadcast(GRID.copy(), 1), "root must be a whole number from 0 to 0"),
        (lambda c: c.reduce_scatter(np.array(1.0)), "needs an axis"),
        (lambda c: c.scatter(GRID.copy(), [GRID, GRID]), r"parts must be .* \(1, 3, 4\)"),
        (lambda c: c.scatter(GRID.copy(), [GRID, GRID.T]), "all of out's shape and dtype"),
        (lambda c: c.all_to_all(GRID, send_counts=[2]), "add up to a's 3 rows"),
        (lambda c: c.all_to_all(GRID, recv_counts=[1, 2]), "a count for each of the 1 ranks"),
        (lambda c: c.all_to_all(GRID, recv_counts=[-3]), "each of recv_counts"),
        (lambda c: c.send(GRID, 0), "peer must be another rank"),
        (lambda c: c.new_group([0, 0]), "each once"),
        (lambda c: Communicator(0, "127.0.0.1:6170", backend="paddle"), "serves only programs"),
        (lambda c: Communicator.from_env(), "no launcher started this process"),
    ],
)
def test_a_bad_argument_is_refused_and_the_communicator_goes_on(comm, call, message):
    with pytest.raises(ValueError, match=message):
        call(comm)
    np.testing.assert_array_equal(comm.all_reduce(GRID.copy(), " Mean "), GRID)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int64", "bool"])
def test_tensors_give_tensors_even_in_static_mode(comm, dtype):
    with paddle.base.dygraph.guard(paddle.CPUPlace()):
        tensor = paddle.to_tensor(GRID).astype(dtype)
        rows, columns, empty = tensor[1:], tensor.T, paddle.zeros([0, 2], dtype)
    results = [comm.all_to_all(each) for each in (rows, columns, empty)]
    with paddle.base.dygraph.guard(paddle.CPUPlace()):
        expected = tensor.numpy()
        assert [each.dtype for each in results] == [tensor.dtype] * 3
        np.testing.assert_array_equal(results[0].numpy(), expected[1:])
        np.testing.assert_array_equal(results[1].numpy(), expected.T)
        assert results[2].shape == [0, 2]
        with pytest.raises(ValueError, match="not contiguous"):
            comm.all_reduce(columns)
