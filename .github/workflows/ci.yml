name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", arguments: "" }
          - { python: "3.10", arguments: "--torch 2.9" }
          - { python: "3.14", arguments: "gtest example pytest" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v4
        with:
          path: ~/.cache/ccache
          key: ccache-${{ matrix.python }}-${{ github.sha }}
          restore-keys: ccache-${{ matrix.python }}-
      - run: scripts/test ${{ matrix.arguments }}

  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
    env:
      RELEASES: 2.11 2.16
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Build the wheel
        run: |
          read -ra releases <<<"$RELEASES"
          scripts/build-wheel dist "${releases[@]}"
      - name: Run the example with each release
        run: |
          for release in $RELEASES; do
            python -m venv --clear "$RUNNER_TEMP/env"
            "$RUNNER_TEMP/env/bin/pip" install --no-cache-dir dist/*.whl "torch==$release.*" onnxruntime
            "$RUNNER_TEMP/env/bin/python" examples/forces.py
          done
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl
