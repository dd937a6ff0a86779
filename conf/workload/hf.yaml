_target_: orchestrator.workloads.hf.build
name: ??? # a hub id or a folder
pretrained: true # false builds random weights from the config alone
meta: false # true makes the weights a block at a time, so that no rank holds them all
# auto takes the task that the model was saved for. The others are causal-lm, masked-lm, seq2seq-lm,
# speech-seq2seq, image-classification, text-classification, token-classification, question-answering.
task: auto
seq_len: 128
image_size: null # null takes the model's own
config: {} # overrides of the model's config, such as +workload.config.n_layer=2
