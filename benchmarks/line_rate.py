"""An allreduce on the 1 Gbit link: how well it fills it, and what more ranks a host add."""

from statistics import median

from link import BYTES_A_SECOND, can_make_link, slow_link
from pair import Pair, verdict

NBYTES = 16 << 20


def measure(rounds: int) -> None:
    if not can_make_link("line rate"):
        return
    seconds, sent = {}, {}
    with slow_link() as (left, right):
        for each in (1, 2):
            with Pair("ours", [left] * each + [right] * each) as job:
                job.ask("all_reduce", NBYTES, 1)
                before = job.ask("sent")
                times = [max(job.ask("all_reduce", NBYTES, 2)) for _ in range(rounds)]
                after = job.ask("sent")
                if each == 1:
                    asks = (job.ask("exchange", left.address, 7000, NBYTES) for _ in range(rounds))
                    bare = median(map(max, asks))
            seconds[each] = median(times)
            sent[each] = (after[0] + after[-1] - before[0] - before[-1]) / (2 * 3 * rounds)

    print(f"\n{'1 Gbit, allreduce of 16 MiB':30}{'ms':>8}{'of the line':>13}{'MB a host':>11}")
    share = {each: NBYTES / seconds[each] / BYTES_A_SECOND for each in seconds}
    for each in seconds:
        figures = f"{1000 * seconds[each]:8.1f}{share[each]:13.1%}{sent[each] / 1e6:11.2f}"
        print(f"  {f'2 hosts x {each}':28}{figures}")
    print(f"  {'bare TCP':28}{1000 * bare:8.1f}{NBYTES / bare / BYTES_A_SECOND:13.1%}")
    verdict(f"at least 90% of the line rate: {share[1]:.1%}", share[1] >= 0.9)
    ratio = sent[2] / sent[1]
    verdict(f"2 x 2 sends at most 1.05x the bytes of 2 x 1: {ratio:.3f}", ratio <= 1.05)
