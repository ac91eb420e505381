# @package megatron
# Every rank receives every token.
moe_token_dispatcher_type: allgather
