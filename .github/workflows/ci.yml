# The steps of .ci/run, side by side.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: Oldest versions, python: "3.11", command: make test-oldest }
          - { name: JAX 0.11, python: "3.12", command: make test-core PINS="jax==0.11.2" }
          - { name: Lint, python: "3.12", command: make lint }
          - { name: Docs, python: "3.12", command: make docs }
          - { name: Newest JAX, python: "3.12", command: make test }
          - { name: Extended, python: "3.12", command: make test-extended }
          - { name: Optimized, python: "3.12", command: make test-optimized }
          - { name: Install, python: "3.12", command: .ci/check-install }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip cannot install from a shallow clone
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ${{ matrix.command }}
