"""The runtimes and metrics that an experiment can name. Each is imported only when it is used."""

# In the order that `target: auto` tries them.
RUNTIMES = {
    "tensorrt": "mpsearch.backends.tensorrt.provider:PROVIDER",
    "onnxruntime": "mpsearch.backends.onnxruntime.provider:PROVIDER",
}
METRICS = {
    "miou": "mpsearch.evaluate.metrics.miou:make",
    "dice": "mpsearch.evaluate.metrics.dice:make",
    "similarity": "mpsearch.evaluate.metrics.similarity:make",
}
OWN_METRIC = "mpsearch.evaluate.metrics.own:make"
