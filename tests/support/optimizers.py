"""Ways to update, by name."""

from paddle import incubate, nn, optimizer, regularizer
from paddle.optimizer import lr


class OwnNormClip(nn.ClipGradByNorm):
    """Norm clipping from plain ops, as a user might write it. Paddle's op has no float64."""

    def _pir_clip(self, params_grads):
        return [
            (parameter, gradient / (gradient.square().sum().sqrt() / self.clip_norm).clip(min=1))
            for parameter, gradient in params_grads
        ]


OPTIMIZERS = {
    "sgd": lambda: optimizer.SGD(0.05),
    "momentum": lambda: optimizer.Momentum(0.02),
    "nesterov": lambda: optimizer.Momentum(0.02, use_nesterov=True),
    "adadelta": lambda: optimizer.Adadelta(1.0),
    "adagrad": lambda: optimizer.Adagrad(0.05),
    "adam": lambda: optimizer.Adam(0.01),
    "amsgrad": lambda: optimizer.Adam(0.01, amsgrad=True),
    "adamax": lambda: optimizer.Adamax(0.01),
    "adamw": lambda: optimizer.AdamW(0.01, weight_decay=0.1),
    "asgd": lambda: optimizer.ASGD(0.05, batch_num=3),
    "lamb": lambda: optimizer.Lamb(0.01),
    "lars": lambda: incubate.optimizer.LarsMomentumOptimizer(2.0, momentum=0.9),
    "nadam": lambda: optimizer.NAdam(0.01),
    "radam": lambda: optimizer.RAdam(0.01),
    "rmsprop": lambda: optimizer.RMSProp(0.01, momentum=0.5, centered=True),
    "rprop": lambda: optimizer.Rprop(0.01),
    "merged_adam": lambda: optimizer.Adam(0.01, use_multi_tensor=True),
    "merged_momentum": lambda: optimizer.Momentum(0.02, use_multi_tensor=True),
    "norm_clip": lambda: optimizer.SGD(0.5, grad_clip=nn.ClipGradByNorm(0.1)),
    "own_norm_clip": lambda: optimizer.SGD(0.5, grad_clip=OwnNormClip(0.1)),
    "global_clip": lambda: optimizer.SGD(0.5, grad_clip=nn.ClipGradByGlobalNorm(0.1)),
    "l1_decay": lambda: optimizer.SGD(0.05, weight_decay=regularizer.L1Decay(0.01)),
    "l2_decay": lambda: optimizer.Momentum(0.02, weight_decay=0.1),
    "step_scheduler": lambda: optimizer.Momentum(lr.StepDecay(0.05, 3, 0.5)),
    "everything": lambda: optimizer.Adam(
        lr.LinearWarmup(lr.CosineAnnealingDecay(0.01, 15), 5, 0.001, 0.01),
        weight_decay=0.01,
        grad_clip=nn.ClipGradByGlobalNorm(0.1),
    ),
}
