# On a tag such as v0.4.0: builds and tests the wheels, and attaches them, the sdist and the manual to a GitHub release.
# pyproject.toml configures cibuildwheel.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  sources:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Build the sdist, which must have the tag's version
        run: |
          pipx run build --sdist
          test -f "dist/jax_deform-${GITHUB_REF_NAME#v}.tar.gz"
      - name: Build the manual
        run: |
          make docs
          tar -czf "dist/jax_deform-${GITHUB_REF_NAME#v}-manual.tar.gz" -C build site
      - uses: actions/upload-artifact@v4
        with:
          name: sources
          path: dist/*

  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install cibuildwheel==4.4.0
      - run: python -m cibuildwheel --output-dir wheelhouse
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: wheelhouse/*.whl

  release:
    needs: [sources, wheels]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Attach everything to the tag's release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          notes="See $GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/CHANGELOG.md"
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --notes "$notes"
