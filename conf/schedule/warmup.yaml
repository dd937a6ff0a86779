_target_: orchestrator.workloads.schedules.warmup
steps: 100 # over which the rate rises from zero
total_steps: null # if given, the rate then falls along a cosine until this step
final_factor: 0.0 # the share of the rate that is left there
