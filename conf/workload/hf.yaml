_target_: orchestrator.workloads.hf.build
name: ??? # a hub id or a folder
pretrained: true # false builds random weights from the config alone
meta: false # true makes the weights a block at a time, so that no rank holds them all
task: auto # or causal-lm, masked-lm, seq2seq-lm, image-classification
seq_len: 128
image_size: null # null takes the model's own
config: {} # overrides of the model's config, such as +workload.config.n_layer=2
