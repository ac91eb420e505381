# How far a run may be from its golden values. Shares are relative to the golden value; null turns one off.
# Whatever is set here, a run fails if it is unfinished, lacks a step or a metric, or has a NaN.
step_loss: 0.05 # at each step, either way
stray_steps: 0.1 # the share of the steps that may miss step_loss
final_loss: 0.03 # at the last step, and for the last validation
correlation: 0.95 # Pearson's r between the two loss curves, at least
grad_norm: 0.25 # the median over the steps, either way. Adam hides a wrong gradient scale from the loss.
warmup_share: 0.2 # the first steps, which the limits above leave out
reward: 0.05 # GRPO, in place of the limits above: the absolute fall of the mean over the late steps
slowdown: 0.05 # of the median over the late steps. A speed-up passes, and is reported.
late_share: 0.3 # the last steps, over which reward and speed are taken
memory: 0.05 # growth of the peak
ceilings: {} # by metric: its mean and its last value must stay under this
same_hardware: false # true vouches for a golden that does not name its hardware, as Megatron-Bridge's do not
