name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - torch: torch==2.11.0 torchaudio==2.11.0 # the oldest that pyproject.toml allows
            command: make test # mypy is held to the newest torch's annotations
          - torch: torch
            command: .ci/run
    env:
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install uv
      - run: ${{ matrix.command }}
