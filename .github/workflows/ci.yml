name: ci

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      image: debian:12
      options: --privileged # the SLURM and two-host tests make namespaces
    steps:
      - name: Install git, make and the CUDA compiler
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends ca-certificates curl git make
          curl -fsSO https://developer.download.nvidia.com/compute/cuda/repos/debian12/x86_64/cuda-keyring_1.1-1_all.deb
          dpkg -i cuda-keyring_1.1-1_all.deb
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends \
            cuda-nvcc-13-0 cuda-nvrtc-dev-13-0 cuda-nvtx-13-0 libcublas-dev-13-0
          echo /usr/local/cuda-13.0/bin >>"$GITHUB_PATH"
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: ~/.cache/ccache
          key: ccache-${{ github.sha }}
          restore-keys: ccache-
      - run: git config --global --add safe.directory '*' # the container's user does not own the checkout
      - run: .ci/run
