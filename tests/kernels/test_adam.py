import torch
from closeness import error, wide

from train_kernels.adam import Shard, Step, adamw, copy_to_fp8, fp8_multiplier


def shard_of(size, offset, device, copy_dtype=None, amax=None):
    """With an odd `offset`, the gradient and the copy are not aligned, as at the edge of a rank's share."""
    value, grad = torch.randn(size).to(device), torch.randn(size + offset).to(device)[offset:]
    copy = copy_dtype and torch.zeros(size + offset, dtype=copy_dtype, device=device)[offset:]
    return Shard(value, grad, torch.zeros_like(value), torch.zeros_like(value), copy, amax)


def test_three_clipped_steps_match_torch_in_float64(device):
    amaxes = torch.zeros(2, device=device)
    shards = [
        shard_of(9001, 0, device, torch.bfloat16),
        shard_of(4100, 3, device, torch.bfloat16),
        shard_of(1, 0, device),
        shard_of(4200, 0, device, torch.float8_e4m3fn, amaxes[:1]),
        shard_of(77, 1, device, torch.float8_e4m3fn, amaxes[1:]),
    ]
    exact = [wide(shard.value) for shard in shards]
    optimizer = torch.optim.AdamW(exact, lr=0.1, betas=(0.9, 0.95), eps=1e-3, weight_decay=0.1)
    for number, scale in enumerate([1.0, 0.25, 0.01], start=1):
        for parameter, shard in zip(exact, shards, strict=True):
            parameter.grad = shard.grad.normal_().double() * scale
        optimizer.step()
        amaxes.zero_()
        adamw(torch.tensor([scale], device=device), shards, Step(number, 0.1, (0.9, 0.95), 1e-3, 0.1))
    assert amaxes.tolist() == [shard.value.bfloat16().abs().max() for shard in shards[3:]]
    copy_to_fp8(amaxes.copy_(fp8_multiplier(amaxes)), shards[3:])

    for parameter, shard in zip(exact, shards, strict=True):
        assert error(shard.value, parameter) < 2e-6
        assert error(shard.variance, optimizer.state[parameter]["exp_avg_sq"]) < 2e-6
    for shard in shards[:2]:
        assert torch.equal(shard.copy, shard.value.bfloat16())
    for shard in shards[3:]:
        assert error(shard.copy.float() / shard.amax, shard.value) < 0.04
