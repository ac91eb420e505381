"""What belongs to one rank and has no meaning under another layout: random streams and FP8 scales."""

import random
from typing import Any

import numpy as np
import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from torch import Tensor

from train.job import Job
from train_models.upstream import checkpoint as upstream


def carries_over(saved: Job, job: Job) -> bool:
    def facts(each: Job) -> tuple[Any, ...]:
        layout = (each.gpus, each.config.parallel, each.stages, each.on_gpu)
        return (*layout, each.precision, each.emulated, each.config.seed)

    return facts(saved) == facts(job)


def _emulated_scales(chunk: Any) -> list[Tensor]:
    maxima = getattr(chunk, "amax_history", None)
    return [maxima.history, maxima.pending, maxima.multipliers] if maxima else []


def capture(chunks: list[Any]) -> dict[str, Any]:
    tracked = get_cuda_rng_tracker().get_states()
    kind, key, *position = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(key).tolist(), *position),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(),
        # Under CUDA graphs the tracker holds generators instead of their states.
        "tracker": {n: s.clone() if isinstance(s, Tensor) else s.get_state() for n, s in tracked.items()},
        "scales": [upstream.delayed_scales(chunk) for chunk in chunks],
        "emulated_scales": [[t.to("cpu", copy=True) for t in _emulated_scales(chunk)] for chunk in chunks],
    }


def restore(chunks: list[Any], saved: dict[str, Any]) -> None:
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"])
    torch.cuda.set_rng_state(saved["cuda"])
    tracker = get_cuda_rng_tracker()
    streams = tracker.get_states()
    for name in streams.keys() & saved["tracker"].keys():
        state = saved["tracker"][name]
        streams[name] = state if isinstance(streams[name], Tensor) else streams[name].set_state(state)
    tracker.set_states(streams)
    for chunk, scales, emulated in zip(chunks, saved["scales"], saved["emulated_scales"], strict=True):
        upstream.restore_delayed_scales(chunk, scales)
        for tensor, value in zip(_emulated_scales(chunk), emulated, strict=False):
            if tensor.shape == value.shape:
                tensor.copy_(value)
