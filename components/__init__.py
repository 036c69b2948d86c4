"""One thin Kubeflow component for each step.

KFP copies each function's source into the compiled pipeline, and runs it in Drillyard's image. An artifact describes
a result that stays in the store; as an input it orders the tasks and draws their lineage.
"""

from kfp import dsl

# The pipeline's `image` parameter replaces this image. It holds KFP too, so nothing is installed at run time.
component = dsl.component(base_image="drillyard", install_kfp_package=False)
