#!/usr/bin/env bash
# Cross-compiles and links both modules for arm64 macOS 14, against MLX's real wheels, with zig.
# That shows neither Apple's compiler, linker and libc++, nor loading. For Debian, with llvm-19.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$PWD/.venv/bin/python
version=$("$python" -c 'from mlx_lattice._build import MLX_VERSION; print(MLX_VERSION)')
work=$PWD/build/macos-$version
mkdir -p "$work/bin"
export PATH=$work/bin:$work/zig/cmake/data/bin:/usr/lib/llvm-19/bin:$PATH
export ZIG_GLOBAL_CACHE_DIR=$work/cache ZIG_LOCAL_CACHE_DIR=$work/cache

[ -d "$work/zig" ] || "$python" -m pip install --quiet --target "$work/zig" ziglang==0.17.1 'cmake>=3.26'
[ -d "$work/wheels" ] || "$python" -m pip install --quiet --target "$work/wheels" --no-deps \
  --only-binary=:all: --platform macosx_14_0_arm64 "mlx==$version" "mlx-metal==$version"

# MLX's CMake package asks for these frameworks. We call nothing in them, so empty ones do.
for name in Metal Foundation QuartzCore Accelerate; do
  mkdir -p "$work/frameworks/$name.framework"
  printf -- '--- !tapi-tbd\ntbd-version: 4\ntargets: [ arm64-macos ]\ninstall-name: %s\n...\n' \
    "/System/Library/Frameworks/$name.framework/$name" >"$work/frameworks/$name.framework/$name.tbd"
done

tool() { printf '#!/usr/bin/env bash\n%s\n' "$2" >"$work/bin/$1" && chmod +x "$work/bin/$1"; }
zig=\"$work/zig/ziglang/zig\"
tool sw_vers 'echo 14.0'
tool zig-ar "exec $zig ar \"\$@\""
tool zig-ranlib "exec $zig ranlib \"\$@\""
# zig's linker takes no list of the symbols that may stay unbound, so `unbound` applies that list.
tool zig-c++ 'given=()
for argument; do
  case $argument in
    -Wl,@*) given+=(-Wl,-undefined,dynamic_lookup) ;;
    -bundle) given+=(-shared) ;;
    -Xlinker) ;;
    *) given+=("$argument") ;;
  esac
done
exec '"$zig c++ -target aarch64-macos.14.0 -fno-sanitize=undefined -F \"$work/frameworks\""' "${given[@]}"'

allowed=$("$python" -c 'import nanobind; print(nanobind.cmake_dir())')/darwin-ld-cpython.sym
unbound() { # the symbols that neither a library nor Python would supply
  llvm-nm -m -u "$1" | awk '!/\(from / { sub(/ \(dynamically.*/, ""); print $NF }' |
    { grep -vxFf <(awk '{ print $NF }' "$allowed") || true; }
}

quietly() { "$@" >"$work/log" 2>&1 || { grep -v '^\[' "$work/log" | tail -n 60; exit 1; }; }
quietly cmake -S . -B "$work/objects" -G Ninja -DCMAKE_CXX_FLAGS='-O0 -g0' \
  -DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_VERSION=23 -DCMAKE_SYSTEM_PROCESSOR=arm64 \
  -DCMAKE_CXX_COMPILER="$work/bin/zig-c++" -DCMAKE_AR="$work/bin/zig-ar" \
  -DCMAKE_RANLIB="$work/bin/zig-ranlib" -DCMAKE_INSTALL_NAME_TOOL="$(command -v llvm-install-name-tool)" \
  -DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY -DCMAKE_BUILD_WITH_INSTALL_RPATH=ON \
  -DCMAKE_FRAMEWORK_PATH="$work/frameworks" -DMLX_DIR="$work/wheels/mlx/share/cmake/MLX" \
  -DPython_EXECUTABLE="$python" \
  -DPython_INCLUDE_DIR="$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')"
quietly cmake --build "$work/objects" --parallel "$(nproc)"

for module in geometry kernels; do
  built=$(ls "$work/objects/_$module".*so)
  missing=$(unbound "$built")
  [ -z "$missing" ] || { echo "_$module needs symbols that a Mac lacks:"$'\n'"$missing" | llvm-cxxfilt; exit 1; }
  echo "_$module links for arm64 macOS 14"
done
if llvm-objdump --macho --dylibs-used "$work/objects"/_geometry.*so | grep -q libmlx; then
  echo "_geometry must not link to MLX" && exit 1
fi

echo 'extern "C" int sched_getcpu(); namespace mlx::core { int absent(); }
int faulty() { return sched_getcpu() + mlx::core::absent(); }' >"$work/faulty.cpp"
quietly zig-c++ -shared -Wl,@ "$work/faulty.cpp" "$work/wheels/mlx/lib/libmlx.dylib" -o "$work/faulty.so"
[ "$(unbound "$work/faulty.so" | wc -l)" = 2 ] ||
  { echo "the check misses a Linux-only call or a missing symbol"; exit 1; }

"$python" scripts/metal_names.py "$work/wheels/mlx/lib/libmlx.dylib"
