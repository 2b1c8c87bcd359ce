#!/usr/bin/env bash
# Packs what the checks of a GPU need into one folder, which runs them on a host with no build and no network.
set -euo pipefail

usage() {
    cat <<'END'
Usage: packaging/gpu-check.sh --pack FOLDER [--build FOLDER]
       FOLDER/packaging/gpu-check.sh [--python PYTHON] [--logs FOLDER] [--model MODEL]... [--cpu] [PART...]

  --pack FOLDER    after `setup.sh test`: copy the programs, their libraries and the checks into this new folder
  --build FOLDER   the build to pack, or to check where it lies (default: build)
  --python PYTHON  has the torch that the build was made with, and transformers (default: python3)
  --logs FOLDER    gets a log for each part (default: gpu-logs)
  --model MODEL    another checkpoint for the part `engine`
  --cpu            put the CPU in the GPU's place and use small sizes, to try the checks themselves

The parts are engine, recorder, full-size, sanitizer and speed. Each ends within ten minutes, and all run by default.
END
}

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$([[ -d $root/bin ]] && echo "$root" || echo "$root/build")
python=python3 logs=gpu-logs into="" on_cpu=no models=() parts=()

while (($#)); do
    case $1 in
        --pack) into=$(realpath -m "${2:?--pack needs a folder}"); shift ;;
        --build) build=$(realpath "${2:?--build needs a folder}"); shift ;;
        --python) python=${2:?--python needs a path}; shift ;;
        --logs) logs=${2:?--logs needs a folder}; shift ;;
        --model) models+=("${2:?--model needs a checkpoint}"); shift ;;
        --cpu) on_cpu=yes ;;
        --help | -h) usage; exit ;;
        engine | recorder | full-size | sanitizer | speed) parts+=("$1") ;;
        *) usage >&2; exit 2 ;;
    esac
    shift
done
((${#parts[@]})) || parts=(engine recorder full-size sanitizer speed)
fixtures=(gemma3 gpt2 llama-yarn mamba mamba2 mistral nemotron-h-fp8 nemotron-h-latent nemotron-h-moe qwen3-vl)

pack() {
    local name
    [[ ! -e $into ]] || { echo "$into exists already. Remove it, or name another folder." >&2; exit 2; }
    mkdir -p "$into"/{bin,lib,app/recorder,tests,packaging,fixtures/checkpoints,share/genscope/python}
    for name in genscope-cli genscope-engine gpu-check step-timer; do strip -o "$into/bin/$name" "$build/bin/$name"; done
    # The host's torch brings its own libraries, and its system the C and C++ ones.
    ldd "$build"/bin/genscope-{cli,engine} |
        awk '$2 == "=>" && $3 !~ /-packages\// && $1 !~ /^lib(c|m|dl|rt|util|pthread|gcc_s|stdc\+\+)\./ {print $3}' |
        sort -u | xargs -r cp -Lt "$into/lib"
    cp -rL "$build/share/genscope/demo" "$into/share/genscope"
    cp -rL "$root/app/recorder/genscope" "$into/app/recorder"
    ln -s ../../../app/recorder/genscope "$into/share/genscope/python"
    cp -r "$root"/tests/{gpu,bench} "$into/tests"
    cp "$root/packaging/gpu-check.sh" "$into/packaging"
    for name in "${fixtures[@]}"; do cp -rL "$build/fixtures/checkpoints/$name" "$into/fixtures/checkpoints"; done
    find "$into" -name __pycache__ -prune -exec rm -r {} +
    echo "Packed $(du -sh --apparent-size "$into" | cut -f1) into $into"
}
[[ -z $into ]] || { pack; exit; }

python=$(realpath -s "$(command -v "$python")")
packages=$("$python" -c "import importlib.util as u; print(u.find_spec('torch').origin.rsplit('/', 2)[0])")
# Only those that the host lacks, since Python would load them too.
lacking=$(mktemp -d) known=$(PATH=$PATH:/sbin ldconfig -p || true)
trap 'rm -r "$lacking"' EXIT
for library in "$build"/lib/*.so.*; do
    [[ ! -e $library || $known == *"/${library##*/}"* ]] || ln -s "$library" "$lacking"
done
libraries=$(printf '%s:' "$lacking" "$packages/torch/lib" "$packages"/nvidia/*/lib)
export LD_LIBRARY_PATH=${libraries%:}${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export GENSCOPE_BUILD=$build GENSCOPE_PYTHON=$python PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
cli=$build/bin/genscope-cli checks=$root/tests/gpu
if [[ $on_cpu == yes ]]; then
    device=cpu engine=(--device cpu:1)
else
    device=cuda:0 engine=()
    # Not doctor's word, since a fault of genscope's must not pass for a machine without a GPU.
    "$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())" || { echo "torch finds no GPU."; exit 77; }
fi

# A failure or a hang does not stop the checks after it, since the GPU may be had only once.
results=() status=0
check() {
    local name=$1 limit=$2 began=$SECONDS result=passed
    shift 2
    printf '\n== %s\n' "$name" | tee -a "$log"
    timeout --kill-after 5 "$limit" "$@" </dev/null 2>&1 | tee -a "$log" || result="FAILED with status $?" status=1
    results+=("$name: $result, in $((SECONDS - began)) s")
}

engine() {
    check doctor 60 "$cli" doctor
    check "kernels and models" 300 "$build/bin/gpu-check" "${engine[@]}" "${fixtures[@]/#/$build/fixtures/checkpoints/}"
    ((${#models[@]} == 0)) || check "your models" 200 "$build/bin/gpu-check" "${engine[@]}" "${models[@]}"
}

recorder() {
    check recorder 220 "$python" "$checks/recorder_check.py" --device $device
    check diff 120 "$python" "$checks/program_check.py" diff --device $device
    check "a compiled model" 220 "$python" "$checks/program_check.py" compiled --device $device
}

full-size() {
    check "values at full size" 300 "$python" "$checks/values_check.py" --device $device
    [[ $on_cpu == yes ]] || check "full-size models" 270 "$python" "$checks/full_size_check.py"
}

sanitizer() {
    local tool program
    program=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer || echo compute-sanitizer)
    for tool in memcheck racecheck; do
        [[ $on_cpu == yes ]] ||
            check $tool 280 "$program" --tool $tool --error-exitcode 1 --target-processes all "$cli" doctor
    done
}

speed() {
    [[ $on_cpu == no ]] || return 0
    check "the steps of full-size models" 150 "$python" "$checks/full_size_check.py" --time
    check "beside transformers" 420 "$python" "$root/tests/bench/speed.py" --build "$build" --device $device
}

mkdir -p "$logs"
for part in "${parts[@]}"; do
    log=$logs/$part.log
    : >"$log"
    "$part"
done
printf '%s\n' "" "${results[@]}" | tee -a "$log"
exit $status
