"""What one process, with neither fleet nor us, computes on the whole batches of the scripts."""

import numpy as np
import paddle
from jobs.fleet.scripts import zoo

exe = paddle.static.Executor(paddle.CPUPlace())


def start():
    paddle.seed(1)
    exe.run(paddle.static.default_startup_program())
    return paddle.static.default_main_program()


def classifier(folder):
    _, loss, _ = zoo.classifier()
    optimizer = zoo.classifier_optimizer()
    optimizer.minimize(loss)
    evaluate = paddle.static.Program()
    with paddle.static.program_guard(evaluate, paddle.static.Program()):
        scores, _, accuracy = zoo.classifier()
    main = start()
    zoo.load_pretrained(main)
    accuracies = []
    for step in range(zoo.STEPS):
        exe.run(feed=zoo.images(step))
        optimizer._learning_rate.step()
        accuracies += exe.run(evaluate, feed=zoo.images(100 + step), fetch_list=[accuracy])
    results = {"weights": zoo.weights(main), "accuracies": accuracies}
    [results["scores"]] = exe.run(evaluate, feed=zoo.images(0), fetch_list=[scores])

    zoo.load_pretrained(main)
    paddle.static.load_vars(exe, f"{folder}/persistables", main, predicate=lambda v: v.persistable)
    results["loaded"] = zoo.weights(main)
    with paddle.static.scope_guard(paddle.static.Scope()):
        model, [name], outputs = paddle.static.load_inference_model(
            f"{folder}/inference/model", exe
        )
        [results["served"]] = exe.run(model, {name: zoo.images(0)["image"]}, outputs)
    return results


def recommender(_):
    paddle.seed(1)
    zoo.recommender_optimizer().minimize(zoo.recommender()[1])
    main = start()
    before = zoo.weights(main)
    for step in range(zoo.STEPS):
        exe.run(feed=zoo.clicks(step))
    return {"before": before, "weights": zoo.weights(main)}


def transformer(_):
    paddle.seed(1)
    zoo.transformer_optimizer().minimize(zoo.transformer()[0])
    main = start()
    for step in range(0, zoo.STEPS, 2):
        if zoo.is_old() and step + 1 == zoo.OVERFLOWING_STEP:
            continue
        runs = [zoo.sentences(run, overflow=False) for run in (step, step + 1)]
        exe.run(feed={name: np.concatenate([run[name] for run in runs]) for name in runs[0]})
    return {"weights": zoo.weights(main)}


def all_of(saved):
    """`saved` is the folder with what the classifier saved."""
    results = {}
    for oracle in (classifier, recommender, transformer):
        programs = paddle.static.program_guard(paddle.static.Program(), paddle.static.Program())
        scope = paddle.static.scope_guard(paddle.static.Scope())
        with programs, scope, paddle.utils.unique_name.guard():
            results[oracle.__name__] = oracle(saved)
    return results
