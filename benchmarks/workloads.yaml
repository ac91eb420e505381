# Both sides of each comparison. A run is named WORKLOAD/SIDE/PRECISION, then any options: `+option`.
# Our models are the files of the same names in conf/experiment. A word with = and no dash sets a variable.

stock:
  always: >-
    --train-iters 100 --eval-iters 0 --eval-interval 1000 --log-interval 1 --lr 3e-4 --weight-decay 0.1
    --clip-grad 1.0 --bf16 --use-distributed-optimizer --mock-data --tokenizer-type NullTokenizer
    --num-workers 2 --no-create-attention-mask-in-dataloader --manual-gc --rerun-mode disabled
    --no-check-for-nan-in-loss-and-grad --transformer-impl transformer_engine --attention-backend fused
    --cross-entropy-loss-fusion --cross-entropy-fusion-impl te --swiglu --normalization RMSNorm
    --disable-bias-linear --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0
    --cuda-graph-warmup-steps 2 NCCL_GRAPH_REGISTER=0
  qwen3_0p6b: >-
    --num-layers 28 --hidden-size 1024 --ffn-hidden-size 3072 --vocab-size 151936 --qk-layernorm
    --num-attention-heads 16 --kv-channels 128 --group-query-attention --num-query-groups 8
    --micro-batch-size 4 --global-batch-size 32 --seq-length 4096 --max-position-embeddings 4096
  llama3_8b_8l: >-
    --num-layers 8 --hidden-size 4096 --ffn-hidden-size 14336 --vocab-size 128256
    --num-attention-heads 32 --group-query-attention --num-query-groups 8 --untie-embeddings-and-output-weights
    --micro-batch-size 1 --global-batch-size 8 --seq-length 8192 --max-position-embeddings 8192
  qwen3_30b_4l: >-
    --num-layers 4 --hidden-size 2048 --ffn-hidden-size 6144 --vocab-size 151936 --qk-layernorm
    --num-attention-heads 32 --kv-channels 128 --group-query-attention --num-query-groups 4
    --untie-embeddings-and-output-weights --num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 768
    --moe-aux-loss-coeff 1e-3
    --micro-batch-size 2 --global-batch-size 16 --seq-length 4096 --max-position-embeddings 4096
  deepseek_v3_3l: >-
    --num-layers 3 --hidden-size 7168 --ffn-hidden-size 18432 --vocab-size 32768 --qk-layernorm
    --num-attention-heads 128 --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512
    --qk-head-dim 128 --qk-pos-emb-head-dim 64 --v-head-dim 128 --rope-type yarn --rotary-scaling-factor 40
    --mscale 1.0 --mscale-all-dim 1.0 --untie-embeddings-and-output-weights --moe-layer-freq [0,1,1]
    --num-experts 16 --moe-router-topk 8 --moe-ffn-hidden-size 2048 --moe-shared-expert-intermediate-size 2048
    --moe-router-score-function sigmoid --moe-router-topk-scaling-factor 2.5 --moe-router-enable-expert-bias
    --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-4
    --micro-batch-size 1 --global-batch-size 16 --seq-length 4096 --max-position-embeddings 4096
  bf16: ""
  fp8_cs: --fp8-recipe tensorwise --fp8-format hybrid --fp8-param-gather
  fp8_ds: --fp8-recipe delayed --fp8-format hybrid --fp8-param-gather
  fp8_sc: --fp8-recipe blockwise --fp8-format e4m3 --fp8-param-gather
  moe: >-
    --moe-token-dispatcher-type alltoall --moe-grouped-gemm --moe-permute-fusion --moe-router-fusion
    --moe-router-dtype fp32 --moe-router-force-load-balancing
  graph: --cuda-graph-impl full_iteration --te-rng-tracker
  layer_graphs: >-
    --cuda-graph-impl transformer_engine --te-rng-tracker --cuda-graph-modules attn moe_router moe_preprocess
  router_graphs: --cuda-graph-impl transformer_engine --te-rng-tracker --cuda-graph-modules attn moe_router
  cutlass: NVTE_USE_CUTLASS_GROUPED_GEMM=1
  padded: --moe-router-padding-for-quantization
  muon: --optimizer muon --muon-nesterov --muon-momentum 0.95 --muon-extra-scale-factor 0.2
  muon_batches: --muon-tp-mode layer_sharded --muon-no-split-qkv --muon-ns-batch-size 32
  qkv: --fused-single-qkv-rope
  cudnn_norm: NVTE_NORM_FWD_USE_CUDNN=1 NVTE_NORM_BWD_USE_CUDNN=1
  profile: BENCHMARK_PROFILE=1 # each kernel's time in one more step, in results.json

ours:
  always: steps=100 kernels=fused
  qwen3_0p6b: experiment=qwen3_0p6b
  llama3_8b_8l: experiment=llama3_8b_8l
  qwen3_30b_4l: experiment=qwen3_30b_4l
  deepseek_v3_3l: experiment=deepseek_v3_3l
  bf16: precision=bf16
  fp8_cs: precision=fp8_cs
  fp8_ds: precision=fp8_ds
  fp8_sc: >-
    precision=fp8_sc precision.quantized_weights=true
    kernels.use=[experts,head,mlp,adam,attention,mla_rope,quick_start]
  fp8_head: kernels.fp8_head=true
  graph: graphs=full_iteration graphs.warmup_steps=2
  layer_graphs: graphs=te graphs.warmup_steps=2
  cudnn_norm: norm=cudnn
  stock_kernels: kernels=stock
  muon: optimizer=muon
  masked: data.mask_documents=true # stock does not mask, so compare it with our own run
  profile: BENCHMARK_PROFILE=1

# What runs when no name is given.
runs:
  - qwen3_0p6b/stock/bf16+graph+qkv+profile
  - qwen3_0p6b/ours/bf16+graph+profile
  - qwen3_0p6b/stock/fp8_cs+graph+qkv
  - qwen3_0p6b/stock/fp8_ds+graph+qkv
  - qwen3_0p6b/ours/fp8_ds+graph+fp8_head
  - qwen3_0p6b/ours/fp8_ds+graph
  - deepseek_v3_3l/stock/bf16+moe+cutlass+layer_graphs+cudnn_norm+profile
  - deepseek_v3_3l/ours/bf16+graph+cudnn_norm+profile
  - deepseek_v3_3l/stock/fp8_sc+moe+padded+router_graphs+cudnn_norm
  - deepseek_v3_3l/ours/fp8_cs+graph+cudnn_norm
  - llama3_8b_8l/stock/bf16
  - llama3_8b_8l/ours/bf16
  - llama3_8b_8l/stock/fp8_cs
  - llama3_8b_8l/stock/fp8_ds
  - llama3_8b_8l/ours/fp8_ds+fp8_head
  - llama3_8b_8l/ours/fp8_ds
  - qwen3_30b_4l/stock/bf16+moe+cutlass+layer_graphs+qkv
  - qwen3_30b_4l/ours/bf16+graph
  - qwen3_30b_4l/ours/fp8_cs+graph
  - qwen3_30b_4l/stock/bf16+moe+cutlass+layer_graphs+qkv+muon
  - qwen3_30b_4l/stock/bf16+moe+cutlass+layer_graphs+qkv+muon+muon_batches
  - qwen3_30b_4l/ours/bf16+graph+muon
  - deepseek_v3_3l/ours/fp8_sc+graph+cudnn_norm
  - qwen3_0p6b/ours/bf16+graph+masked
  - deepseek_v3_3l/stock/bf16+moe
  - deepseek_v3_3l/ours/bf16+stock_kernels
  - qwen3_0p6b/stock/bf16
  - qwen3_0p6b/ours/bf16+stock_kernels

# For rehearsed.py: the fullest rank of a recipe for H100, with no communication.
rehearsed:
  always: hw=h100 recipe=fast action=rehearse rehearse.steps=3
  stock: kernels=stock
  ours: kernels=fused
  ranks:
    qwen3_235b:
      job: model=qwen3_235b_a22b precision=fp8_cs rehearse.micro_batches=8
      stock: ++megatron.fused_single_qkv_rope=true
    qwen3_30b:
      job: model=qwen3_30b_a3b precision=fp8_cs dispatch=alltoall rehearse.micro_batches=4
      stock: ++megatron.fused_single_qkv_rope=true
    deepseek_v3:
      job: model=deepseek_v3 precision=fp8_cs dispatch=alltoall rehearse.micro_batches=8
    deepseek_v3_blocks:
      job: model=deepseek_v3 precision=fp8_sc dispatch=alltoall rehearse.micro_batches=8
