"""In the manner of PaddleNLP. Paddle has amp and recompute only for legacy programs."""

import paddle
import zoo
from paddle.distributed import fleet

from paddle_collective.transpiler import patch_fleet

patch_fleet()

paddle.enable_static()
fleet.init(is_collective=True)
rank, ranks = fleet.worker_index(), fleet.worker_num()
paddle.seed(1 + rank)
is_old = zoo.is_old()

loss, layers = zoo.transformer()
strategy = fleet.DistributedStrategy()
strategy.gradient_merge = True
strategy.gradient_merge_configs = {"k_steps": 2, "avg": True}
if is_old:
    strategy.amp = strategy.recompute = True
    strategy.amp_configs = {"init_loss_scaling": 1024, "decr_every_n_nan_or_inf": 1}
    strategy.recompute_configs = {"checkpoints": [layer.name for layer in layers]}
optimizer = fleet.distributed_optimizer(zoo.transformer_optimizer(), strategy)
optimizer.minimize(loss)

main = paddle.static.default_main_program()
exe = paddle.static.Executor(paddle.CPUPlace())
exe.run(paddle.static.default_startup_program())
history, scales = [], []
for step in range(zoo.STEPS):
    feed = zoo.share(zoo.sentences(step, overflow=is_old), rank, ranks)
    scales += exe.run(feed=feed, fetch_list=[optimizer.get_loss_scaling()] if is_old else [])
    history.append(zoo.weights(main))
zoo.report(rank, history=history, scales=scales, program=str(main))
