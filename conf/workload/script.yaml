_target_: orchestrator.core.script.TrainingScript
command: ??? # python train.py ..., python -m MODULE ..., or torchrun ...
args: {} # the script's own arguments, to set or to sweep
style: auto # how a new one is written: space (--key value), equals (--key=value) or hydra (key=value)
batch_dim: null # along which the model's input has its samples; null finds that out
