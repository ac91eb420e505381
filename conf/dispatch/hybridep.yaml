# @package megatron
# HybridEP, a build of DeepEP that also suits NVLink racks.
moe_token_dispatcher_type: flex
moe_flex_dispatcher_backend: hybridep
