_target_: src.parts.Classifier
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
  lr: 0.001
net:
  _target_: src.parts.Net
  width: 16
