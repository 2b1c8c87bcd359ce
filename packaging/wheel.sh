#!/usr/bin/env bash
# Makes the wheel, in build/packages. Run it through `packaging/setup.sh wheel`, which installs what it needs.
# With micromamba, the checker is built with conda-forge's compiler, for an old glibc. Otherwise it needs this machine's.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$root/build/wheel
mkdir -p "$work"
cd "$work"
rm -rf checker source plain
mkdir -p checker/licenses

if [[ ! -x venv/bin/auditwheel ]]; then
    python3 -m venv --clear venv
    venv/bin/pip install --quiet --disable-pip-version-check 'auditwheel>=6.1,<7' patchelf
fi

# The shared fmt and spdlog would ask for a new libstdc++, and so for a new system.
# Compiled in, they set off false warnings of overflow, so warnings are left to the ordinary build.
options=(-DGENSCOPE_HEADER_ONLY=ON -DGENSCOPE_ENGINE=OFF -DGENSCOPE_GUI=OFF -DGENSCOPE_TESTS=OFF -DCMAKE_BUILD_TYPE=Release
    -DCMAKE_CXX_FLAGS=-w "-DCMAKE_EXE_LINKER_FLAGS=-s -static-libstdc++ -static-libgcc"
    "-DCMAKE_MODULE_LINKER_FLAGS=-s -static-libstdc++ -static-libgcc")
if command -v micromamba >/dev/null; then
    build=old-glibc
    # The versions are Debian 12's, which the project is tested with.
    libraries=(fmt=9.1 spdlog=1.11 nlohmann_json=3.11 simdjson=3 cli11=2 libsqlite=3.40 libzip=1.10 pcre2=10.42
        rapidjson=1.1.0.post20240409) # the older package has no folder of licences
    if ! grep -qsxF "${libraries[*]}" env/complete; then
        platform=$([[ $(uname -m) == aarch64 ]] && echo linux-aarch64 || echo linux-64)
        echo "Packages to install in build/wheel/env (1 GB on disk): a compiler, and ${libraries[*]}"
        rm -rf env
        micromamba create --yes --quiet --prefix "$work/env" --root-prefix "$work/mamba" --override-channels \
            --channel conda-forge "gxx_impl_$platform=12" "sysroot_$platform=2.17" "${libraries[@]}"
        echo "${libraries[*]}" >env/complete
    fi
    options+=("-DCMAKE_CXX_COMPILER=$(echo "$work"/env/bin/*-conda-linux-gnu-g++)" "-DCMAKE_PREFIX_PATH=$work/env")
    for name in fmt spdlog nlohmann_json simdjson cli11 rapidjson pcre2 libzip openssl zstd bzip2 libzlib; do
        cp -r "$(find mamba/pkgs -type d -path "*/$name-[0-9]*/info/licenses" | head -1)" "checker/licenses/$name"
    done
else
    build=this-glibc
    for name in libfmt-dev libspdlog-dev nlohmann-json3-dev libsimdjson-dev libcli11-dev rapidjson-dev libpcre2-dev \
        libzip-dev; do
        cp "/usr/share/doc/$name/copyright" "checker/licenses/$name"
    done
fi
cmake -S "$root" -B $build -G Ninja "${options[@]}" >/dev/null
cmake --build $build --target genscope-cli
cp $build/bin/genscope-cli $build/lib/genscope/*.so checker

# From a copy, since setuptools writes beside the source.
cp -rL "$root/app/recorder" source
rm -rf source/build source/*.egg-info "$root"/build/packages/genscope-*.whl
GENSCOPE_CHECKER=$work/checker venv/bin/pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir plain ./source
PATH=$work/venv/bin:$PATH LD_LIBRARY_PATH=$work/env/lib auditwheel repair --wheel-dir "$root/build/packages" plain/*.whl
ls -lh "$root"/build/packages/genscope-*.whl
