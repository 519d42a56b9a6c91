"""The files that `job.loop` puts in a checkpoint: its state dicts as JSON and safetensors."""
