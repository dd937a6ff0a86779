_target_: src.parts.Points
batch_size: 8
