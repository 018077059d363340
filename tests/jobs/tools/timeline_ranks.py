"""Ranks for test_timeline.py."""

import time

import models
import paddle
from paddle import nn
from training import Training

ODD_NAME = '</script>"<b>\\'


def model():
    first = nn.Linear(8, 512, weight_attr=paddle.ParamAttr(ODD_NAME))
    layers = first, nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, models.CLASSES)
    return models.classify(nn.Sequential(*layers)(models.x()))


def train(steps, slow_rank=None, **options):
    training = Training(model).transpile(**options).start()
    for step in range(steps):
        if training.rank == slow_rank:
            time.sleep(0.02)
        training.train([step])
        if step == 20:
            print("training", flush=True)
