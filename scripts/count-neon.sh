#!/usr/bin/env bash
# For each shape of the convolution's register tile, the share of its NEON instructions that are
# multiply-adds, counted under qemu. For Debian; see .ci/run for packages.
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p build

count() { qemu-aarch64 -singlestep -d exec,nochain build/neon_tiles "$@" 2>&1 | wc -l; }

for shape in "4 4" "5 4" "6 4" "8 2" "8 3" "12 2" "4 6"; do
  read -r rows vectors <<<"$shape"
  clang++-19 --target=aarch64-linux-gnu -std=c++20 -O2 -ffp-contract=fast -static -w -I native \
    -DLATTICE_LANES=4 -DLATTICE_TILE_VECTORS=4 -DROWS="$rows" -DVECTORS="$vectors" \
    benchmarks/neon_tiles.cpp -o build/neon_tiles
  printf '%s rows x %s vectors:' "$rows" "$vectors"
  for depth in 32 64 128; do
    spent=$(($(count $depth 3) - $(count $depth 1)))
    printf '  %s%% at %s channels' $((200 * rows * vectors * depth / spent)) $depth
  done
  echo
done
