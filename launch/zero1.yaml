# accelerate launch --config_file launch/zero1.yaml --num_processes 8 launch/train.py --config RECIPE
# Precision, clipping and accumulation come from the recipe.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 1
  deepspeed_multinode_launcher: standard
