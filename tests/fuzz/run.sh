#!/usr/bin/env bash
# Fuzzes each reader for SECONDS (default 30), starting from the tests' fixtures. Needs a finished test run, the
# Clang that `packaging/setup.sh tools` brings, and its runtime (libclang-rt-22-dev or -19-dev). CXX names another.
# Usage: tests/fuzz/run.sh [SECONDS [READER...]]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
seconds=${1:-30}
readers=("${@:2}")
((${#readers[@]})) || readers=(safetensors npy pickle table json tokenizer trace protocol)

# Debian's plain clang++ is too old for this C++20.
export CXX=${CXX:-$(command -v clang++-22 || echo clang++-19)}
[[ -f build-fuzz/build.ninja ]] ||
    cmake -S . -B build-fuzz -G Ninja -DGENSCOPE_FUZZ=ON -DGENSCOPE_GUI=OFF -DGENSCOPE_CUDA=OFF

files=build/fixtures/embedding_files
for reader in "${readers[@]}"; do
    program=tensors
    case $reader in
        safetensors) seeds=("$files"/*/*.safetensors) ;;
        npy) seeds=("$files"/*/*.np[yz]) ;;
        pickle) seeds=("$files"/*/*.pt) ;;
        table) seeds=("$files"/*/*.{csv,txt} "$files"/same/dialect\ ?) ;;
        json) seeds=("$files"/*/*.json) ;;
        tokenizer) program=tokenizer seeds=(build/fixtures/tokenizer_files/*/tokenizer.json) ;;
        trace) program=trace seeds=(tests/core/trace/samples/*.gstrace) ;;
        protocol) program=protocol seeds=() ;;
        *) echo "run.sh: no reader $reader" >&2; exit 2 ;;
    esac
    corpus=build-fuzz/corpus/$reader
    mkdir -p "$corpus"
    for index in "${!seeds[@]}"; do cp "${seeds[index]}" "$corpus/seed-$index"; done
    [[ $reader != protocol ]] || python3 tests/fuzz/protocol_seeds.py "$corpus"
    cmake --build build-fuzz --target "fuzz-$program"
    "build-fuzz/bin/fuzz-$program" "$corpus" -max_total_time="$seconds" -timeout=10 -malloc_limit_mb=1024 \
        -artifact_prefix="build-fuzz/$reader-" -verbosity=0 -print_funcs=0 -print_final_stats=1
done
