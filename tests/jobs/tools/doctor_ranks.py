"""A job for test_doctor.py."""

from training import Training, bits


def train():
    return bits(Training().transpile().start().train(range(2)).parameters())
