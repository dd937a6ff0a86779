log_dir: ${oc.env:PWD}/logs
output_dir: ${hydra:runtime.output_dir}
