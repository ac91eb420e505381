# @package megatron
# NCCL EP, through Transformer Engine, from Hopper on.
moe_token_dispatcher_type: flex
moe_flex_dispatcher_backend: ncclep
