"""The Kubeflow pipelines. `make pipeline` compiles them into the package."""
