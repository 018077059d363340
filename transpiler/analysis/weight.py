"""Finds the count by which a loss is divided. That is what a run's gradient is weighed by.

A value on the way to the loss is read as a sum of terms. Each is the batch's rows, or their sum,
times powers of counts. The loss has a weight if every term is a sum over the same count.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...ops.settings import choose_weight
from ..errors import TranspileError, checking_arguments
from ..ir import arithmetic
from ..ir.arithmetic import Arithmetic, Does
from ..ir.graph import Graph, Op, Var
from .batch import Batch
from .rows import Rows, sees_own_rows

_MAX_TERMS = 64
_DEPTH_COMPARED = 12
_RECIPE = 'To equal one process, divide each sum by static.all_reduce(count, "mean").'


@dataclass(frozen=True)
class Count:
    """The product of a scalar and of a tensor's number of elements, as far as it has them."""

    key: Hashable
    value: Var | None = field(default=None, compare=False)
    sized: Var | None = field(default=None, compare=False)
    objection: str = field(default="", compare=False)  # if it is no count after all


@dataclass(frozen=True)
class Weight:
    source: str  # "loss", "given" or "none"
    text: str  # for explain()
    count: Count | None = None
    number: float = 1  # if there is no count
    seeds: tuple[Op, ...] = ()
    reads_means: bool = False  # whether the backward pass does. Those of no rows are NaN
    uses_collectives: bool = False  # on the way to the loss
    obstacles: tuple[str, ...] = ()  # to one process's result


_Powers = frozenset[tuple[Count, int]]


class _Term(NamedTuple):
    is_summed: bool
    powers: _Powers = frozenset()


class _Value(NamedTuple):
    terms: frozenset[_Term]  # those with a gradient
    factor: _Powers | None = None  # of a scalar: what multiplying by it does


_ROWS = _Value(frozenset({_Term(False)}))
_CONSTANT = _Value(frozenset(), frozenset())
_SHARED = Count("any count's mean over ranks")


def _product(*all_powers: Iterable[tuple[Count, int]]) -> _Powers:
    total = Counter[Count]()
    for count, power in (each for powers in all_powers for each in powers):
        total[count] += power
    return frozenset(each for each in total.items() if each[1])


def _inverse(powers: _Powers) -> _Powers:
    return frozenset((count, -power) for count, power in powers)


def _scaled(terms: Iterable[_Term], powers: _Powers) -> frozenset[_Term]:
    return frozenset(_Term(each.is_summed, _product(each.powers, powers)) for each in terms)


def _counting(count: Count) -> _Value:
    return _Value(frozenset(), frozenset({(count, 1)}))


def _is_count(powers: _Powers | None) -> bool:
    return [(power, count.objection) for count, power in powers or ()] == [(1, "")]


def find_weight(graph: Graph, given: Any, is_synchronised: bool) -> Weight:
    """`given` is transpile()'s argument."""
    losses = list(arithmetic.seeds(graph))
    # A backward pass that another loss depends on, as for a gradient penalty, is part of that.
    inner = Batch(graph, losses).ops if len(losses) > 1 else ()
    losses = [(seed, loss) for seed, loss in losses if seed not in inner]
    reader = _Reader(graph, losses)
    weight = _as_given(graph, given) or _of_terms(reader.terms_of_losses(), bool(losses))
    obstacles = list(reader.rows.where_they_meet(reader.scaling, is_synchronised))
    if weight.count and reader.may_leave_out_rows(weight.count):
        obstacles.append(f"a run whose count is 0 is left out, even if its sum is not 0. {_RECIPE}")
    if weight.source == "loss" and reader.distortions:
        obstacles.append(
            f"`{reader.distortions[0]}` changes each replica's count, not their sum. {_RECIPE}"
        )
    if unclear := reader.rows.unclear_feed:
        weight = replace(weight, text=f"{weight.text}; the batch is the first -1 of `{unclear}`")
    return replace(
        weight,
        seeds=tuple(seed for seed, _ in losses),
        reads_means=any(op.backward for var in reader.rows.pooled for op in var.readers),
        uses_collectives=any(op.is_static_collective for op in reader.batch.ops),
        obstacles=tuple(dict.fromkeys((*weight.obstacles, *obstacles))),
    )


def _as_given(graph: Graph, given: Any) -> Weight | None:
    if (var := graph.find(given)) is None:
        if hasattr(given, "block"):
            raise TranspileError(
                "weight is not a value of the main program. Build it under the same program_guard, "
                "before minimize(), and pass the program that it belongs to, not a clone of it."
            )
        with checking_arguments():
            number = choose_weight(given)
        return None if number is None else Weight("given", f"{number:g}, as given", number=number)
    type_ = graph.type_of(var)
    if type_ is None or not set(type_.shape) <= {1, -1} or "complex" in type_.dtype:
        raise TranspileError(f"weight must be one real number, not {type_}. Pass its sum.")
    return Weight("given", "the given value of the program", Count(var, value=var))


def _of_terms(terms: frozenset[_Term], has_loss: bool) -> Weight:
    all_powers = {each.powers for each in terms}
    counts = {count for powers in all_powers for count, _ in powers}
    if has_loss and all_powers <= {frozenset({(_SHARED, -1)})}:
        return Weight("none", "1 for every run, as this loss needs")
    if len(all_powers) == 1 and _is_count(_inverse(next(iter(all_powers)))):
        [count] = counts
        text = "the count that divides the loss" if count.value else "the size of the loss's mean"
        return Weight("loss", text, count)
    # Where a value comes from says more than the op that could not use it.
    if found := [(not isinstance(c.key, Var), c.objection) for c in counts if c.objection]:
        reason = min(found)[1]
    elif counts:
        reason = f"the loss's terms are not all divided by one count. {_RECIPE}"
    elif has_loss:
        reason = "the loss is a plain sum, and the job takes its mean over replicas. Use a mean."
    else:
        reason = "the backward pass begins at no loss. Pass weight=."
    return Weight("none", "1 for every run", obstacles=(reason,))


class _Reader:
    def __init__(self, graph: Graph, losses: list[tuple[Op, Var]]) -> None:
        self._graph, self._losses, self.batch = graph, losses, Batch(graph, losses)
        self.rows, self.scaling, self.distortions = Rows(graph, self.batch), set[Op](), list[str]()
        self._counted: dict[Count, set[Var]] = {}  # the factors of what is summed for each
        self._values: dict[tuple[Var, Op | None], _Value] = {}  # with the op that has written it
        steps: dict[Op, Arithmetic | None] = {}
        wanted = {loss.maker_before(seed.index) for seed, loss in losses}
        for op in reversed(self.batch.ops):
            if op in wanted and not self.batch.data.isdisjoint(op.outputs):
                steps[op] = step = arithmetic.read_arithmetic(graph, op)
                wanted.update(var.maker_before(op.index) for var in (step.operands if step else ()))
        data = self.batch.data
        self._combining = [op for op in steps if sum(var in data for var in op.inputs) > 1]
        for op, step in reversed(steps.items()):
            value = step and self._evaluate(op, step)
            if value:
                self._values.update(((var, op), value) for var in op.outputs)

    def terms_of_losses(self) -> frozenset[_Term]:
        values = (self._value(loss, seed.index) for seed, loss in self._losses)
        return frozenset(term for value in values for term in value.terms)

    def may_leave_out_rows(self, count: Count) -> bool:
        """Unless the rows are multiplied by what is counted, their sum need not be 0 with it."""
        if not (counted := self._counted.get(count, set()) & self.batch.data):
            return False
        end = len(self._graph.ops)
        selectors = (arithmetic.selectors(self._graph, op) for op in self._combining)
        masks = {self._identity(var, end) for var in set[Var]().union(*selectors)}
        return not any(
            self._identity(var, end) in masks or arithmetic.marks_ignored_labels(var)
            for var in counted
        )

    def _value(self, var: Var, index: int) -> _Value:
        maker = var.maker_before(index)
        if var not in self.batch.data:
            return _CONSTANT
        if (value := self._values.get((var, maker))) is None:
            has_rows = not self.batch.is_scalar(var) and var not in self.rows.pooled
            value = _ROWS if has_rows else self._unknown(var, maker)
        if value.factor is None and self.batch.is_scalar(var):
            rest = _no_count((var,), "the rest of it")  # named only if nothing else is
            return value._replace(factor=frozenset({(rest, 1)}))
        return value

    def _unknown(self, var: Var, maker: Op | None) -> _Value:
        count = _no_count(var, f"`{maker.type}`" if maker else f"the feed `{var.name}`")
        if not (is_scalar := self.batch.is_scalar(var)):
            count = replace(count, objection=sees_own_rows(self.rows.pooled[var]))
        powers = frozenset({(count, 1)})
        return _Value(frozenset({_Term(True, powers)}), powers if is_scalar else None)

    def _evaluate(self, op: Op, step: Arithmetic) -> _Value | None:
        """None if the result is to be taken as it comes."""
        values = [self._value(var, op.index) for var in step.operands]
        data = [each for each in values if each != _CONSTANT]
        result, are_counts = op.outputs[0], all(_is_count(each.factor) for each in data)
        if (
            len(data) == 1
            and are_counts
            and data[0] != _counting(_SHARED)
            and arithmetic.distorts(self._graph, op)
        ):
            self.distortions.append(op.type)
            return _counting(Count(result, result))
        match step.does:
            case Does.SIZE:
                return self._size(step, result)
            case Does.DIVIDED_SUM:
                assert step.divisor
                key = tuple(self._identity(var, op.index) for var in step.operands)
                return _Value(frozenset({_Term(True, frozenset({(Count(key, step.divisor), -1)}))}))
            case _ if not data:
                return _CONSTANT
            case Does.MEAN_OVER_RANKS:
                return _counting(_SHARED) if are_counts else None
            case Does.COPY:
                return data[0]
            case Does.SUM | Does.MEAN:
                return self._reduce(op, step, data[0])
            case Does.COMPARE:  # as in c + (c == 0)
                is_guard = len(data) == 1 and arithmetic.largest_constant(self._graph, op) <= 1
                return _CONSTANT if are_counts and is_guard else None
            case Does.FLOOR:  # of a count, or as in where(c > 0, s / c, 0)
                is_guard = are_counts or (arithmetic.chooses(op) and self.batch.is_scalar(result))
                return data[0] if is_guard and len(data) == 1 else None
            case Does.ADD if len(data) == 1:
                return data[0]
            case Does.ADD if all(each == _counting(_SHARED) for each in data):
                return data[0]
            case Does.ADD if are_counts and self.batch.is_scalar(result):
                return _counting(Count(frozenset(each.factor for each in data), result))
            case Does.ADD:
                terms = frozenset(term for each in data for term in each.terms)
                return _Value(terms) if len(terms) <= _MAX_TERMS else None
            case Does.INVERT:
                return self._multiply(op, _CONSTANT, self._invert(op, data[0]))
            case Does.DIVIDE:
                return self._multiply(op, values[0], self._invert(op, values[1]))
        return data[0] if len(data) == 1 else self._multiply(op, *data[:2])

    def _size(self, step: Arithmetic, result: Var) -> _Value:
        [var] = step.operands
        if set(self.batch.open_axes(var) or [0]).isdisjoint(step.axes):
            return _CONSTANT
        return _counting(Count(self.batch.size_of(var, step.axes), result))

    def _reduce(self, op: Op, step: Arithmetic, value: _Value) -> _Value:
        [var], [result] = step.operands, op.outputs
        if self.batch.is_scalar(var) or not self.batch.spans_batch(var, step.axes):
            return value
        is_mean = step.does is Does.MEAN
        over = frozenset(
            {(Count(self.batch.size_of(var, step.axes), sized=var), -1)} if is_mean else ()
        )
        if self.batch.is_scalar(result) and var not in self.batch.differentiated:
            count = Count(self._identity(var, op.index), result, var if is_mean else None)
            self._counted[count] = arithmetic.factors_of(self._graph, var, op.index)
            return _Value(frozenset(), _product([(count, 1)], over))
        summed = (_Term(True, _product(t.powers, () if t.is_summed else over)) for t in value.terms)
        return _Value(frozenset(summed))

    def _invert(self, op: Op, value: _Value) -> _Value:
        if value.factor is not None:
            return _Value(_scaled(value.terms, _unusable(op)), _inverse(value.factor))
        # Such as a count for each class.
        return _Value(_scaled(_ROWS.terms, _unusable(op))) if _has_sum(value) else _ROWS

    def _multiply(self, op: Op, left: _Value, right: _Value) -> _Value:
        if left.factor is None and right.factor is None:
            if _has_sum(left) or _has_sum(right):
                return _Value(_scaled(left.terms | right.terms, _unusable(op)))
            # Only what scales all of one side is a factor of the product.
            sides = (next(iter(v.terms)).powers for v in (left, right) if len(v.terms) == 1)
            return _Value(frozenset({_Term(False, _product(*sides))}))
        if any(_is_count(each.factor and _inverse(each.factor)) for each in (left, right)):
            self.scaling.add(op)
        terms = frozenset[_Term]()
        for one, other in ((left, right), (right, left)):
            terms |= _scaled(one.terms, other.factor) if other.factor is not None else set()
        if left.factor is None or right.factor is None:
            return _Value(terms)
        factor = _product(left.factor, right.factor)
        if self.batch.is_scalar(op.outputs[0]):
            return _Value(terms, factor)
        return _Value(frozenset({_Term(False, factor)}))  # a constant for each row

    def _identity(self, var: Var, index: int, depth: int = _DEPTH_COMPARED) -> Hashable:
        """Equal for tensors that are computed alike, such as two masks from one label."""
        if not (depth and (op := var.maker_before(index))):
            return var
        if (numbers := arithmetic.numbers_of(self._graph, op)) is not None:
            return numbers, *(self._identity(each, op.index, depth - 1) for each in op.inputs)
        step = arithmetic.read_arithmetic(self._graph, op)
        if step and step.does is Does.COPY:
            return self._identity(step.operands[0], op.index, depth - 1)
        return var


def _has_sum(value: _Value) -> bool:
    return any(term.is_summed for term in value.terms)


def _unusable(op: Op) -> _Powers:
    return frozenset({(_no_count(op, f"`{op.type}`"), 1)})


def _no_count(key: Hashable, origin: str) -> Count:
    text = f"the loss has a factor or a part from {origin} that is no count and no mean."
    text += " If the loss is a sum over a count, pass that as weight=."
    return Count(key, objection=text)
