"""In the manner of PaddleClas. It imports some names before the patch."""

import paddle
import zoo
from paddle.distributed import all_reduce, fleet
from paddle.distributed.fleet import barrier_worker, distributed_optimizer, save_persistables

from paddle_collective.transpiler import patch_fleet

patch_fleet()

paddle.enable_static()
fleet.init(is_collective=True)
rank, ranks = fleet.worker_index(), fleet.worker_num()
startup, train, evaluate = (paddle.static.Program() for _ in range(3))

with paddle.static.program_guard(train, startup):
    _, loss, _ = zoo.classifier()
    build_strategy = paddle.static.BuildStrategy()
    build_strategy.fuse_bn_act_ops = True
    build_strategy.fuse_elewise_add_act_ops = True
    strategy = fleet.DistributedStrategy()
    strategy.build_strategy = build_strategy
    strategy.nccl_comm_num = 1
    strategy.fuse_grad_size_in_MB = 16
    optimizer = zoo.classifier_optimizer()
    distributed_optimizer(optimizer, strategy=strategy).minimize(loss)

with paddle.static.program_guard(evaluate, startup):
    scores, _, accuracy = zoo.classifier()
    all_reduce(accuracy)
    accuracy = accuracy / paddle.distributed.get_world_size()

exe = paddle.static.Executor(paddle.CPUPlace())
exe.run(startup)
zoo.load_pretrained(train)
accuracies = []
for step in range(zoo.STEPS):
    exe.run(train, feed=zoo.share(zoo.images(step), rank, ranks), fetch_list=[loss])
    optimizer._learning_rate.step()
    held_out = zoo.share(zoo.images(100 + step), rank, ranks)
    accuracies += exe.run(evaluate, feed=held_out, fetch_list=[accuracy])

save_persistables(exe, "persistables", train)
if fleet.is_first_worker():
    fleet.save_inference_model(exe, "inference", ["image"], [scores], evaluate)
barrier_worker()
zoo.report(rank, weights=zoo.weights(train), accuracies=accuracies)
