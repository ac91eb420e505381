# @package megatron
moe_token_dispatcher_type: allgather
