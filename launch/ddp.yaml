# accelerate launch --config_file launch/ddp.yaml --num_processes 8 launch/train.py --config RECIPE
# Precision, clipping and accumulation come from the recipe.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU  # on CPU too: MULTI_CPU would start one process
