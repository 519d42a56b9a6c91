"""Checkpoints as folders of files, whoever wrote them: see `writer` and `reader`. Only `tensors` imports torch."""
