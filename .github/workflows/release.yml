# Builds the command for a tag, tries each binary that this machine can run, and drafts a release of them.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          # A binary needs the glibc that it was built with, or a later one.
          - { name: linux-x86_64, runner: ubuntu-22.04 }
          - { name: linux-x86_64-cuda13, runner: ubuntu-22.04, features: cuda }
          - { name: macos-arm64, runner: macos-latest }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - if: matrix.features == 'cuda'
        uses: mamba-org/setup-micromamba@v2
      - run: .ci/release "$NAME" "$FEATURES"
        env:
          NAME: ${{ matrix.name }}
          FEATURES: ${{ matrix.features }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: target/candle-zero-*.tar.gz
          if-no-files-found: error

  draft:
    needs: build
    if: github.ref_type == 'tag'
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with: { merge-multiple: true }
      - run: sha256sum -- *.tar.gz > SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes "CHANGELOG.md says what is new." -- *.tar.gz SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
