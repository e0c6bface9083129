"""The REST API, as a Jupyter server and a headless guard both answer it."""

API_ROOT = "gpu-guard/api/v1"
