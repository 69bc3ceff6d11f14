# accelerate launch --config_file launch/fsdp2.yaml --num_processes 8 launch/train.py --config RECIPE
# Precision, clipping and accumulation come from the recipe.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
