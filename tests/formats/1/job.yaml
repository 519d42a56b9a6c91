version: 1
name: everything
entrypoint: train.py
source: .
include: [owner.json]
requirements: [timm]
image: {pytorch: 2.10}
resources:
  instance_type: ml.p4d.24xlarge
  instance_count: 2
  processes_per_host: auto
  volume_gb: 500
  max_run: 12h
  max_cost: 4000
  hourly_price: 30
  stall_timeout: 30m
  wait: 20m
  fallback: [{instance_count: 3, wait: 20m}, {spot: false}]
distribution: ddp
supervisor: launcher
spot: {max_wait: 24h}
inputs:
  train: s3://${bucket}/coco/
  extra: {uri: "s3://${bucket}/extra/", mode: FastFile, sharded: true}
hyperparameters: {epochs: 13, rate: 3e-4, answer: no, cap: null}
argument_style: flags
args: [--skip-test]
env: {NCCL_DEBUG: WARN}
secrets: {HF_TOKEN: training/hub#token}
scaling: {global_batch: 96, device_batch: 6, base_lr: 0.02, base_batch: 16, rule: linear}
checkpoints: {uri: "s3://${bucket}/runs/a/", sync: direct, every: 200 steps, keep: 3}
metrics: {loss: 'loss=(\S+)'}
aws: {role: trainer, bucket: team-bucket, region: eu-west-1, tags: {team: vision}, subnets: [subnet-1], security_groups: [sg-1]}
local:
  resources: {instance_count: 1, processes_per_host: 1}
