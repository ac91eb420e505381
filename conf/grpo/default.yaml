# Generate, score and train in turn, on the same GPUs.
enabled: null # true under action=grpo. Set it, or any key here, for action=plan to plan a GRPO run.
prompts: null # a JSONL file; without one, the built-in task
validation_prompts: null # a JSONL file, answered greedily every validation.every steps
reward: null # module:function or file.py:function, called as function(answer, record)
prompts_per_step: 16
answers_per_prompt: 8
updates_per_step: null # the step's answers over global_batch_size; one if neither is set
freeze_router: true
shuffle_rewards: false # a control: each answer is trained on another's reward

loss:
  leave_one_out: true # an answer's baseline and spread come from the other answers alone
  normalize_advantages: true
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null # above 1: the most that a bad answer's token can cost, as a multiple of its advantage
  kl_weight: 0.01 # at 0 there is no reference model
  kl_estimate: k3
  average: tokens # or answers: within each answer first
  importance_sampling: null # on where the sampler lags behind the trainer, or is quantized
  importance_cap: null

generation:
  max_new_tokens: null # what seq_length leaves after the prompt
  temperature: 1.0
  stop_tokens: null # the tokenizer's end of text
  batch_size: null # answers that one copy of the model writes at once; as many as memory allows
  graphs: null # replay each token's pass as a CUDA graph, where the model allows it
  gpus: 0 # GPUs that only generate, in addition to `gpus`. The keys below are theirs.
  tp: 1
  pp: 1
  ep: 1
  max_age: null # steps by which an answer's weights may lag; 1 with GPUs of its own

# What takes the place of pretraining's defaults and of the model file's values.
presets:
  always:
    optim.lr: 1.0e-6
    optim.schedule: constant
    optim.weight_decay: 0.0
    megatron.adam_beta2: 0.999
    megatron.calculate_per_token_loss: true
    model.mtp_num_layers: null
    engine.timeout_minutes: 60 # ranks may wait for a whole rollout
  experts:
    model.moe_router_load_balancing_type: none
    model.moe_aux_loss_coeff: 0.0
    model.moe_router_bias_update_rate: 0.0
    model.moe_router_dtype: fp32
  builtin_task:
    optim.lr: 1.0e-3
    steps: 200
    seq_length: 8
    micro_batch_size: null
    grpo.loss.kl_weight: 0.1
    grpo.generation.max_new_tokens: 3
