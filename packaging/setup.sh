#!/usr/bin/env bash
# Takes a Debian or Ubuntu machine from a fresh clone to a running genscope.
set -euo pipefail
# Without cached bytecode, each import of torch and transformers takes twice as long.
unset PYTHONDONTWRITEBYTECODE

usage() {
    cat <<'END'
Usage: packaging/setup.sh [ACTION] [OPTIONS] [-- FILE...]

Installs what is missing, builds, and then does one of these:
  open    opens the window, with any FILEs given (the default)
  test    runs the tests
  build   stops after building the programs
  wheel   makes the Python wheel, in build/packages; it needs neither Qt nor torch
  tools   installs what only .ci/run and .ci/full need, and builds nothing

  --python PYTHON  use the torch (2.11 or later) that this Python has, and download none
  --yes            install without asking
END
}

readonly torch_pin=torch==2.11.0
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
readonly root venv=$root/build/venv
action=open own_python="" ask=yes
while (($#)); do
    case $1 in
        open | test | build | wheel | tools) action=$1 ;;
        --python) own_python=${2:?--python needs a path}; shift ;;
        --yes | -y) ask=no ;;
        --help | -h) usage; exit ;;
        --) shift; break ;;
        *) echo "setup.sh: unknown argument $1" >&2; usage >&2; exit 2 ;;
    esac
    shift
done

fail() { echo "setup.sh: $*" >&2; exit 2; }
as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

confirm() {
    [[ $ask == yes && -t 0 ]] || return 0
    read -rp "Continue? [Y/n] " answer
    [[ ${answer:-y} == [Yy]* ]] || exit 1
}

newest_clang_tidy() {
    command -v clang-tidy-22 >/dev/null || as_root apt-get update -qq >&2
    if apt-cache show clang-tidy-22 &>/dev/null; then echo clang-tidy-22; else echo clang-tidy-19; fi
}

libraries_of_sshd() {
    apt-cache show openssh-server &>/dev/null || as_root apt-get update -qq >&2
    LC_ALL=C apt-cache depends openssh-server | sed -n 's/^ *Depends: \(lib.*\)/\1/p'
}

# The tests start an sshd of their own. It is only unpacked, since installing it would open this machine to logins.
unpack_sshd() {
    local folder=$root/build/sshd
    [[ -x $folder/usr/sbin/sshd ]] && return
    mkdir -p "$folder"
    as_root apt-get update -qq
    (cd "$folder" && apt-get download -qq openssh-server 2> >(grep -v '^W:' >&2) && dpkg-deb --extract ./*.deb . && rm ./*.deb)
}

install_system_packages() {
    local wanted=(g++ cmake ninja-build python3-venv libspdlog-dev nlohmann-json3-dev libcli11-dev libsqlite3-dev
        libzip-dev libsimdjson-dev rapidjson-dev libpcre2-dev)
    [[ $action == wheel ]] || wanted+=(qt6-base-dev qt6-qpa-plugins qt6-wayland libgl-dev libqcustomplot-dev
        libutf8proc-dev libhwy-dev fonts-dejavu-core openssh-client)
    command -v dpkg-query >/dev/null || fail "this script needs Debian or Ubuntu. Elsewhere, see docs/building.md"
    [[ $action == test ]] && wanted+=(python3-dev) # for torch.compile
    [[ $action == test ]] && wanted+=(libnss-wrapper $(libraries_of_sshd))
    [[ $action == tools ]] && wanted+=(clang-format-19 "$(newest_clang_tidy)")
    local missing=() package
    for package in "${wanted[@]}"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0

    echo "System packages to install with apt: ${missing[*]}"
    as_root apt-get update -qq
    local install=(apt-get install --no-install-recommends "${missing[@]}")
    LC_ALL=C "${install[@]}" --print-uris --yes | grep -E '^(Need to get|After this operation)' || true
    confirm
    as_root env DEBIAN_FRONTEND=noninteractive "${install[@]}" --yes -qq >/dev/null
}

has_module() { "$1" -c "import importlib.util as u, sys; sys.exit(u.find_spec('$2') is None)" 2>/dev/null; }

# The user's own environment is only read: a .pth file lends its packages to build/venv.
borrow_torch() {
    has_module "$own_python" torch || fail "$own_python has no torch"
    local packages
    packages=$("$own_python" -c "import importlib.util as u, pathlib; print(pathlib.Path(u.find_spec('torch').origin).parents[1])")
    [[ $packages == "$venv"/* ]] && return
    grep -qsxF "$packages" "$venv"/lib/*/site-packages/own-torch.pth && return
    echo "Using the torch in $packages"
    "$own_python" -m venv --clear "$venv"
    echo "$packages" >"$(echo "$venv"/lib/*/site-packages)/own-torch.pth"
}

install_torch() {
    has_module "$venv/bin/python" torch && return
    echo "Python package to install in build/venv: $torch_pin, with its CUDA libraries (2.8 GB to get, 5 GB on disk)."
    echo "To use a torch that you have, give --python PYTHON."
    confirm
    python3 -m venv --clear "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$torch_pin"
}

# A copy of the list marks it as installed, so that a second run does not start pip.
install_requirements() {
    local list=$root/packaging/$1 size=$2
    cmp -s "$list" "$venv/$1" && return
    echo "Python packages to install in build/venv ($size on disk): $(grep -v '^#' "$list" | xargs)"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile --requirement "$list"
    cp "$list" "$venv/$1"
}

# The path is relative to site-packages, so that the clone can move. The entry points are how pytest and servers find it.
install_recorder() {
    local packages
    packages=$(echo "$venv"/lib/*/site-packages)
    echo ../../../../../app/recorder >"$packages/genscope.pth"
    cp app/recorder/genscope_children.pth "$packages"
    mkdir -p "$packages/genscope-0.dist-info"
    printf 'Metadata-Version: 2.1\nName: genscope\nVersion: 0\n' >"$packages/genscope-0.dist-info/METADATA"
    printf '[%s]\ngenscope = %s\n' pytest11 genscope.pytest_entry \
        vllm.general_plugins genscope.server_plugin:plug_in sglang.srt.plugins genscope.server_plugin:plug_in \
        >"$packages/genscope-0.dist-info/entry_points.txt"
    printf '%s,,\n' genscope{,_children}.pth genscope-0.dist-info/{METADATA,RECORD,entry_points.txt} >"$packages/genscope-0.dist-info/RECORD"
}

# transformers 4.57 has a bug that the tests reproduce. This environment borrows everything else from build/venv.
install_old_transformers() {
    local old=$root/build/venv-4.57
    [[ -f $old/complete ]] && return
    echo "Python package to install in build/venv-4.57 (150 MB on disk): transformers==4.57.1"
    "$venv/bin/python" -m venv --clear "$old"
    "$old/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile transformers==4.57.1
    echo "import site; site.addsitedir('$(echo "$venv"/lib/*/site-packages)')" >"$(echo "$old"/lib/*/site-packages)/rest.pth"
    touch "$old/complete"
}

lacks_nvcc() { grep -qs '^CMAKE_CUDA_COMPILER:.*NOTFOUND' "$root/build/CMakeCache.txt"; }

build() {
    [[ -f $root/build/build.ninja ]] || cmake -S "$root" --preset default
    # CMake looks on the PATH, in CUDA_HOME and in /usr/local/cuda. The toolkit may have come since it last did.
    if [[ -e /dev/nvidiactl || -e /dev/dxg ]] && lacks_nvcc; then
        cmake "$root/build" >/dev/null
        ! lacks_nvcc || echo "No working nvcc was found, so this machine's GPU will take the slow path. See docs/gpu.md."
    fi
    cmake --build "$root/build" "$@"
}

install_system_packages
[[ $action != wheel ]] || exec "$root/packaging/wheel.sh"
if [[ -n $own_python ]]; then borrow_torch; else install_torch; fi
install_requirements requirements.txt "250 MB"
install_recorder
case $action in
    tools) install_requirements requirements-lint.txt "100 MB"; install_old_transformers ;;
    build) build --target genscope genscope-cli ;;
    open) build --target genscope genscope-cli; exec "$root/build/bin/genscope" "$@" ;;
    test) unpack_sshd; build; ctest --test-dir "$root/build" --output-on-failure --parallel "$(nproc)" ;;
esac
