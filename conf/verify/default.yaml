# For action=verify. docs/verify.md explains the tolerances.
steps: 200 # or the job's own steps, if they are fewer and this key is not set
hold_steps: null # first steps at a learning rate of zero; enough for graphs and delayed scales to settle
window: 10 # steps over which the loss and the gradient norm are smoothed
search: true # after a failure, switch settings off to find the one at fault
tolerances: # largest relative differences from the plain run, by the precision under test
  fp32: {gradient: 0.001, routed_gradient: 0.05, gradient_size: 0.001, loss: 0.01, grad_norm: 0.25}
  bf16: {gradient: 0.1, routed_gradient: 0.4, gradient_size: 0.02, loss: 0.02, grad_norm: 0.4}
  fp8: {gradient: 0.45, routed_gradient: 0.7, gradient_size: 0.05, loss: 0.03, grad_norm: 0.5}
  fp4: {gradient: 1.2, routed_gradient: 1.6, gradient_size: 0.15, loss: 0.06, grad_norm: 0.8}
