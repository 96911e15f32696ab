name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      # The sandbox gives a lab with ranks a network of its own, which Ubuntu forbids by default.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test

  # What a student does: install, and run each lab, untouched and solved.
  student:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-latest, python: "3.14", bin: .venv/bin}
          - {os: macos-latest, python: "3.12", bin: .venv/bin}
          - {os: windows-latest, python: "3.12", bin: .venv/Scripts}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    env:
      BIN: ${{ matrix.bin }}
      COLD_KERNELS: "1"
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: python install.py
      - run: |
          "$BIN/compile-course" doctor
          "$BIN/compile-course" start --no-launch
          "$BIN/compile-course" check work/01_dynamo_capture.ipynb
      - run: python install.py --extra dev
      - run: |
          "$BIN/compile-grader" build --solved build/solved
          "$BIN/pytest" --nbval-lax --nbval-current-env --nbval-cell-timeout 900 notebooks/*.ipynb build/solved

  # Lab 20 reads bytecode, which each version of Python spells differently.
  tracer:
    strategy:
      matrix:
        python: ["3.12", "3.13", "3.14"]
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: make test LAB=20
      - run: .venv/bin/pytest tests/solutions/test_tracer.py

  # Each pin has a wheel for each system, on the oldest and the newest Python.
  pins:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - run: pipx install uv
      - run: make pins
