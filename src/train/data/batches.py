"""Megatron's datasets, cut into this rank's micro-batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.datasets.utils import get_blend_from_list
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from train.data import builtin
from train.job import Job
from train.run_folder import RunFolder


@dataclass(frozen=True)
class _Vocabulary:
    """All that Megatron's datasets ask of a tokenizer."""

    vocab_size: int

    @property
    def eod(self) -> int:
        return self.vocab_size - 1

    @property
    def unique_identifiers(self) -> dict[str, int]:
        return {"vocab_size": self.vocab_size}


def build_datasets(job: Job, folder: RunFolder) -> tuple[Dataset[Any], Dataset[Any]]:
    """For training and for validation."""
    config, data = job.config, job.config.data
    paths = None if data.mock else [str(item) for item in data.paths] or [builtin.dataset_prefix()]
    dataset_config = GPTDatasetConfig(
        random_seed=config.seed,
        sequence_length=job.seq_length,
        blend=get_blend_from_list(paths),
        split=None if data.mock else data.split,
        path_to_cache=None if data.mock else data.cache_dir or str(folder.path / "data_cache"),
        tokenizer=_Vocabulary(config.model.vocab_size),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    sizes = [steps * job.global_batch_size for steps in (config.steps, config.validation.batches, 0)]
    kind = MockGPTDataset if data.mock else GPTDataset
    training, validation, _ = BlendedMegatronDatasetBuilder(kind, sizes, lambda: True, dataset_config).build()
    return training, validation


class Batches:
    """Global batch `i` is the same samples under any layout, so the step is all the state there is."""

    def __init__(self, job: Job, dataset: Dataset[Any], device: torch.device, workers: int) -> None:
        self._job, self._dataset, self._device, self._workers = job, dataset, device, workers
        self._next_index = -1
        self._loaded: Iterator[dict[str, Tensor]] = iter(())

    def get(self, index: int) -> list[dict[str, Tensor]]:
        if index != self._next_index:
            loader = DataLoader(
                self._dataset,
                batch_sampler=self._samples_from(index),
                num_workers=self._workers,
                pin_memory=self._job.on_gpu,
                generator=torch.Generator(),  # Keeps the loader from drawing on the model's random stream.
            )
            self._loaded = iter(loader)
        self._next_index = index + 1
        loaded = next(self._loaded)
        shares = {name: _context_share(t.to(self._device, non_blocking=True)) for name, t in loaded.items()}
        pieces = zip(*(share.split(self._job.micro_batch_size) for share in shares.values()), strict=True)
        return [dict(zip(shares, piece, strict=True)) for piece in pieces]

    def _samples_from(self, first: int) -> Iterator[list[int]]:
        job, rank = self._job, parallel_state.get_data_parallel_rank()
        by_rank = torch.arange(job.global_batch_size).view(-1, job.data_parallel_size, job.micro_batch_size)
        mine, length = by_rank[:, rank].flatten(), len(self._dataset)  # type: ignore[arg-type]
        for index in range(first, max(job.config.steps, job.config.validation.batches)):
            yield ((mine + index * job.global_batch_size) % length).tolist()


def _context_share(tokens: Tensor) -> Tensor:
    """A context-parallel rank takes one piece from the front and its mirror from the back."""
    ranks, rank = parallel_state.get_context_parallel_world_size(), parallel_state.get_context_parallel_rank()
    if ranks == 1:
        return tokens
    pieces = tokens.chunk(2 * ranks, dim=1)
    return torch.cat([pieces[rank], pieces[-1 - rank]], dim=1)
