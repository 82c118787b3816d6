# Builds wheels and programs for three systems. It has not been run yet.
name: Build

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-22.04, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup update stable
      - run: cargo build --release --locked -p halfbyte-cli
      - run: pip install "maturin==1.16.*"
      - run: maturin build --release --locked --out wheels
      - name: Try both on a stored checkpoint
        run: |
          pip install wheels/*.whl
          model=crates/halfbyte-model/tests/fixtures/halfbyte-v1-nvfp4
          target/release/halfbyte bench "$model" --prompt-tokens 4 --tokens 4
          python -m halfbyte bench "$model" --prompt-tokens 4 --tokens 4
      - uses: actions/upload-artifact@v4
        with:
          name: halfbyte-${{ matrix.os }}
          path: |
            wheels/*.whl
            target/release/halfbyte
            target/release/halfbyte.exe
