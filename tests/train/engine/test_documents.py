"""Document masking: a packed row gives each document the loss that it has alone."""

from pathlib import Path

import numpy as np
import pytest

from support import hugging_face as hf
from support.quick_configs import composed, errors
from support.ranks import on_ranks, train_in_forks
from train.storage.run_folder import RunFolder

SMALL = ("hw=cpu", "seq_length=32", "global_batch_size=4", "micro_batch_size=2", "steps=2",
         "data.split=80,20",
         "model.num_layers=2", "model.hidden_size=32", "model.ffn_hidden_size=32", "model.vocab_size=2048",
         "model.num_attention_heads=4", "model.num_query_groups=1", "model.init_method_std=0.3",
         "model.mtp_num_layers=1", "validation.batches=1", "logger=none", "checkpoint.every=0")  # fmt: skip
MASKED = (*SMALL, "data.paths=text", "data.mask_documents=true")
ON_A_GPU = ("model=qwen3_0p6b", "model.num_layers=2", "model.mtp_num_layers=1", "seq_length=512", "steps=8",
            "global_batch_size=4", "micro_batch_size=2", "data.mask_documents=true", "checkpoint.every=0",
            "data.tokenizer=bytes")  # fmt: skip


@pytest.fixture
def documents():
    """Of 1 to 45 tokens. No token comes twice, so each tells its document."""
    lengths = np.random.default_rng(0).integers(1, 46, 60)
    found = np.split(np.arange(lengths.sum()), lengths.cumsum()[:-1])
    hf.write_tokens(Path("text").absolute(), found)
    return found


def packed_and_alone(job, path):
    """Each token's loss, the sum of MTP's, and where the documents start."""
    from dataclasses import replace

    import torch
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

    from train.engine.build import build_model
    from train.engine.data.batches import Batches, build_datasets
    from train.job import Job
    from train.tasks.next_token import next_token_loss

    def mean_mtp_loss():
        loss = float(MTPLossLoggingHelper.tracker["loss_values"].sum())
        MTPLossLoggingHelper.clean_metrics_in_tracker()
        return loss

    unmasked = Job(replace(job.config, data=replace(job.config.data, mask_documents=False)))
    (model,), (plain,) = build_model(job), build_model(unmasked)
    batch = Batches(job, build_datasets(job, RunFolder(path))[0], torch.device("cpu"), 0).get(0)[0]
    lengths = batch["cu_seqlens"].diff().tolist()
    packed = next_token_loss(job)(iter([batch]), model)[0].flatten().tolist()
    mtp, alone = [mean_mtp_loss() * sum(length - 1 for length in lengths), 0.0], []
    for tokens, labels in zip(
        *(batch[n].view(1, -1).split(lengths, 1) for n in ("tokens", "labels")), strict=True
    ):
        alone += plain(tokens, torch.arange(tokens.numel())[None], None, labels=labels).flatten().tolist()
        mtp[1] += mean_mtp_loss() * (tokens.numel() - 1)
    return packed, alone, mtp, batch["tokens"].tolist(), batch["position_ids"].tolist()


def test_a_packed_row_gives_each_document_the_loss_that_it_has_alone(documents, tmp_path):
    [(packed, alone, mtp, tokens, positions)] = on_ranks(MASKED, packed_and_alone, tmp_path)

    firsts = {document[0] for document in documents}
    assert packed == pytest.approx(alone, rel=1e-4) and mtp[0] == pytest.approx(mtp[1], rel=1e-4)
    assert sum(token in firsts for row in tokens for token in row[1:]) >= 2
    for row, places in zip(tokens, positions, strict=True):
        assert [place == 0 for place in places[1:]] == [token in firsts for token in row[1:]]


@pytest.mark.parametrize("axes", [("parallel.cp=2", "parallel.pp=2"), ("parallel.tp=2",)])
def test_masking_trains_alike_under_each_kind_of_parallelism(axes, documents, tmp_path):
    longer = (*MASKED, "phases=[{steps:1},{steps:1,seq_length:64}]")
    split = (*axes, "++megatron.recompute_granularity=selective")

    expected = train_in_forks(tmp_path / "one", *longer)
    records = train_in_forks(tmp_path / "four", *longer, *split)

    for name in ("loss", "grad_norm", "mtp_loss"):
        assert [each[name] for each in records] == pytest.approx([each[name] for each in expected], rel=1e-4)
    assert records[-1]["val_loss"] == pytest.approx(expected[-1]["val_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("model=nemotron_3_nano proxy=tiny", "would carry its state"),
        ("model.num_attention_heads=2 model.num_query_groups=2 parallel.cp=4", "share out the heads"),
        ("data.max_documents=8", "does nothing"),
    ],
)
def test_masking_is_refused_where_it_cannot_hold(overrides, cause):
    [problem] = errors(composed("hw=cpu", "data.mask_documents=true", *overrides.split()))

    assert cause in problem.message


def test_under_context_parallelism_a_window_can_be_masked_and_sinks_keep_their_architecture():
    split = ("hw=h100", "gpus=2", "parallel.cp=2", "data.mask_documents=true", "data=mock")
    assert not errors(composed(*split, "++model.window_size=[31,0]"))

    [problem] = errors(composed(*split, "++model.softmax_type=learnable"))
    assert problem.fix == ("parallel.cp=1",)


def test_repeatable_masked_attention_is_refused_at_sizes_that_cudnn_cannot_take_on_hopper():
    job = ("model=small", "hw=h100", "data.mask_documents=true", "++megatron.deterministic_mode=true")

    [problem] = errors(composed(*job, "graphs=te", "seq_length=4096"))

    assert "repeatable attention cannot take" in problem.message
    assert not errors(composed(*job, "graphs=te", "seq_length=512", "micro_batch_size=2"))


@pytest.mark.gpu
def test_transformer_engine_masks_as_plain_pytorch_does_with_and_without_graphs(tmp_path):
    def losses(name, *overrides):
        return [record["loss"] for record in train_in_forks(tmp_path / name, *ON_A_GPU, *overrides)]

    expected = losses("plain", "++megatron.transformer_impl=local", "kernels=stock", "graphs=none")

    assert losses("cudnn", "kernels=stock", "graphs=te") == pytest.approx(expected, rel=2e-2)
    for graphs in ("none", "te", "local", "full_iteration"):  # With our attention kernel.
        assert losses(graphs, f"graphs={graphs}") == pytest.approx(expected, rel=2e-2), graphs
    yarn = ("model.rope_type=yarn", "model.rotary_scaling_factor=4")
    assert losses("yarn_te", *yarn, "graphs=te") == pytest.approx(
        losses("yarn", *yarn, "graphs=none"), rel=2e-3
    )
