# @package megatron
# PyTorch's all-to-all. It runs anywhere.
moe_token_dispatcher_type: alltoall
