#!/usr/bin/env bash
# Builds without Qt against an installed torch, and runs the GPU checks and the benchmark. It needs no network.
set -euo pipefail

usage() {
    cat <<'END'
Usage: packaging/gpu-check.sh [--python PYTHON] [--libraries FOLDER] [--build FOLDER] [--cpu] [MODEL...]
       packaging/gpu-check.sh --pack FOLDER

  --pack FOLDER       on a machine that has run setup.sh: copy the few other libraries that the build needs
  --libraries FOLDER  on the GPU host: use that copy
  --python PYTHON     the Python whose torch is linked (default: python3)
  --build FOLDER      use this finished build, and make none
  --cpu               put the CPU in the GPU's place, to try the checks themselves

The host needs g++ 12 or later, CMake 3.25 or later, the CUDA Toolkit, and a glibc as new as the packing machine's.
END
}

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=python3 libraries="" build="" on_cpu=no models=()

pack() {
    local folder=$1 name library
    mkdir -p "$folder/include" "$folder/lib"
    (cd /usr/include && cp -rL CLI fmt hwy nlohmann rapidjson spdlog pcre2.h simdjson.h sqlite3.h utf8proc.h zip.h zipconf.h "$folder/include")
    for name in fmt hwy pcre2-8 simdjson spdlog sqlite3 utf8proc zip; do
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
        --build) build=$(realpath "${2:?--build needs a folder}"); shift ;;
        --cpu) on_cpu=yes ;;
        --help | -h) usage; exit ;;
        -*) usage >&2; exit 2 ;;
        *) models+=("$1") ;;
    esac
    shift
done

[[ -n $libraries ]] && export LD_LIBRARY_PATH=$libraries/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
if [[ -z $build ]]; then
    build=$root/build-gpu
    cmake -S "$root" -B "$build" --compile-no-warning-as-error -DCMAKE_BUILD_TYPE=Release -DGENSCOPE_GUI=OFF \
        -DGENSCOPE_PYTHON="$(realpath -s "$(command -v "$python")")" -DCMAKE_PREFIX_PATH="$libraries"
    cmake --build "$build" --parallel "$(nproc)" --target genscope-cli gpu-check step-timer
fi
export GENSCOPE_BUILD=$build

# A failure does not stop the checks after it, since the GPU may be had only once.
results=() status=0
check() {
    local name=$1 began=$SECONDS result=passed
    shift
    printf '\n== %s\n' "$name"
    "$@" || result=FAILED status=1
    results+=("$name: $result, in $((SECONDS - began)) s")
}

check doctor "$build/bin/genscope-cli" doctor
if [[ $on_cpu == yes ]]; then
    engine=(--device cpu:1) device=cpu
else
    engine=() device=cuda:0
    report=$("$build/bin/genscope-cli" doctor --json 2>/dev/null) || true
    [[ $report == *'"cuda:0"'* ]] || exit $((status ? 1 : 77))
fi
check "kernels and models" "$build/bin/gpu-check" "${engine[@]}" "${models[@]}"
[[ $on_cpu == yes ]] || check "full-size models" "$python" "$root/tests/gpu/full_size_check.py"
if "$python" -c "import importlib.util as u, sys; sys.exit(u.find_spec('transformers') is None)"; then
    check recorder "$python" "$root/tests/gpu/recorder_check.py" --device $device
    [[ $on_cpu == yes ]] || check benchmark "$python" "$root/tests/bench/speed.py" --build "$build" --device $device
else
    results+=("recorder and benchmark: not run, as $python has no transformers")
fi
printf '\n'
printf '%s\n' "${results[@]}"
exit $status
