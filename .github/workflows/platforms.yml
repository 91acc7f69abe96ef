# Tests the wheel and the kernels on each platform. The whole suite is in .ci/run, which needs Debian.
name: Platforms

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Test the wheel in a bare environment
        run: python tests/platforms/check_wheel.py -c constraints.txt
      - name: Install for the kernels' tests
        run: python -m pip install -c constraints.txt . hypothesis pytest
      - name: Test the kernels, but for the slow tests, which need torch
        run: python -m pytest tests/kernels -m "not slow"
