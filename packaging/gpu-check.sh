#!/usr/bin/env bash
# Builds without Qt against an installed torch, and runs the GPU checks and the benchmark. It needs no network.
set -euo pipefail

usage() {
    cat <<'END'
Usage: packaging/gpu-check.sh [--python PYTHON] [--libraries FOLDER] [MODEL...]
       packaging/gpu-check.sh --pack FOLDER

  --pack FOLDER       on a machine that has run setup.sh: copy the few other libraries that the build needs
  --libraries FOLDER  on the GPU host: use that copy
  --python PYTHON     the Python whose torch is linked (default: python3)

The host needs g++ 12 or later, CMake 3.25 or later, the CUDA Toolkit, and a glibc as new as the packing machine's.
END
}

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=python3 libraries="" models=()

pack() {
    local folder=$1 name library
    mkdir -p "$folder/include" "$folder/lib"
    (cd /usr/include && cp -rL CLI fmt hwy nlohmann spdlog unicode pcre2.h simdjson.h sqlite3.h utf8proc.h zip.h zipconf.h "$folder/include")
    for name in fmt hwy icui18n icuuc pcre2-8 simdjson spdlog sqlite3 utf8proc zip; do
        library=$(g++ -print-file-name="lib$name.so")
        cp -L "$library" "$folder/lib/$(objdump -p "$library" | awk '$1 == "SONAME" {print $2}')"
        ln -sf "$(objdump -p "$library" | awk '$1 == "SONAME" {print $2}')" "$folder/lib/lib$name.so"
        ldd "$library" | awk '$2 == "=>" && $1 !~ /^lib(c|m|gcc_s|stdc\+\+)\./ {print $3}' | xargs -r cp -Lt "$folder/lib"
    done
    echo "Packed $(du -sh "$folder" | cut -f1) into $folder"
}

while (($#)); do
    case $1 in
        --pack) pack "$(realpath -m "${2:?--pack needs a folder}")"; exit ;;
        --libraries) libraries=$(realpath "${2:?--libraries needs a folder}"); shift ;;
        --python) python=${2:?--python needs a path}; shift ;;
        --help | -h) usage; exit ;;
        -*) usage >&2; exit 2 ;;
        *) models+=("$1") ;;
    esac
    shift
done

build=$root/build-gpu
[[ -d /usr/local/cuda/bin ]] && PATH=$PATH:/usr/local/cuda/bin
[[ -n $libraries ]] && export LD_LIBRARY_PATH=$libraries/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
cmake -S "$root" -B "$build" --compile-no-warning-as-error -DCMAKE_BUILD_TYPE=Release -DGENSCOPE_GUI=OFF \
    -DGENSCOPE_PYTHON="$(realpath -s "$(command -v "$python")")" -DCMAKE_PREFIX_PATH="$libraries"
cmake --build "$build" --parallel "$(nproc)"
"$build/bin/genscope-cli" doctor
"$build/bin/gpu-check" "${models[@]}"
if "$python" -c "import transformers" 2>/dev/null; then
    "$python" "$root/tests/bench/speed.py" --build "$build" --device cuda:0
else
    echo "$python has no transformers, so the benchmark was not run."
fi
