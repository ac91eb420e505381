# @package megatron
moe_token_dispatcher_type: flex
moe_flex_dispatcher_backend: ncclep
