# @package _global_
defaults:
  - override /workload: gpt

batch_size: 2
clip_grad_norm: 1.0
placement:
  optional: true # a machine with one GPU leaves out the rows with two ranks

hydra:
  sweeper:
    params:
      world_size: 1,2
      capture: eager,fused
shrunk:
  - capture=eager,graph
