#!/bin/sh
# Removes the packages that only `quartet report`, `certs` and `openrlhf` and the Ray launcher need.
# Run it in the same Dockerfile step as `pip install`, or an earlier layer would still hold them.
set -eu
pip uninstall --yes plotly trustme tree-sitter tree-sitter-bash
