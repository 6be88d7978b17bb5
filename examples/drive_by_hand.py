"""The engine, one step at a time."""

from omni_core import Engine, ImageRequest

with Engine("google/ddpm-cifar10-32", max_num_seqs=2) as engine:
    engine.add([ImageRequest(request_id=name, num_inference_steps=3) for name in ("a", "b", "c")])
    engine.step()
    print(len(engine.scheduler.running), "running,", len(engine.scheduler.waiting), "waiting")
    engine.abort("b")
    while engine.has_unfinished():
        for result in engine.step():
            print(result.request_id, result.finish_reason)
