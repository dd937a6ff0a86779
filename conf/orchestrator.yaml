defaults:
  - orchestrator_schema
  - _self_
  - workload: mlp
  - capture: eager
  - parallel: ddp
  - optimizer: adamw
  - schedule: constant
  - experiment: null

# These go with every option of the group.
parallel:
  tensor: 1
  pipeline: 1
  context: 1 # ranks that split the sequence
  expert: 1 # ranks that share out a mixture's experts
  rules: null # null takes the workload's own, or infers them
  sequence: false # with tensor: split the sequence between the layers too
  vocab: false # with tensor: split the output layer and the cross-entropy
  schedule: 1f1b # with pipeline; or gpipe

data:
  _target_: null # a function that returns a dataset or DataLoader, in place of the workload's data

hydra:
  sweep:
    # The results folder, unless `output` names one.
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
