# @package _global_
# In examples/finetune: orchestrator --config-dir conf experiment=finetune capture=eager,compile,fused
defaults:
  - override /workload: custom
  - override /optimizer: adamw
workload:
  _target_: finetune.build
  text: reviews.tsv
batch_size: 4
optimizer:
  lr: 2.0e-5
clip_grad_norm: 1.0
