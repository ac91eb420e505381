"""MTP uses the embedding and the output layer a second time. Neither use's gradient may be lost."""

import pytest

from support.ranks import on_ranks

WITH_MTP = ("hw=cpu", "model.num_layers=1", "model.hidden_size=32", "model.mtp_num_layers=1", "data=mock",
            "seq_length=16", "global_batch_size=2", "micro_batch_size=1")  # fmt: skip


def _whether_the_first_call_overwrites(job):
    from megatron.core.extensions.transformer_engine import _resolve_is_first_microbatch

    from train.engine.build import build_model

    (model,) = build_model(job)
    model.config.fp8 = "e4m3"
    layers = model.output_layer, model.decoder.layers[0].mlp.linear_fc2
    for layer in layers:  # As Transformer Engine's layers have them when a step begins.
        layer.is_first_microbatch, layer.disable_parameter_transpose_cache = True, False
    return [bool(_resolve_is_first_microbatch(layer)) for layer in layers]


def test_megatron_never_tells_the_output_layer_to_overwrite_its_gradient():
    assert on_ranks(WITH_MTP, _whether_the_first_call_overwrites) == [[False, True]]


def _gradients_after_two_backward_calls(job):
    """As under EP overlap, whose schedule needs a GPU."""
    from train.engine.build import build_model, distribute
    from train_models.upstream.modules import reduce_the_embedding_last

    (wrapped,) = distribute(job, build_model(job))
    reduce_the_embedding_last(wrapped)
    fsdp = wrapped.module
    weights = {name: weight for weight, name in fsdp.param_and_grad_buffer.param_to_name.items()}
    fsdp._replace_param_with_raw_if_needed()
    fsdp.pre_backward()
    sum(weight.sum() for weight in weights.values()).backward()
    weights["embedding.word_embeddings.weight"].sum().backward()
    fsdp.post_backward()
    fsdp.finish_grad_sync()
    shards = {
        name: weight.grad.to_local()
        for name, weight in fsdp.module.named_parameters()
        if weight.grad is not None
    }
    return {name: shard.unique().tolist() for name, shard in shards.items() if shard.numel()}


def test_fsdp_reduces_the_embeddings_gradient_once_both_uses_have_added_to_it():
    fsdp = ("gpus=2", "parallel=fsdp", "++megatron.data_parallel_sharding_strategy=optim_grads")

    first, second = on_ranks((*WITH_MTP, *fsdp), _gradients_after_two_backward_calls)

    found = first | second
    assert found["embedding.word_embeddings.weight"] == [pytest.approx(2 * found["output_layer.weight"][0])]
