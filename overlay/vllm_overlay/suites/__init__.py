# SPDX-License-Identifier: Apache-2.0
"""One directory for each patch, named as the patch is with `_` for `-`.

Commands find these modules in it, each of which is optional:

- `check`: `findings()` yields the patch's rows of `vllm-overlay check`. On an NVIDIA
  GPU whose capability is in the package's `CHECKS_ON`, it is `findings("cuda")`.
  `SERVES_OTHER_GPUS = True` adds those that `VLLM_OVERLAY_OTHER_GPUS=1` allows.
  `slow_findings()` yields further rows, which `check --quick` leaves out.
- `cli`: `add_commands(commands, benchmarks)` declares its commands and their options.
- `explain`: `outlook(runner)` says whether it would run, for `vllm-overlay explain`.
- `figures`: `TABLES`, `PLOTS` and `headline(rows)` turn saved rows into the docs, and
  `GAINS` into what `explain` quotes.

`cli` and `figures` must not import torch or vLLM at module level. A directory with no
`check` belongs to no single patch.
"""
