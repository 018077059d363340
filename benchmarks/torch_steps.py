"""The same training steps in PyTorch, with DistributedDataParallel."""

import os
from collections.abc import Callable

import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from workloads import CLASSES, WARMUP_STEPS, Workload


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(
            _convolution(inputs, outputs, 3, stride),
            nn.ReLU(),
            _convolution(outputs, outputs, 3, 1),
        )
        self.shortcut = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu(self.path(x) + self.shortcut(x))


def _resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        *(_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *map(_Residual, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASSES)),
    )


def step(workload: Workload, rank: int, variant: str) -> Callable[[], object]:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    network = workload.network(nn, _resnet18, batch_first=True)
    if variant != "alone":
        if not distributed.is_initialized():
            store = f"file://{os.environ['BENCH_FOLDER']}/store"
            distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        # With its default buckets, PowerSGD's hook ended in a broken Gloo connection.
        one_bucket = {"bucket_cap_mb": 1024} if variant == "compression=powersgd" else {}
        network = nn.parallel.DistributedDataParallel(
            network, gradient_as_bucket_view=True, **one_bucket
        )
    if variant == "compression=fp16":
        network.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if variant == "compression=powersgd":
        state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=WARMUP_STEPS)
        network.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    if workload.optimizer == "Adam":
        optimizer = torch.optim.Adam(network.parameters(), lr=0.001, fused=True)
    else:
        optimizer = torch.optim.SGD(network.parameters(), lr=0.001, momentum=0.9, fused=True)
    x, y = map(torch.from_numpy, workload.batch_for(rank).values())

    def run() -> float:
        loss = nn.functional.cross_entropy(network(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return run
