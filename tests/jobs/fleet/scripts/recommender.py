"""In the manner of PaddleRec."""

import os

import numpy as np
import paddle
import zoo
from paddle.distributed import fleet

from paddle_collective.transpiler import patch_fleet

patch_fleet()

os.environ["PADDLE_WITH_GLOO"] = "1"
paddle.enable_static()
paddle.seed(1)
fleet.init(is_collective=True, strategy=fleet.DistributedStrategy())
rank, ranks = fleet.worker_index(), fleet.worker_num()

chances, loss, counters = zoo.recommender()
fleet.distributed_optimizer(zoo.recommender_optimizer())
fleet.minimize(loss)

exe = paddle.static.Executor(paddle.CPUPlace())
exe.run(paddle.static.default_startup_program())
fleet.init_worker()
seen, sums = [], 0
for step in range(zoo.STEPS):
    feed = zoo.share(zoo.clicks(step), rank, ranks)
    own, *counts = exe.run(feed=feed, fetch_list=[chances, *counters])
    seen.append(own)
    sums += np.array(counts)
# In PIR, Paddle's counters hold only the last batch.
auc = fleet.metrics.auc(*counters if zoo.is_old() else sums)
fleet.stop_worker()
zoo.report(rank, weights=zoo.weights(paddle.static.default_main_program()), seen=seen, auc=auc)
