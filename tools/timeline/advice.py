"""Puts a breakdown into words."""

from collections.abc import Iterator

from .breakdown import Breakdown

# Less than this part of a step is not worth a change.
_WORTH = 0.05
_FEWEST_STEPS = 10


def ms(microseconds: float) -> str:
    value = max(microseconds, 0) / 1000
    return f"{value:,.{2 if value < 10 else 1}f} ms"


def summary(program: Breakdown) -> str:
    mean = program.mean
    return (
        f"A step takes {ms(mean.step)}: {ms(mean.compute)} of compute, {ms(mean.between)} between "
        f"steps, {ms(mean.exposed)} of exposed communication and {ms(mean.waiting)} of waiting for "
        f"other ranks. {ms(mean.hidden)} more of communication is hidden."
    )


def slowest(program: Breakdown) -> str | None:
    if not (rank := program.straggler):
        return None
    return (
        f"The slowest rank is rank {rank.rank}, by {ms(rank.lag)} in a typical step and "
        f"{ms(rank.mean_lag)} on average."
    )


def changes(program: Breakdown) -> list[str]:
    """The one that would save the most comes first."""
    if not program.has_every_rank:
        return [
            "Add the missing ranks' files. Without them, a late rank looks like a slow network."
        ]
    if program.steps < _FEWEST_STEPS:
        return [f"Record more steps: fewer than {_FEWEST_STEPS} are too few to judge by."]
    found = sorted(_changes(program), reverse=True)
    worth = [text for saving, text in found if saving > _WORTH * program.mean.step]
    return worth or ["Nothing in the communication: the step's time goes into computing."]


def _changes(program: Breakdown) -> Iterator[tuple[float, str]]:
    mean, lag = program.mean, 0.0
    if rank := program.straggler:
        lag = rank.mean_lag
        how = "at every step" if rank.lag > lag / 2 else "now and then"
        where = (
            "between steps. Look at its data loading, logging, evaluating and saving"
            if rank.is_between_steps
            else "inside the program. Look for larger batches or longer sequences there, a slower "
            "processor, or other work on its cores"
        )
        yield lag, f"Speed up rank {rank.rank}. It holds up the others {how}, {where}."
    yield (
        mean.waiting - lag,
        f"Even out the steps: the ranks take turns at being late, which costs {ms(mean.waiting)}. "
        "Give them batches of like cost, and cores of their own.",
    )
    # Paddle's own work at the start of exe.run is in this too, so a small share means nothing.
    between = min(shares.between for shares in program.ranks.values())
    if between > mean.step / 3:
        yield (
            between,
            f"Every rank spends {ms(between)} or more between steps. Load the next batch "
            "meanwhile, as a DataLoader with workers does. Paddle's own work in each exe.run "
            "counts here too: a larger batch spreads it.",
        )
    yield mean.exposed, f"Cut the {ms(mean.exposed)} of exposed communication. {_remedy(program)}"


def _remedy(program: Breakdown) -> str:
    buckets = [each for each in program.transfers if each.bucket >= 0]
    rewriter = program.term("rewriter ")
    is_packed = program.term("compression=") or rewriter == "OneBitAdam"
    if rewriter == "LocalSGD":
        return "Raise k_steps" + ("." if is_packed else ', or add compression="int8".')
    if rewriter == "ShardedOptimizer":
        return "Raise accumulate_steps, or the batch size."
    if len(buckets) > 1 and max(each.nbytes for each in buckets) < 64 << 10:
        return "The buckets are so small that latency counts: raise bucket_bytes."
    if len(buckets) == 1 and len(buckets[0].parameters) > 2 and buckets[0].nbytes > 1 << 20:
        return "A single bucket cannot travel during the backward pass: lower bucket_bytes."
    if any(name in program.term("backend ") for name in ("gloo", "libfabric")) and not is_packed:
        return (
            'Try compression="fp16" or "int8", then accumulate_steps or LocalSGD. If the ranks '
            'share a machine, give them one address and backend="auto".'
        )
    return "Send less often, with accumulate_steps, a larger batch or LocalSGD."
