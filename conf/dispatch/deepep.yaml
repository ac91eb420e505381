# @package megatron
# DeepEP, for nodes of eight GPUs.
moe_token_dispatcher_type: flex
moe_flex_dispatcher_backend: deepep
