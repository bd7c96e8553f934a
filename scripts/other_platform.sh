#!/usr/bin/env bash
# Run the tests as Windows or as Linux on arm64, from Linux on x86-64. It is too slow for CI.
#
#     scripts/other_platform.sh windows [PYTEST ARGUMENTS]
#     scripts/other_platform.sh arm64 tests/kernel
#
# Both need micromamba and uv. Windows needs Debian's wine, wine64 and binutils. arm64 needs its
# qemu-user-static, libc6-arm64-cross and libstdc++6-arm64-cross, and runs about 30 times slower.
# The other platform's Python and packages are kept in $PLATFORMS, by default build/platforms.
set -euo pipefail
cd "$(dirname "$0")/.."

platform=${1:-}
home=${PLATFORMS:-$PWD/build/platforms}/$platform
case $platform in
windows) conda=win-64 wheels=x86_64-pc-windows-msvc site=Lib/site-packages ;;
arm64) conda=linux-aarch64 wheels=aarch64-manylinux_2_34 site=lib/python3.12/site-packages ;;
*) sed -n '2,9s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
shift

install() {
    uv pip install --quiet --compile-bytecode --target "$home/python/$site" \
        --python-platform $wheels --python-version 3.12 "$@"
}

[ -d "$home/python" ] ||
    micromamba create --yes --quiet --prefix "$home/python" --platform $conda -c conda-forge python=3.12
install --only-binary :all: --requirements pyproject.toml --extra dev
install --no-deps --reinstall .

export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
if [ "$platform" = windows ]; then
    # Wine's own C runtime lacks functions that NumPy needs, and Python's _wmi hangs under it.
    export WINEPREFIX=$home/wine WINEDLLOVERRIDES=ucrtbase=n,b WINEDEBUG=-all
    rm -f "$home/python/DLLs/_wmi.pyd"
    export OPENBLAS_CORETYPE=Sandybridge # with AVX2, NumPy's own eigh crashes under Wine
    export MPLBACKEND=Agg # or a window's desktop would keep the pipes of a test open
    # nutpie needs a library that Wine 8 lacks, for one function that it has under another name.
    printf 'LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$home/random.def"
    ld -m i386pep --dll --entry 0 "$home/random.def" -o "$home/python/bcryptprimitives.dll"
    [ -d "$WINEPREFIX" ] || wine winecfg -v win10
    export WINEPATH="Z:$home/python;Z:$home/python/Library/bin"
    # Wine 8 has no CopyFile2, which the wheel's test needs, and Dask's clusters never start under it.
    set -- -k "not (the_wheel_holds or a_dask_cluster or a_cluster_fits_blocks)" "$@"
    python=(wine "$home/python/python.exe")
else
    # Without a compiler, PyTensor does not try the one of the host.
    export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu PYTENSOR_FLAGS=cxx=
    python=(qemu-aarch64-static "$home/python/bin/python3.12")
fi
# Under Wine, Python cannot write to a file that the shell opened, so it gets a pipe.
"${python[@]}" -P -m pytest -q -p no:cacheprovider -m "long or not long" "$@" </dev/null 2>&1 | cat
