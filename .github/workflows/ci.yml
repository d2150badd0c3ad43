name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    # Debian, because the older compilers that the tests use come from its archive.
    container: python:3.11-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - name: Install CMake, nvcc and OpenCV's libraries
        run: |
          git config --global --add safe.directory "$PWD"
          apt-get update
          apt-get install -y --no-install-recommends cmake libgl1
          python -m venv /opt/cuda
          /opt/cuda/bin/pip install 'cuda-toolkit[nvcc,cudart,cccl]==13.0.*'
          echo "CUDACXX=$(find /opt/cuda -type f -name nvcc)" >> "$GITHUB_ENV"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: .ci/run
