name: fsdp
shard: null # ranks that share one copy (hybrid sharding); null is all of them
reshard: true # false keeps the gathered weights from forward to backward
gather: auto # the type in which weights travel: that of `precision`, or fp32
reduce: fp32 # or bf16: the type in which gradients travel
