name: Device matrix

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: .ci/run

  plan:
    runs-on: ubuntu-latest
    outputs:
      lanes: ${{ steps.read.outputs.lanes }}
    steps:
      - uses: actions/checkout@v4
      - id: read
        # A GPU lane needs a runner, named in the repository variable GPU_RUNNERS ("cuda rocm").
        # Pull requests never reach those runners.
        env:
          GPUS: ${{ github.event_name != 'pull_request' && vars.GPU_RUNNERS || '' }}
        run: |
          lanes=$(jq -c --arg gpus "$GPUS" '.environments as $all | [.lanes[]
            | select(.accelerator as $gpu | $gpu == null or ($gpus | contains($gpu)))
            | {name, runner, accelerator, debian, python: ($all[.environment].python // "3.12")}]' ci/matrix.json)
          echo "lanes=$lanes" >> "$GITHUB_OUTPUT"

  lane:
    name: ${{ matrix.lane.name }}
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        lane: ${{ fromJSON(needs.plan.outputs.lanes) }}
    runs-on: ${{ matrix.lane.runner }}
    steps:
      - uses: actions/checkout@v4
      # A GPU runner brings its own Python, with the vendor's torch.
      - if: ${{ !matrix.lane.accelerator }}
        uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.lane.python }}
      - if: ${{ matrix.lane.debian }}
        env:
          PACKAGES: ${{ matrix.lane.debian }}
        run: sudo apt-get update && sudo apt-get install --yes $PACKAGES
      - env:
          LANE: ${{ matrix.lane.name }}
        run: python3 -m ci.run_matrix "$LANE"
