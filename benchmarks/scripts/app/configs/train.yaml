defaults:
  - _self_
  - data: points
  - model: small
  - trainer: default
  - paths: default
  - hydra: default

task_name: train
seed: 0
