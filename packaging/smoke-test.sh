#!/usr/bin/env bash
# Installs a finished build outside the checkout, moves it, and runs the demo there.
# Usage: packaging/smoke-test.sh [BUILD] [--packages] [--clone]
#   --packages  also makes the .deb and the tarball, and tries both
#   --clone     also builds a clone of HEAD with BUILD's torch, installs it, deletes the clone, and tries that
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
build=$root/build packages=no clone=no
for argument; do
    case $argument in
        --packages) packages=yes ;;
        --clone) clone=yes ;;
        *) build=$(realpath "$argument") ;;
    esac
done
python=$(sed -n 's/^GENSCOPE_PYTHON:[A-Z]*=//p' "$build/CMakeCache.txt")
scratch=$(realpath "$(mktemp -d)")
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

fail() { echo "smoke-test.sh: $*" >&2; exit 1; }
is_on() { grep -qiE "^$1:BOOL=(ON|1|TRUE|YES)$" "$build/CMakeCache.txt"; }
alone() { env -i HOME="$scratch" LANG=C.UTF-8 "$@"; }

try_prefix() {
    local prefix=$1 programs=(genscope-cli) program libraries story file
    is_on GENSCOPE_GUI && programs+=(genscope)
    for program in "${programs[@]}"; do
        [[ -f $prefix/share/man/man1/$program.1 ]] || fail "$program has no man page"
        ! alone /usr/bin/ldd "$prefix/bin/$program" | grep libtorch || fail "$program links LibTorch"
    done
    for program in "${programs[@]}" genscope-engine; do
        libraries=$(alone /usr/bin/ldd "$prefix/bin/$program")
        # Unbundled, they use the torch in place, which may be the one in build/venv.
        is_on GENSCOPE_BUNDLE_TORCH || libraries=$(grep -v /site-packages/ <<<"$libraries")
        ! grep -F -e 'not found' -e "$root/" -e "$build/" <<<"$libraries" || fail "$program needs the libraries above"
    done
    ! is_on GENSCOPE_BUNDLE_TORCH || grep -qF "libtorch_cpu.so => $prefix/" <<<"$libraries" ||
        fail "genscope-engine does not use the installed LibTorch"
    diff -r -x __pycache__ -x py.typed "$build/share/genscope" "$prefix/share/genscope"

    story=$(alone "$prefix/bin/genscope-cli" run --embeds "$prefix/share/genscope/demo/sea.npy" --max-new-tokens 12 \
        --trace demo.gstrace)
    [[ $story == *"went to the sea."* ]] || fail "the demo said: $story"
    if is_on GENSCOPE_GUI; then
        for file in applications/genscope.desktop icons/hicolor/scalable/apps/genscope.svg mime/packages/genscope.xml \
            metainfo/org.genscope.genscope.metainfo.xml; do
            [[ -s $prefix/share/$file ]] || fail "share/$file is missing"
        done
        alone "$prefix/bin/genscope" --step 3 --screenshot demo.png
        [[ -s demo.png ]] || fail "the window took no screenshot"
    fi

    # A Python that has no genscope of its own runs the installed package.
    echo 'import genscope; print(genscope.__file__)' >demo.py
    story=$(alone "$prefix/bin/genscope-cli" run demo.py --python "$python" 2>&1) || true
    [[ $story == *"$prefix/"*share/genscope/python/genscope/__init__.py* ]] || fail "a script said: $story"

    # The built-in model must be the installed one, and not the build's.
    rm -r "$prefix/share/genscope"
    ! alone "$prefix/bin/genscope-cli" run --ids 1 &>/dev/null || fail "the demo runs from some other folder"

    # Without the engine, traces are still read.
    rm "$prefix/bin/genscope-engine"
    alone "$prefix/bin/genscope-cli" check demo.gstrace >/dev/null
    [[ $(alone "$prefix/bin/genscope-cli" run --ids 1 2>&1) == *genscope-engine* ]] || fail "the missing engine is not named"
    if is_on GENSCOPE_GUI; then
        alone "$prefix/bin/genscope" demo.gstrace --screenshot demo.alone.png
        [[ -s demo.alone.png ]] || fail "the window took no screenshot without the engine"
    fi
    rm -rf "$prefix" demo.*
    echo "ok: ${prefix#"$scratch"/}"
}

cmake --install "$build" --prefix "$scratch/installed" >/dev/null
mv installed "moved é"
try_prefix "$scratch/moved é"

if [[ $packages == yes ]]; then
    cpack --config "$build/CPackConfig.cmake" -B "$scratch/packages"
    dpkg-deb --extract packages/*.deb deb
    dpkg-deb --field packages/*.deb Depends | grep libsqlite3 || fail "the .deb does not list its dependencies"
    try_prefix "$scratch/deb/usr"
    mkdir tarball
    tar -xf packages/*.tar.gz -C tarball --strip-components 1
    try_prefix "$scratch/tarball"
fi

if [[ $clone == yes ]]; then
    git clone --quiet "file://$root" clone
    clone/packaging/setup.sh build --yes --python "$python"
    cmake --install clone/build --prefix "$scratch/cloned" >/dev/null
    rm -rf clone
    try_prefix "$scratch/cloned"
fi
