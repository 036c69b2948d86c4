#!/bin/sh
# Fills /opt/venv with Drillyard's dependencies at their tested versions. It reads no source, so edits keep its layer.
set -eu
export PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
python3 -m venv /opt/venv
PATH=/opt/venv/bin:$PATH

torch=$(grep '^torch==' constraints.txt)
extras="server,$EXTRAS"
case $FLAVOR in
    cpu) torch="$torch+cpu" ;;
    cuda) extras="bitsandbytes,$extras" ;;
esac
case $FLAVOR:$extras in
    cpu:*vllm*) echo "vLLM needs CUDA. Build the cuda form, or leave it out of EXTRAS." >&2 && exit 2 ;;
    # The first line for each package stays.
    *vllm*) awk -F == '!seen[$1]++' vllm-constraints.txt constraints.txt > merged.txt && mv merged.txt constraints.txt ;;
esac

python3 - "$extras" > requirements.txt <<'PYTHON'
import sys, tomllib

project = tomllib.load(open("pyproject.toml", "rb"))["project"]
offered = project["optional-dependencies"]
print(*project["dependencies"], sep="\n")
for extra in sys.argv[1].replace(",", " ").split():
    if extra not in offered:
        sys.exit(f"EXTRAS names {extra}, which is no extra. Choose from {', '.join(offered)}.")
    print(*offered[extra], sep="\n")
PYTHON

# Only PyTorch comes from its own index, which also holds stale copies of other packages.
pip install --no-deps ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "$torch" || {
    echo "pip cannot install $torch. PyPI has only the CUDA build of PyTorch. For another, pass the index that" \
        "PyTorch's installation guide gives: --build-arg TORCH_INDEX_URL=..." >&2
    exit 2
}
pip install --constraint constraints.txt --requirement requirements.txt

# Derived images install under these, so that a task's packages cannot move Drillyard's.
pip freeze > /opt/venv/constraints.txt
