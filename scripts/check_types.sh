#!/usr/bin/env bash
# Type-check the source with ty. The arguments are passed on to it.
set -euo pipefail
cd "$(dirname "$0")/.."

# The nodes import the core relatively, so they are checked through a link whose name is a valid package name.
link_directory=$(mktemp -d)
trap 'rm -r "$link_directory"' EXIT
ln -s "$PWD" "$link_directory/imagecritic"
.venv/bin/ty check --extra-search-path "$link_directory" "$@" \
    "$link_directory"/imagecritic/{__init__.py,nodes} critic_core benchmarks samples scripts install.py
