#!/usr/bin/env bash
# Writes the Python code for protos/ under the folder given, with the tools found on PATH.
set -euo pipefail
python -m grpc_tools.protoc -I protos --python_out="$1" --grpc_python_out="$1" \
    --mypy_out=quiet:"$1" --mypy_grpc_out=quiet:"$1" protos/quartet/v1/*.proto
rm "$1"/quartet/v1/types_pb2_grpc.*
echo '"""Generated from protos/ by `make generate`."""' > "$1"/quartet/v1/__init__.py
