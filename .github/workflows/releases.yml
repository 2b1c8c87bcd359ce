# A new release of a library can break the recorder though nothing here has changed.
name: Newest releases

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    container:
      image: debian:12
      volumes:
        - /usr/local/lib/android:/unused/android
        - /usr/share/dotnet:/unused/dotnet
    timeout-minutes: 120
    steps:
      # Three releases of torch do not fit beside the runner's own toolkits.
      - run: find /unused -mindepth 2 -delete
      - run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates git python3-dev
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: .ci/releases
