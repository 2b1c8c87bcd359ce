name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 90
    steps:
      - run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates git
      - uses: actions/checkout@v7
      # The wheel is for an old glibc only where micromamba is found.
      - uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      # With nvcc the CUDA kernels are compiled, and the tests under the stand-in for a GPU run.
      - run: micromamba create --yes --prefix /opt/cuda --channel conda-forge cuda-version=13.0 cuda-nvcc-impl cuda-cudart-static
      - run: .ci/run
      - run: .ci/full
      - run: test -f build/tests/gpu/libcuda-stand-in.so
      - run: apt-get install --yes --no-install-recommends dpkg-dev file && cpack --config build/CPackConfig.cmake
      - uses: actions/upload-artifact@v7
        with:
          name: packages
          path: |
            build/packages/*.whl
            build/packages/*.deb
            build/packages/*.tar.gz
          if-no-files-found: error
