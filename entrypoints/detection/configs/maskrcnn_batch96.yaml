# NVIDIA's schedule for a global batch of 96 at a learning rate of 0.12: 13.6 epochs of COCO.
PER_EPOCH_EVAL: true
SOLVER:
  MAX_ITER: 16667
  STEPS: [12000, 16000]
  WARMUP_ITERS: 800
  WARMUP_FACTOR: 0.0001
